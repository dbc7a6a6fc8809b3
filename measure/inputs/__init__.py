"""From a user's file to requests, and from lengths to prompts. Nothing here needs vLLM."""
