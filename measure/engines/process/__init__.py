"""The processes that engines run in, and how they end."""
