"""Does a caption's length or its synthetic origin drive hallucination?

"The paper" in this package is "Too Long or Too Fake?", not CCCaption. docs/length.md gives the study and its outcome.
"""
