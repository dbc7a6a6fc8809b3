"""Why a step takes the time it does: the bytes that it must move, and its time in parts."""
