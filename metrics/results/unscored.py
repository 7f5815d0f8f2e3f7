"""How much of a result went unscored. Where too much did, the rest may be untypical, so it gives no figure."""

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from metrics.items import LENGTH, Item
from metrics.metric import Derived

MOST_UNSCORED = 0.05


def withheld(items: Sequence[Item], derived: Mapping[str, Derived]) -> dict[str, dict[str, float]]:
    """By data set, each score that has lost more than `MOST_UNSCORED`, and the share that it has lost."""
    datasets = defaultdict[str, list[Item]](list)
    for item in items:
        datasets[item.dataset].append(item)
    found = {}
    for dataset, own in datasets.items():
        shares = _shares(own, derived)
        if over := {name: share for name, share in shares.items() if share > MOST_UNSCORED + 1e-9}:
            found[dataset] = over
    return found


def shortfalls(result: str, items: Sequence[Item], derived: Mapping[str, Derived]) -> list[str]:
    """A sentence for each data set with a score that is withheld."""
    return [
        f"{result} has no {', '.join(shares)} for {dataset}, since {max(shares.values()):.1%} went unscored, "
        f"and the limit is {MOST_UNSCORED:.0%}"
        for dataset, shares in withheld(items, derived).items()
    ]


def _shares(items: Sequence[Item], derived: Mapping[str, Derived]) -> dict[str, float]:
    """A score may weigh captions equally or pool their parts, so the loss is counted both ways, and the worse taken."""
    lost = [_lost(item) for item in items]
    if not any(lost):
        return {}
    parts = [_parts(item) for item in items]
    pooled = sum(share * count for share, count in zip(lost, parts, strict=True)) / sum(parts)
    common = max(pooled, sum(lost) / len(items))

    # The losses may fall on one score, such as that against one of several baselines.
    having = Counter(name for item in items for name in item.ratios if name != LENGTH)
    lacking = Counter(name for item in items if item.unparsed for name, (_, count) in item.ratios.items() if not count)
    shares = {name: max(common, lacking[name] / count) for name, count in having.items()}
    combined = {}
    for name, score in derived.items():
        if needed := [key for pattern in score.parts for key in fnmatch.filter(shares, pattern)]:
            combined[name] = max(shares[key] for key in needed)
    return combined | shares


def _lost(item: Item) -> float:
    """The share of an item that has no verdict. One with no score is lost whatever the cause, as an empty caption."""
    for name, (_, count) in item.ratios.items():
        if count and name != LENGTH:
            return min(1, len(item.unparsed) / _parts(item)) if item.unparsed else 0
    return 1


def _parts(item: Item) -> int:
    return item.parts or item.replies or 1
