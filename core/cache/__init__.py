"""What a worker's cache is made of: groups, kernel pages and their formats."""
