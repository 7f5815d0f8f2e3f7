"""Benchmarks and captions as they are published. `reading` picks the format, and `rows` or `annotations` reads it."""
