"""All that the commands, tables and plots know about a metric. docs/protocols.md shows a whole one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from metrics.items import LENGTH, Item


@dataclass(frozen=True)
class Derived:
    """A score that is computed from a whole data set's other scores, and again on each draw of the bootstrap."""

    parts: tuple[str, ...]  # the scores that it needs; "arena/*" stands for all whose names begin so
    combine: Callable[..., np.ndarray]  # takes an array of draws for each part
    counted_by: str  # the score whose denominators say how much it rests on
    from_pairs: bool = False  # `combine` takes both columns of the items' `pairs` instead, and their weights


@dataclass(frozen=True)
class Axis:
    """One score of a trade-off plot."""

    metric: str
    score: str
    lower_is_better: bool = False  # then 100 minus the score is drawn


@dataclass(frozen=True)
class Metric:
    """A score is the sum of its items' numerators over the sum of their denominators, unless it is `derived`."""

    name: str  # of its command, which its results record
    settings: Any = None  # the dataclass of its flags; a study's metric has no command, and so no flags
    run: Any = None  # takes those settings and an `Evaluation`
    reads_questions: bool = False  # other metrics don't parse a benchmark's questions
    derived: Mapping[str, Derived] = field(default_factory=dict)
    cut: Callable[[Item, int], Item] | None = None  # counts an item again, on just so many of its caption's words
    trade_off: tuple[Axis, Axis] | None = None  # coverage and correctness
    unscaled: tuple[str, ...] = ()  # scores that aren't shares, and so aren't shown × 100
    beside_caption: tuple[str, ...] = ()  # the scores that a report gives for each caption; by default the first three
    revision: int = 0  # raised when a correction changes the scores of the same captions, which `compare` checks

    def scale(self, score: str) -> int:
        return 1 if score in (LENGTH, *self.unscaled) else 100


def mean(*scores: np.ndarray) -> np.ndarray:
    return np.mean(scores, axis=0)


def harmonic_mean(precision: np.ndarray | float, recall: np.ndarray | float) -> np.ndarray:
    total = np.asarray(precision + recall)
    return 2 * precision * recall / np.where(total == 0, 1, total)
