"""The recording format, as docs/recording-format.md describes it."""
