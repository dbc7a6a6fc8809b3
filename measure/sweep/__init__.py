"""A grid of batches and contexts, and the difference between two."""
