"""Does a caption's length or its synthetic origin drive hallucination? See docs/length.md."""
