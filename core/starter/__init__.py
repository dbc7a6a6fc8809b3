"""The starter: short passages that a model writes, and whose KV `real` stitches."""
