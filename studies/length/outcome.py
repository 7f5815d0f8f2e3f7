"""Everything that the study measured, and the paper's ways to select from it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from metrics.capture import CAPTURE, WEIGHTS
from metrics.halfscore import HALFSCORE
from metrics.items import Item
from metrics.metric import Metric
from metrics.results.intervals import OVERALL, Estimate, estimate
from metrics.results.unscored import shortfalls, withheld
from studies.length.corpus import Corpus
from studies.length.ways import Scores

Arm = tuple[str, str]  # a source of captions, and a view: constrained or unconstrained

METRICS = {each.name: each for each in (HALFSCORE, CAPTURE, Metric("sentences"))}


@dataclass(frozen=True)
class Outcome:
    label: str
    corpora: list[Corpus]  # for each seed
    scores: dict[tuple[str, str, int], Scores]  # by source, view and seed

    @property
    def metrics(self) -> list[str]:
        return list(next(iter(self.scores.values())))

    def by_seed(self, arm: Arm, metric: str) -> list[list[Item]]:
        return [self.scores[*arm, seed][metric] for seed in range(len(self.corpora))]

    def pooled(self, arm: Arm, metric: str) -> list[Item]:
        """Each seed's caption of an image counts as a sample of it."""
        return [item for own in self.by_seed(arm, metric) for item in own]

    def shortfalls(self) -> list[str]:
        return [
            line
            for (source, view, seed), metrics in self.scores.items()
            for metric, items in metrics.items()
            for line in shortfalls(f"seed-{seed}/{source}/{view}/{metric}", items, METRICS[metric].derived)
        ]

    def mentioning(self, arms: Sequence[Arm], *kinds: str) -> dict[Arm, list[Item]]:
        """CAPTURE's items for the images on which the captions of all `arms` have a concept of each of the `kinds`."""
        items = {arm: self.pooled(arm, "capture") for arm in arms}
        kept = set.intersection(
            *({(i.image, i.sample) for i in own if all(map(i.details.get, kinds))} for own in items.values())
        )
        if any(withheld(own, CAPTURE.derived) for own in items.values()):  # the choice would hide what went unscored
            kept = set()
        return {arm: [item for item in own if (item.image, item.sample) in kept] for arm, own in items.items()}


def silence_as_zero(item: Item) -> Item:
    """As in the paper's Table 3, a caption with no concept of a kind gets 0 for its correctness."""
    silent = [kind for kind in WEIGHTS if item.ratios[f"{kind}_recall"][1] and not item.details[kind]]
    return dataclasses.replace(item, ratios=item.ratios | {f"{kind}_precision": (0, 1) for kind in silent})


def scores_of(items: Sequence[Item], metric: str) -> dict[str, Estimate]:
    """Empty if there are no items."""
    return estimate(items, METRICS[metric].derived)[OVERALL] if items else {}
