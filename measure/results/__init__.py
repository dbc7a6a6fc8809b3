"""What a measurement returns, and the files that hold it."""
