"""The recording format, as docs/formats.md describes it."""
