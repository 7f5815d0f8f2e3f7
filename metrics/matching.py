"""A comparison at matched length, which shows whether a gain in correctness is only a shorter caption.

Captions are paired by image. Where a metric's verdicts can be placed in the text, the longer of a pair is cut to the
shorter one's words and counted again. Elsewhere only the pairs that are already about as long as each other are kept.
No model is asked. Data sets are pooled, or one that is left with a single pair would weigh as much as any other.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from metrics.chair import chair_ratios, mentions
from metrics.compare import Comparison
from metrics.intervals import OVERALL, Estimate, estimate, paired_difference
from metrics.items import Item, as_one, count_words, first_words, share
from metrics.results import Result
from metrics.tables import FEW_IMAGES, Table, difference_cell, figures_cell
from runtime.errors import UserError

_NEAR = 0.8  # the shorter caption has at least this share of the longer one's words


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
    """For each result after the first. Results that aren't about captions give nothing."""
    first, *others = comparison.results
    return [_match(first, other) for other in others if any(item.caption is not None for item in first.items)]


def matched_table(comparison: Comparison, matches: list[Matched]) -> Table:
    first = comparison.results[0].name
    rows = [["result", "score", first, "the result", "difference", "difference before matching"]]
    notes = [_METHODS[matches[0].method]] + ["Here the data sets are pooled."] * (len(comparison.summaries[0]) > 2)
    for each in matches:
        names = sorted((name for name in each.differences if "/" not in name), key="length".__eq__)
        for i, name in enumerate(names):
            figures = [figures_cell(name, own[name]) for own in (each.first, each.scores)]
            differences = [difference_cell(name, own.get(name)) for own in (each.differences, each.before)]
            rows.append(["" if i else each.name, name, *figures, *differences])
        note = f"{each.name}: {each.pairs:,} of {each.of:,} pairs of captions."
        if not each.pairs or each.differences["length"].images < FEW_IMAGES:
            note += " That is too few images to rely on."
        if each.method == "near" and each.pairs < each.of / 2:
            note += " For more, caption again with a --max-new-tokens that brings the longer ones down."
        notes.append(note)
    return Table(f"{comparison.command}, at matched length", rows, notes)


def _match(first: Result, other: Result) -> Matched:
    everything, cut = list(_pairs(first, other)), _CUTS.get(first.command)
    pairs = []
    for pair in everything:
        shorter, longer = sorted(count_words(item.caption or "") for item in pair)
        if shorter and cut:
            try:
                pairs.append([cut(item, shorter) for item in pair])
            except (AttributeError, KeyError, TypeError) as error:
                raise UserError(
                    f"{first.folder} or {other.folder}: items.jsonl lacks the verdicts on {pair[0].image[:200]!r} "
                    f"({error}); run its evaluation again"
                ) from None
        elif shorter and shorter >= _NEAR * longer:
            pairs.append(list(pair))
    head = other.name, "cut" if cut else "near", len(pairs), len(everything)
    before = _difference(everything)
    if not pairs:
        return Matched(*head, {}, {}, {}, before)
    base, own = (estimate(side)[OVERALL] for side in zip(*pairs, strict=True))
    return Matched(*head, base, own, _difference(pairs), before)


def _difference(pairs: Sequence[Sequence[Item]]) -> dict[str, Estimate]:
    return paired_difference([pair[1] for pair in pairs], [pair[0] for pair in pairs])[OVERALL]


def _pairs(first: Result, other: Result) -> Iterator[tuple[Item, Item]]:
    """Where one result has fewer samples of an image, they are used again in turn."""
    samples = defaultdict[tuple[str, str], tuple[list[Item], list[Item]]](lambda: ([], []))
    for side, result in enumerate((first, other)):
        for item in result.items:
            samples[item.dataset, item.image][side].append(dataclasses.replace(item, dataset="all"))
    for ours, theirs in samples.values():
        yield from ((ours[i % len(ours)], theirs[i % len(theirs)]) for i in range(max(len(ours), len(theirs))))


def _cut_chair(item: Item, words: int) -> Item:
    """The whole caption is read, so that a cut after the "baby" of "baby elephant" makes no person."""
    named = [name for _, name in mentions(item.caption or "", len(first_words(item.caption or "", words)))]
    return dataclasses.replace(item, ratios=chair_ratios(named, set(item.details["truth"])) | {"length": (words, 1)})


def _cut_hallucination(item: Item, words: int) -> Item:
    """Propositions are taken to share out the caption in order, by their own lengths. The nearest end is chosen."""
    verdicts, length = item.details["propositions"], count_words(item.caption or "")
    sizes = list(itertools.accumulate(max(1, count_words(claim)) for claim in verdicts))
    ends = [length * size / sizes[-1] for size in sizes] or [words]
    last = min(range(len(ends)), key=lambda i: abs(ends[i] - words))
    true = share(list(verdicts.values())[: last + 1])
    ratios = {"correct": as_one(true), "correct_pooled": true, "length": (ends[last], 1)}
    return dataclasses.replace(item, ratios=ratios)


_CUTS: dict[str, Callable[[Item, int], Item]] = {"chair": _cut_chair, "hallucination": _cut_hallucination}
_METHODS = {
    "cut": "Of an image's two captions, the longer is cut to the shorter one's length, and its verdicts are recounted.",
    "near": f"Only pairs of captions in which the shorter has at least {_NEAR:.0%} of the longer one's words.",
}
