"""Experiments, run from a clone: does it learn, the reward ablation, and the caption-length study."""
