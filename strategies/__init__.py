"""The built-in strategies, found through the same entry point as any other."""
