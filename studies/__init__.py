"""Experiments, run from a clone: does it learn, the reward ablation, and the caption-length study."""

import runtime  # noqa: F401  # first, for what it does about SIGUSR1
