"""From a user's file to token IDs."""
