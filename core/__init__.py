"""Planning, encoding and writing pages. Private: see docs/api.md for what is public."""
