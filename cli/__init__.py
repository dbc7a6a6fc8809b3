"""The `kvfill` command."""
