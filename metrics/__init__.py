"""Scores of captions, their intervals, and the reports that show them."""
