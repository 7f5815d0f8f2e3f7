"""A comparison at matched length, which shows whether a gain in correctness is only a shorter caption.

Captions are paired by image. If the metric has a `cut`, the longer of a pair is cut to the shorter one's words and
counted again. Otherwise only the pairs that are already about as long as each other are kept.
No model is asked. Data sets are pooled, or one that is left with a single pair would weigh as much as any other.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from metrics.items import LENGTH, Item, count_words, weighted
from metrics.results.compare import FEW_IMAGES, Comparison, as_cell, difference_cell
from metrics.results.folder import Result
from metrics.results.intervals import OVERALL, Estimate, estimate, paired_difference
from runtime.errors import UserError
from runtime.report.tables import Table

_NEAR = 0.8  # the shorter caption has at least this share of the longer one's words
_RESIDUE = 0.05  # of the mean length; a larger gap after matching is pointed out
_METHODS = {
    "cut": "Of an image's two captions, the longer is cut to the shorter one's length, and its verdicts are recounted.",
    "near": f"Only pairs of captions in which the shorter has at least {_NEAR:.0%} of the longer one's words.",
}


@dataclass(frozen=True)
class Matched:
    """One result against the first. With no pair, it has only `before`."""

    name: str
    method: str  # "cut" or "near"
    pairs: int  # of captions, that were matched
    of: int
    first: dict[str, Estimate]
    scores: dict[str, Estimate]
    differences: dict[str, Estimate]
    before: dict[str, Estimate]  # the differences of all pairs, uncut


def match_lengths(comparison: Comparison) -> list[Matched]:
    """For each result after the first. Results that aren't about captions, or that lack a score, give nothing."""
    first, *others = comparison.results
    if comparison.shortfalls or all(item.caption is None for item in first.items):
        return []
    return [match_pair(first, *each) for each in zip(others, comparison.differences, strict=True)]


def matched_table(comparison: Comparison, matches: list[Matched]) -> Table:
    first, scale = comparison.results[0].name, comparison.metric.scale
    rows = [["result", "score", first, "the result", "difference", "difference before matching"]]
    notes = [_METHODS[matches[0].method]] + ["Here the data sets are pooled."] * (len(comparison.summaries[0]) > 2)
    for each in matches:
        names = sorted((name for name in each.differences if "/" not in name), key=LENGTH.__eq__)
        for i, name in enumerate(names):
            figures = [as_cell(own[name].span(scale(name))) for own in (each.first, each.scores)]
            differences = [difference_cell(own.get(name), scale(name)) for own in (each.differences, each.before)]
            rows.append(["" if i else each.name, name, *figures, *differences])
        note = f"{each.name}: {each.pairs:,} of {each.of:,} pairs of captions."
        if not each.pairs or each.differences[LENGTH].images < FEW_IMAGES:
            note += " That is too few images to rely on."
        gap = abs(each.differences[LENGTH].value or 0) if each.pairs else 0
        if gap and gap > _RESIDUE * (each.first[LENGTH].value or 0):
            note += f" The lengths still differ by {gap:.1f} words, so an effect of length isn't ruled out."
        if each.method == "near" and each.pairs < each.of / 2:
            note += " For more, caption the longer ones with a lower --max-new-tokens, and add --allow-mismatch."
        notes.append(note)
    return Table(f"{comparison.metric.name}, at matched length", rows, notes)


def match_pair(first: Result, other: Result, unmatched: dict[str, dict[str, Estimate]]) -> Matched:
    everything, cut, derived = list(_pairs(first, other)), first.metric.cut, first.metric.derived
    pooled = functools.partial(_pooled, first.items[0].dataset)
    pairs = []
    for pair in everything:
        shorter, longer = sorted(count_words(item.caption or "") for item, _ in pair)
        if shorter and cut:
            try:
                pairs.append([pooled(cut(item, shorter), weight) for item, weight in pair])
            except (AttributeError, KeyError, TypeError) as error:
                raise UserError(
                    f"{first.folder} or {other.folder}: items.jsonl lacks the verdicts on {pair[0][0].image[:200]!r} "
                    f"({error}); run its evaluation again"
                ) from None
        elif shorter and shorter >= _NEAR * longer:
            pairs.append([pooled(item, weight) for item, weight in pair])
    head = other.name, "cut" if cut else "near", len(pairs), len(everything)
    if len(unmatched.keys() - {OVERALL}) > 1:  # with one data set, pooling changes nothing
        unmatched = paired_difference(list(map(pooled, other.items)), list(map(pooled, first.items)), derived)
    before = unmatched[OVERALL]
    if not pairs:
        return Matched(*head, {}, {}, {}, before)
    base, own = zip(*pairs, strict=True)
    differences = paired_difference(own, base, derived)[OVERALL]
    return Matched(*head, estimate(base, derived)[OVERALL], estimate(own, derived)[OVERALL], differences, before)


def _pairs(first: Result, other: Result) -> Iterator[list[tuple[Item, float]]]:
    """Pairs of weighted captions. An image's samples are taken in turn, and those of a side keep equal weights."""
    samples = defaultdict[tuple[str, str], tuple[list[Item], list[Item]]](lambda: ([], []))
    for side, result in enumerate((first, other)):
        for item in result.items:
            samples[item.dataset, item.image][side].append(item)
    scale = len(first.items) / len(other.items)  # changes no score, but lets the two sides' captions be swapped
    for ours, theirs in samples.values():
        turns = math.lcm(n := len(ours), m := len(theirs))
        yield from ([(ours[i % n], n / turns), (theirs[i % m], scale * m / turns)] for i in range(turns))


def _pooled(dataset: str, item: Item, weight: float = 1) -> Item:
    if item.dataset == dataset and weight == 1:
        return item
    return dataclasses.replace(weighted(item, weight), dataset=dataset)
