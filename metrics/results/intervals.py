"""Scores from items, with 95% intervals from a bootstrap over images, and differences that pass an exact test too.

All of an image's questions and samples are drawn together, since they rise and fall together. Each data set keeps its
size in every draw, and the overall score is the plain mean of the data sets' scores, undefined if one of them is.
"""

import dataclasses
import fnmatch
import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from metrics.items import Item, weighted
from metrics.metric import Derived
from metrics.results.unscored import withheld
from runtime.seeds import random_stream

OVERALL = ""  # the key of the mean over data sets
LEAST_SEEDS = 3  # for an interval; two agree by chance too often, where runs either learn or collapse

_RESAMPLES = 2000
_SWAP_BITS = 11  # 2,048 ways to swap
_RESAMPLES_AT_ONCE, _IMAGES_AT_ONCE = 100, 512  # their weights fit in the processor's cache


@dataclass(frozen=True)
class Estimate:
    value: float | None  # None if nothing could be scored, or if too much went unscored
    interval: tuple[float, float] | None  # None with fewer than two images, or for a difference fewer than six
    images: int  # that were scored

    def span(self, scale: int) -> list[float]:
        """The value and then the ends of its interval, as far as they are known."""
        return [] if self.value is None else [scale * each for each in (self.value, *(self.interval or ()))]


@dataclass(frozen=True)
class _Draws:
    values: np.ndarray  # of one score: on the data itself, and then on each draw
    shares: np.ndarray  # each image's share of the score's weight


def estimate(items: Sequence[Item], derived: Mapping[str, Derived]) -> dict[str, dict[str, Estimate]]:
    """Every score of every data set, and of `OVERALL`."""
    columns, strata = _columns(items)
    draws = _by_dataset(items, [columns[item.image] for item in items], _bootstrap_weights(strata), derived)
    scores = {
        dataset: {name: _estimate(each.values, np.count_nonzero(each.shares)) for name, each in own.items()}
        for dataset, own in draws.items()
    }
    _withhold(scores, withheld(items, derived))
    return scores


def paired_difference(
    items: Sequence[Item], base: Sequence[Item], derived: Mapping[str, Derived]
) -> dict[str, dict[str, Estimate]]:
    """`items` minus `base`, which cover the same images. Both face the same draws, so what they share cancels.

    The interval spans the bootstrap's and the permutation test's. The first is too narrow on few images, and the second
    where one side's scores are noisier, as those of shorter captions are.
    An image that unparsed replies left without a score in one is left out of that score in both.
    """
    too_few = [withheld(each, derived) for each in (items, base)]
    items, base = _without_unparsed([items, base], derived)
    columns, strata = _columns(items)
    ours, theirs = (
        _by_dataset(own, [columns[item.image] for item in own], _bootstrap_weights(strata), derived)
        for own in (items, base)
    )
    exact = _permutation_intervals(items, base, columns, derived)
    differences: dict[str, dict[str, Estimate]] = {dataset: {} for dataset in ours}
    for dataset, scores in ours.items():
        for name, own in scores.items():
            if other := theirs[dataset].get(name):
                images = min(np.count_nonzero(own.shares), np.count_nonzero(other.shares))
                drawn = _estimate(own.values - other.values, images)
                ends = [*exact[dataset, name], *(drawn.interval or [np.inf])]
                interval = (min(ends), max(ends)) if np.isfinite(ends).all() else None
                differences[dataset][name] = dataclasses.replace(drawn, interval=interval)
    for each in too_few:
        _withhold(differences, each)
    return differences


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


def sign_flip_interval(values: np.ndarray) -> tuple[float, float]:
    """The permutation test's interval for a plain mean. It is infinite with fewer than six values."""
    swapped, _ = _swaps(len(values))
    swapped = swapped[:, np.arange(len(values)) % swapped.shape[1]]
    return _middle(divide(swapped @ values, swapped.sum(axis=1)))


def denominator(item: Item, name: str, derived: Mapping[str, Derived]) -> float:
    """What the item adds to the count of a score."""
    if name in derived:
        return sum(item.ratios[key][1] for key in fnmatch.filter(item.ratios, derived[name].counted_by))
    return item.ratios.get(name, (0, 0))[1]


def divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator == 0, np.nan, denominator)


def _permutation_intervals(
    items: Sequence[Item], base: Sequence[Item], columns: dict[str, int], derived: Mapping[str, Derived]
) -> dict[tuple[str, str], tuple[float, float]]:
    """By data set and score, an interval that excludes 0 just when a paired permutation test rejects at 5%.

    If the two differ only by noise, it is as likely that some images had their results the other way round. A swap of
    images that hold a share w of the weight, and differ by d, lowers the difference by 2wd. So each swap gives an
    estimate of d, and the test rejects when at most 2.5% of these lie on one side of 0 (Hartigan, 1969).
    """
    swapped, weights = _swaps(len(columns))
    if len(base) != len(items):  # or the side with more samples of an image would outweigh the other
        base = [weighted(item, len(items) / len(base)) for item in base]
    count = swapped.shape[1]
    places = [2 * (columns[item.image] % count) + side for side, own in enumerate((items, base)) for item in own]
    intervals = {}
    for dataset, scores in _by_dataset([*items, *base], places, weights, derived).items():
        for name, each in scores.items():
            differences = np.subtract(*np.split(each.values, 2))  # the first swaps nothing
            moved = swapped @ each.shares.reshape(count, 2).sum(axis=1)
            intervals[dataset, name] = _middle(divide(differences[0] - differences, 2 * moved))
    return intervals


def _middle(estimates: np.ndarray) -> tuple[float, float]:
    """The range that leaves out 2.5% of the swaps at each end. One with no estimate counts as lying beyond both."""
    tail, undefined = int(0.025 * len(estimates)), np.isnan(estimates)
    low, high = np.sort(np.where(undefined, -np.inf, estimates)), np.sort(np.where(undefined, np.inf, estimates))
    return float(low[tail]), float(high[-1 - tail])


@functools.lru_cache(maxsize=2)
def _swaps(images: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Whether each swap takes each image, and the weights that then make up one result and the other.

    Up to 11 images these are all the swaps. Beyond, they are a subgroup, which keeps the test exact as a random sample
    wouldn't: each image has a code, and a swap takes those that share an odd number of bits with its own number.
    Past 2,047 images, several share a code.
    """
    bits = min(images, _SWAP_BITS)
    single = 2 ** np.arange(bits)
    others = random_stream("swaps").permutation(np.setdiff1d(np.arange(1, 2**bits), single))
    codes = np.concatenate([single, others])[:images]
    swapped = np.bitwise_count(np.arange(2**bits)[:, None] & codes) % 2
    ours = np.stack([1 - swapped, swapped], axis=2).reshape(len(swapped), -1)  # an image's two results lie side by side
    both = np.vstack([ours, 1 - ours])
    return swapped.astype(float), np.array_split(both, 1 + len(both) // _RESAMPLES_AT_ONCE)


def _withhold(scores: dict[str, dict[str, Estimate]], too_few: dict[str, dict[str, float]]) -> None:
    for dataset, names in too_few.items():
        for own in (scores[dataset], scores[OVERALL]):
            for name in own.keys() & names:
                own[name] = Estimate(None, None, own[name].images)


def _by_dataset(
    items: Sequence[Item], places: Sequence[int], weights: list[np.ndarray], derived: Mapping[str, Derived]
) -> dict[str, dict[str, _Draws]]:
    """The draws of each data set and of `OVERALL`, by score. An item's place is its column in the weights."""
    rows = defaultdict[str, list[int]](list)
    for row, item in enumerate(items):
        rows[item.dataset].append(row)
    draws = {
        dataset: _draws([items[row] for row in own], np.array([places[row] for row in own]), weights, derived)
        for dataset, own in rows.items()
    }
    overall = {}
    for name in dict.fromkeys(name for scores in draws.values() for name in scores):
        parts = [scores[name] for scores in draws.values() if name in scores]
        values, shares = [each.values for each in parts], [each.shares for each in parts]
        overall[name] = _Draws(np.mean(values, axis=0), np.mean(shares, axis=0))
    return draws | {OVERALL: overall}


def _draws(
    items: Sequence[Item], places: np.ndarray, all_weights: list[np.ndarray], derived: Mapping[str, Derived]
) -> dict[str, _Draws]:
    """One data set's scores under each row of weights. A derived score is absent where one of its parts is."""
    blocks = [slice(start, start + _IMAGES_AT_ONCE) for start in range(places.min(), places.max() + 1, _IMAGES_AT_ONCE)]
    names = list(dict.fromkeys(name for item in items for name in item.ratios))
    sums = np.zeros((all_weights[0].shape[1], len(names), 2))  # each image's numerator and denominator of each score
    for i, name in enumerate(names):
        for j, part in enumerate(zip(*(item.ratios.get(name, (0, 0)) for item in items), strict=True)):
            sums[:, i, j] = np.bincount(places, part, len(sums))
    pairs = np.array([pair for item in items for pair in item.pairs]).reshape(-1, 2)
    pair_columns = np.repeat(places, [len(item.pairs) for item in items])
    chunks = []
    for weights in all_weights:
        totals = np.sum([np.tensordot(weights[:, each].astype(float), sums[each], 1) for each in blocks], axis=0)
        ratios = {name: divide(*totals[:, i].T) for i, name in enumerate(names)}
        combined = {}
        for name, score in derived.items():
            parts = [fnmatch.filter(ratios, pattern) for pattern in score.parts]
            if all(parts) and score.from_pairs:
                combined[name] = score.combine(*pairs.T, weights[:, pair_columns].astype(float))
            elif all(parts):
                combined[name] = score.combine(*(ratios[key] for keys in parts for key in keys))
        chunks.append(combined | ratios)

    draws = {}
    for name in chunks[0]:
        counted = fnmatch.filter(names, derived[name].counted_by) if name in derived else [name]
        counts = sums[:, [names.index(each) for each in counted], 1].sum(axis=1)
        draws[name] = _Draws(np.concatenate([chunk[name] for chunk in chunks]), counts / (counts.sum() or 1))
    return draws


def _without_unparsed(results: Sequence[Sequence[Item]], derived: Mapping[str, Derived]) -> Sequence[Sequence[Item]]:
    if not any(item.unparsed for items in results for item in items):
        return results
    names = {name for items in results for item in items for name in item.ratios}
    lost = set[tuple[str, str, str]]()
    for items in results:
        failed = {(item.dataset, item.image, name) for item in items if item.unparsed for name in names}
        known = ((item.dataset, item.image, name) for item in items for name, (_, n) in item.ratios.items() if n)
        lost |= failed.difference(known)

    def cleared(item: Item) -> Item:
        gone = {name: (0.0, 0.0) for name in item.ratios if (item.dataset, item.image, name) in lost}
        if not gone:
            return item
        loses_pairs = any(score.from_pairs and score.counted_by in gone for score in derived.values())
        return dataclasses.replace(item, ratios=item.ratios | gone, pairs=[] if loses_pairs else item.pairs)

    return [list(map(cleared, items)) for items in results]


def _columns(items: Sequence[Item]) -> tuple[dict[str, int], tuple[int, ...]]:
    """Each image's column, and the sizes of the strata in which the columns lie."""
    memberships = defaultdict[str, set[str]](set)
    for item in items:
        memberships[item.image].add(item.dataset)
    strata = defaultdict[tuple[str, ...], list[str]](list)  # images, by the data sets that they are in
    for image in sorted(memberships):
        strata[tuple(sorted(memberships[image]))].append(image)
    columns = {image: column for column, image in enumerate(itertools.chain(*strata.values()))}
    return columns, tuple(map(len, strata.values()))


@functools.lru_cache(maxsize=2)  # a comparison needs the same draws many times, and they are its slowest part
def _bootstrap_weights(strata: tuple[int, ...]) -> list[np.ndarray]:
    """How often each image is drawn, in strata of these sizes: once each, and then at random. 2 kB an image."""
    chunks = [np.ones((1, sum(strata)), np.uint8)]
    random = random_stream("bootstrap")
    for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE):
        counts = [random.multinomial(size, np.full(size, 1 / size), _RESAMPLES_AT_ONCE) for size in strata]
        chunks.append(np.hstack(counts).astype(np.uint8))  # an image is drawn a dozen times at most
    return chunks


def _estimate(values: np.ndarray, images: int | np.integer) -> Estimate:
    value, interval = None if np.isnan(values[0]) else float(values[0]), None
    if value is not None and images >= 2 and not np.isnan(values[1:]).all():
        interval = tuple(np.nanpercentile(values[1:], [2.5, 97.5]).tolist())
    return Estimate(value, interval, int(images))
