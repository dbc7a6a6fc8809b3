"""What is sent to an engine: lengths, and the prompts that have them."""
