"""Noise earns a star at most one time in twenty, and a true gain still earns one."""

import itertools

import numpy as np
import pytest
from scipy import stats

from metrics.items import Item
from metrics.judge_accuracy import JUDGES
from metrics.results import intervals
from metrics.results.compare import difference_cell
from metrics.results.intervals import OVERALL, over_seeds, paired_difference, sign_flip_interval
from tests.metrics.results import noise


def difference(ours, theirs):
    """Each side has a value for each image, or a row of values for its samples."""
    sides = [
        [Item("set", str(i), {"x": (value, 1)}) for i, row in enumerate(side) for value in np.atleast_1d(row)]
        for side in (ours, theirs)
    ]
    return paired_difference(*sides, {})[OVERALL]["x"]


@pytest.mark.parametrize("kind", list(noise.KINDS)[:-1])
def test_noise_seldom_earns_a_star(kind):
    """The bootstrap alone gives the first kind about 18% and 14%. The margin is for the few trials."""
    assert noise.stars(kind, 5, 50) == 0
    assert noise.stars(kind, 7, 200) <= 0.07


def test_a_gain_earns_one_nearly_as_often_as_by_students_test():
    """That has a power of 75% here."""
    assert noise.stars("Mean of normal scores", 30, 100, gain=1) > 0.65


@pytest.mark.parametrize("kind", noise.RUNS)
def test_noise_over_seeds_seldom_excludes_zero(kind):
    assert noise.excluding_zero(kind, 2, 50) == 0
    assert noise.excluding_zero(kind, 3, 400) <= 0.07


def test_of_all_ways_to_swap_eight_images_at_most_a_twentieth_earn_a_star():
    """Under noise each is as likely as any other, so this is the rate itself, with no sampling error."""
    random, swaps = np.random.default_rng(0), list(itertools.product((0, 1), repeat=8))
    counts = random.integers(1, 40, (8, 2))
    hits = random.binomial(counts, 0.3)
    sides = [
        [
            Item("set", str(i), {str(swap): (hits[i, swap[i] ^ side], counts[i, swap[i] ^ side]) for swap in swaps})
            for i in range(8)
        ]
        for side in (0, 1)
    ]
    cells = [difference_cell(each, 100) for each in paired_difference(*sides, {})[OVERALL].values()]
    assert 0 < sum(cell.endswith("*") for cell in cells) <= 0.05 * len(swaps)


@pytest.mark.parametrize("images", [12, 300, 3000])
def test_the_swaps_of_many_images_are_a_group(images):
    """Which makes the test exact: two swaps in turn are another of them."""
    swapped = intervals._swaps(images)[0].astype(bool)
    known = {row.tobytes() for row in swapped}
    assert len(known) == 2048 and not swapped[0].any() and (swapped.mean(axis=0) == 0.5).all()
    assert all({row.tobytes() for row in swapped ^ swapped[i]} == known for i in (1, 700, 2047))


def test_the_interval_ends_where_scipys_exact_test_begins_to_reject():
    values = np.random.default_rng(1).lognormal(size=9)
    low, high = sign_flip_interval(values)
    shifts = low - 1e-6, low + 1e-6, high - 1e-6, high + 1e-6
    tests = [stats.permutation_test([values - shift], np.mean, permutation_type="samples") for shift in shifts]
    assert [each.pvalue <= 0.05 for each in tests] == [True, False, False, True]
    assert difference(values, np.zeros(9)).interval == pytest.approx((low, high))


def test_five_gains_among_many_ties_are_no_star_and_six_are():
    cells = [difference_cell(difference(np.arange(11) < gains, np.zeros(11)), 100) for gains in (5, 6)]
    assert [cell.endswith("*") for cell in cells] == [False, True] and "[+0.0, " in cells[0]


def test_on_many_images_the_interval_is_the_usual_one():
    values = np.random.default_rng(2).normal(0.1, 1, 5000)
    half = 1.96 * values.std() / 5000**0.5
    assert difference(values, 0 * values).interval == pytest.approx(values.mean() + np.array([-half, half]), abs=0.003)


def test_more_samples_on_one_side_dont_undo_the_pairing():
    base = np.linspace(0, 0.9, 30)
    assert difference(np.repeat(base[:, None] + 0.01, 5, axis=1), base).interval == pytest.approx((0.01, 0.01))


def test_auc_is_swapped_with_its_pairs():
    def side(true, images):
        return [Item("set", str(i), {"pair_accuracy": (true, 1)}, pairs=[(true, 0.5)]) for i in range(images)]

    gains = [paired_difference(side(1, n), side(0, n), JUDGES.derived)[OVERALL]["auc"] for n in (5, 6)]
    assert [each.interval for each in gains] == [None, pytest.approx((1, 1))]


def test_from_six_seeds_the_exact_test_has_its_say():
    _, low, _ = over_seeds([1, 1, 1, 1, 1, -0.1])
    assert low == pytest.approx(-0.1) and stats.ttest_1samp([1, 1, 1, 1, 1, -0.1], 0).pvalue < 0.01
