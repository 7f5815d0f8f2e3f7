"""Experiments that run the product on data where the truth is known."""
