"""How often a comparison earns a star, with and without a true gain. docs/protocols.md has the figures of

OMP_NUM_THREADS=1 python -m tests.metrics.results.noise
"""

import dataclasses
from pathlib import Path

import numpy as np

from metrics.items import LENGTH, Item
from metrics.metric import Derived, Metric, harmonic_mean
from metrics.results.compare import comparison, difference_cell
from metrics.results.folder import Result
from metrics.results.intervals import OVERALL, over_seeds, paired_difference
from metrics.results.matching import match_lengths
from runtime.seeds import random_stream

AT_ONCE = 25  # trials, each as a score of the same items
NAMES = [str(trial) for trial in range(AT_ONCE)]


# A kind of figure gives one side's numerators and denominators, from each image's ease, which both sides share.


def normal(random, ease, gain, side):
    """A gain of 1 is half the standard deviation of an image's difference."""
    return ease + random.normal(gain / 2**0.5, 1, ease.shape), 1


def zero_or_one(random, ease, gain, side):
    return random.random(ease.shape) < 0.75 * ease + 0.25 * gain, 1


def skewed(random, ease, gain, side):
    return ease * random.lognormal(gain, 1.5, ease.shape), 1


def pooled(random, ease, gain, side, mentions=4):
    """One caption in twenty loops, and so counts thirty times."""
    count, repeats = 1 + random.poisson(mentions - 1, ease.shape), np.where(random.random(ease.shape) < 0.05, 30, 1)
    return repeats * random.binomial(count, 0.75 * ease + 0.25 * gain), repeats * count


def longer(random, ease, gain, side):
    """The same rate from four times the mentions. The sides then differ by more than noise, so no test is exact."""
    count = 1 + random.poisson(15 if side else 3, ease.shape)
    return random.binomial(count, 0.75 * ease + 0.25 * gain), count


def plain(kind, datasets=1, derived=False):
    def differences(random, images, gain):
        names = [f"{name} {part}" for name in NAMES for part in "pr"] if derived else NAMES
        combined = {name: Derived((f"{name} p", f"{name} r"), harmonic_mean, f"{name} p") for name in NAMES * derived}
        ease, sides = random.random((images, len(names))), []
        for side in (1, 0):
            ratios = np.stack(np.broadcast_arrays(*kind(random, ease, side * gain, side)), axis=2).tolist()
            rows = [dict(zip(names, row, strict=True)) for row in ratios]
            sides.append([Item(f"set {i % datasets}", str(i), row) for i, row in enumerate(rows)])
        return paired_difference(*sides, combined)[OVERALL]

    return differences


def _cut(item, words):
    ratios = {name: (hits[:words].sum(), words) for name, hits in zip(NAMES, item.details["hits"], strict=True)}
    return dataclasses.replace(item, ratios=ratios | {LENGTH: (words, 1)})


def matched(cut):
    def differences(random, images, gain):
        ease, results = random.random((images, AT_ONCE, 1)), []
        for side in (0, 1):
            items = []
            for i, words in enumerate(random.integers(6, 12, images).tolist()):
                hits = random.random((AT_ONCE, words)) < 0.75 * ease[i] + 0.25 * side * gain
                items.append(_cut(Item("set", str(i), {}, "word " * words, details={"hits": hits}), words))
            results.append(Result(Path(), Metric("made up", cut=cut), str(side), {}, "", items, {}))
        return match_lengths(comparison(results))[0].differences

    return differences


KINDS = {
    "Mean of normal scores": plain(normal),
    "Mean of 0 or 1": plain(zero_or_one),
    "Mean of skewed scores": plain(skewed),
    "Pooled ratio, with loops": plain(pooled),
    "F score of two such ratios": plain(pooled, derived=True),
    "Mean of three data sets": plain(zero_or_one, datasets=3),
    "Matched length, cut": matched(_cut),
    "Matched length, near pairs": matched(None),
    "Pooled ratio, one side four times as long": plain(longer),
}
RUNS = {  # the final scores of runs, each with its own seed
    "Normal": lambda random, size: random.normal(size=size),
    "Skewed": lambda random, size: random.lognormal(size=size),
    "Share of five images": lambda random, size: random.binomial(5, 0.5, size) / 5,
    "Half the runs collapse": lambda random, size: random.binomial(1, 0.5, size) + random.normal(0, 0.03, size),
    "Uniform": lambda random, size: random.random(size),
}


def stars(kind, images, trials, gain=0):
    """The share of comparisons with a star."""
    random, cells = random_stream("noise", kind, images), []
    for _ in range(trials // AT_ONCE):
        differences = KINDS[kind](random, images, gain)
        cells += [difference_cell(differences.get(name), 100) for name in NAMES]
    return np.mean([cell.endswith("*") for cell in cells])


def excluding_zero(kind, seeds, trials):
    """The share of intervals over seeds that exclude 0, between two arms that are alike."""
    ours, theirs = RUNS[kind](random_stream("noise", kind, seeds), (2, trials, seeds))
    intervals = [over_seeds(each)[1:] or (0, 0) for each in ours - theirs]
    return np.mean([low > 1e-12 or high < -1e-12 for low, high in intervals])


def _row(name, shares):
    print(f"| {name} |", " | ".join(f"{100 * share:.1f}" for share in shares), "|", flush=True)


if __name__ == "__main__":
    print("Noise on 5, 6, 10, 30 and 300 images, then a gain on 10 and 30")
    for kind in KINDS:
        gains = [stars(kind, images, 500, gain=1) for images in (10, 30)]
        _row(kind, [stars(kind, images, 2000) for images in (5, 6, 10, 30, 300)] + gains)
    print("Noise over 3, 4, 5, 6 and 10 seeds")
    for kind in RUNS:
        _row(kind, [excluding_zero(kind, seeds, 10_000) for seeds in (3, 4, 5, 6, 10)])
