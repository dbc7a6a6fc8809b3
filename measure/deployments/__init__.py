"""What `bench` and `size` measure: a running server, or an engine or a server that they start."""
