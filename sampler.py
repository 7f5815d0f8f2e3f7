"""Dynamic query sampling: ask more often the queries on which a group's captions disagree.

Each of an image's Q queries has a sampling weight c > 0, its contribution. The paper's supplement draws a query with
probability c / Σc, which gives one query on average, while the paper trains with five. Here the probabilities sum to
k, and k = 1 is the supplement's formula. An empty draw is replaced by one query, which matters only for a small k.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from judges import CompletenessJudge, ModelCompletenessJudge
from rewards import Group, Score, Unit, answer_queries
from runtime.cluster.loader import LoadedExample
from runtime.seeds import random_stream

_CONTRIBUTION_FLOOR = 0.1  # most queries start near 0, and would otherwise never be drawn


def inclusion_probabilities(contributions: ArrayLike, k: int) -> np.ndarray:
    """Each query's chance: p = min(1, scale·c), scaled so that Σp = min(k, Q). `[Q]` contributions to `[Q]`.

    With c = (8, 1, 1) and k = 2, sharing out k in proportion gives (1.6, 0.2, 0.2). The first is capped at 1, and the
    others share the 1 that is left: (1, 0.5, 0.5).
    """
    c = np.asarray(contributions, dtype=float)
    capped = np.zeros(len(c), dtype=bool)  # the queries that are always asked
    while not capped.all():
        left_to_share = k - capped.sum()
        shares = c / c[~capped].sum() * left_to_share
        p = np.where(capped, 1.0, shares)
        if p.max() <= 1:
            return p
        capped = p >= 1
    return np.ones(len(c))


def query_outcomes(scores: list[Score]) -> np.ndarray:
    """`[G, queries]`: how well the judge answered each query from each of a group's captions, from 0 to 1."""
    rows = []
    for score in scores:
        rows.append([verdict.score for verdict in score.answers])
    return np.array(rows)


def initial_contributions(outcomes: ArrayLike) -> np.ndarray:
    """c = max(floor, the failure rate). `[m, Q]` outcomes of m tries at Q queries to `[Q]`."""
    return np.maximum(_CONTRIBUTION_FLOOR, 1 - np.asarray(outcomes).mean(axis=0))


def tries_on_images(judge: ModelCompletenessJudge, items: list[LoadedExample], m: int) -> list[np.ndarray]:
    """The supplement's start: the judge sees the image, and a try is one rotation of the options. `[m, Q]` each."""
    asked = []
    for item in items:
        for rotation in range(m):
            for query in item.example.queries:
                asked.append((item.picture, query.rotated(rotation)))
    right = judge.look(asked)  # 0 or 1 for each

    tries, first = [], 0
    for item in items:
        q = len(item.example.queries)
        tries.append(np.reshape(right[first : first + m * q], (m, q)))
        first += m * q
    return tries


def tries_on_captions(judge: CompletenessJudge, groups: list[Group], unit: Unit) -> list[np.ndarray]:
    """Our other start: a try is one caption by the initial policy. `[m, Q]` for each group."""
    answers, tries = answer_queries(groups, judge, unit), []
    for g, group in enumerate(groups):
        tries.append(np.array([[verdict.score for verdict in answers[g, c]] for c in range(len(group.captions))]))
    return tries


class QuerySampler:
    """The contributions of all examples' queries, in one flat array that starts uniform."""

    def __init__(self, query_counts: Sequence[int], k: int, variance_weight: float, seed: int) -> None:
        self.k, self.variance_weight, self.seed = k, variance_weight, seed
        self._starts = np.cumsum([0, *query_counts])
        self.contributions = np.ones(self._starts[-1])

    def contributions_of(self, example: int) -> np.ndarray:
        """A view of one example's contributions."""
        return self.contributions[self._starts[example] : self._starts[example + 1]]

    def draw(self, example: int, epoch: int) -> list[int]:
        """The indices of the queries to ask: a Bernoulli trial for each, and never none."""
        c, random = self.contributions_of(example), random_stream(self.seed, "queries", epoch, example)
        drawn = np.flatnonzero(random.random(len(c)) < inclusion_probabilities(c, self.k)).tolist()
        if not drawn:
            drawn = [int(random.choice(len(c), p=c / c.sum()))]
        return drawn

    def update(self, example: int, queries: list[int], outcomes: ArrayLike) -> None:
        """c += λ·Var(outcomes), the population variance over a group. `outcomes` is `[G, queries]`.

        A query that all captions answer, or none, teaches nothing. Its c stays, so its chance falls as others' rise.
        The paper adds this at the end of each epoch. An example is drawn once an epoch, so adding it now is the same.
        """
        self.contributions_of(example)[queries] += self.variance_weight * np.asarray(outcomes).var(axis=0)

    def spread(self) -> dict[str, float]:
        return {"contribution_mean": self.contributions.mean(), "contribution_std": self.contributions.std()}
