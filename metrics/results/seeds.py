"""What a few seeds say about an effect."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from metrics.results.intervals import sign_flip_interval

LEAST_SEEDS = 3  # for an interval; two agree by chance too often, where runs either learn or collapse


def over_seeds(values: ArrayLike, shared: float = 0) -> list[float]:
    """The mean, and then the ends of Student's 95% interval. From six seeds, that spans the exact test's too.

    `shared` is the half-width of an error that all seeds have in common, such as the choice of test images.
    """
    from scipy.special import stdtrit  # --help shouldn't wait for it

    values = np.asarray(values)
    mean, n = float(values.mean()), len(values)
    if n < LEAST_SEEDS:
        return [mean]
    half = float(np.hypot(shared, stdtrit(n - 1, 0.975) * values.std(ddof=1) / n**0.5))
    ends = [mean - half, mean + half, *filter(np.isfinite, sign_flip_interval(values))]
    return [mean, min(ends), max(ends)]


def as_cell(figures: Sequence[float], digits: int, sign: str = "+") -> str:
    mean, *ends = (f"{each:{sign}z.{digits}f}" for each in figures)
    return f"{mean} [{', '.join(ends)}]" if ends else mean


def with_interval(differences: ArrayLike, shared: float = 0) -> str:
    return as_cell(over_seeds(differences, shared), 1)
