"""Scores of captions, with one file for each metric. Training doesn't use this folder."""
