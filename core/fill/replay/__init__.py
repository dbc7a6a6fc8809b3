"""What only replay and stitching need of a fill."""
