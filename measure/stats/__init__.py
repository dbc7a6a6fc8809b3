"""Times, intervals and searches. Nothing here has a clock or an engine."""
