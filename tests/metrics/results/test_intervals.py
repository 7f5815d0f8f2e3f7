"""The bootstrap, and comparisons."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from metrics.items import Item, count_words
from metrics.judge_accuracy import JUDGES, auc
from metrics.metric import Metric, harmonic_mean
from metrics.results.compare import compare_results, difference_cell, table
from metrics.results.folder import Result
from metrics.results.intervals import OVERALL, Estimate, estimate, paired_difference
from runtime.errors import UserError
from tests.evaluation import METRICS, any_loss


def items(values, images=None, dataset="set"):
    return [
        Item(dataset, str(image), {"x": (value, 1)}) for image, value in zip(images or range(999), values, strict=False)
    ]


def result(name, values, **changes):
    return dataclasses.replace(
        Result(Path(name), METRICS["prism"], name, {"judge": "J"}, "d", items(values), {}), **changes
    )


def test_the_interval_of_a_share_is_the_binomial_one():
    score = estimate(items([0, 1] * 200), {})[OVERALL]["x"]
    assert score.value == 0.5
    assert score.interval == pytest.approx((0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025), abs=0.006)


def test_more_samples_of_the_same_images_do_not_narrow_it():
    values = [0, 1] * 10
    once = estimate(items(values), {})[OVERALL]["x"]
    assert estimate(items(values * 5, list(range(20)) * 5), {})[OVERALL]["x"] == once
    assert estimate(items(values, dataset="a") + items(values, dataset="b"), {})[OVERALL]["x"] == once


def test_pairing_finds_a_small_steady_gain():
    base = np.linspace(0, 0.9, 30)
    difference = paired_difference(items(base + 0.01)[::-1], items(base), {})[OVERALL]["x"]
    assert (difference.value, *difference.interval) == pytest.approx((0.01, 0.01, 0.01))
    assert np.ptp(estimate(items(base), {})[OVERALL]["x"].interval) > 0.15


def test_one_image_has_no_interval():
    assert estimate(items([1]), {})[OVERALL]["x"].interval is None


def unparsed(item):
    return dataclasses.replace(item, ratios=dict.fromkeys(item.ratios, (0, 0)), pairs=[], unparsed=["cut off"])


@any_loss()
def test_unparsed_replies_are_no_gain():
    base = result("a", [0, 1] * 30)
    failing = [item if item.ratios["x"][0] else unparsed(item) for item in base.items]
    for results in ([base, result("b", [], items=failing)], [result("b", [], items=failing), base]):
        (comparison,) = compare_results(results)
        assert comparison.differences[0][OVERALL]["x"] == Estimate(0, (0, 0), 30)
        assert "unparsed replies, which may bias" in table(comparison).text()
    assert not compare_results([base, base])[0].warnings


@any_loss()
def test_unparsed_replies_are_no_gain_in_auc():
    base = [Item("set", str(i), {"pair_accuracy": (i % 2, 1)}, pairs=[(i % 2, 0.5)]) for i in range(10)]
    failing = [item if i % 2 else unparsed(item) for i, item in enumerate(base)]
    assert paired_difference(failing, base, JUDGES.derived)[OVERALL]["auc"].value == 0
    assert estimate(list(map(unparsed, base)), JUDGES.derived)[OVERALL]["auc"].value is None


def test_a_caption_that_names_nothing_stays_in_a_difference():
    base = [Item("set", str(i), {"chair_i": (i, 1), "chair_s": (i, 1)}) for i in (0, 1)]
    silent = [base[0], Item("set", "1", {"chair_i": (0, 0), "chair_s": (0, 1)})]
    assert paired_difference(silent, base, {})[OVERALL]["chair_i"].value == -0.5


@any_loss()
def test_a_mean_is_undefined_when_a_part_is():
    assert estimate(items([1, 1], dataset="easy") + list(map(unparsed, items([0, 0]))), {})[OVERALL]["x"].value is None
    battles = [Item("set", "1", {"arena/weak": (1, 1)}), unparsed(Item("set", "2", {"arena/strong": (-1, 1)}))]
    assert estimate(battles, METRICS["arena"].derived)[OVERALL]["arena"].value is None


@any_loss()
def test_only_scored_images_count_towards_an_interval():
    def partly(scored):
        own = items([0, 1] * 30)
        return own[:scored] + list(map(unparsed, own[scored:]))

    assert estimate(partly(1), {})[OVERALL]["x"].interval is None
    for scored, warned in ((29, True), (30, False)):
        (comparison,) = compare_results([result("a", [0, 1] * 30), result("b", [], items=partly(scored))])
        assert ("own intervals are too narrow" in table(comparison).text()) == warned
    rare = [*items([0, 1] * 30), Item("set", "0", {"rare": (1, 1)})]
    assert "intervals of rare are" in table(compare_results([result("a", [], items=rare)] * 2)[0]).text()


def test_a_name_selects_no_arithmetic():
    names = ["precision", "recall", "arena/M", "letter_edge/A", "objects_precision", "pair_accuracy", "auc", "arena"]
    own = [Item("set", str(i), dict.fromkeys(names, (i, 2))) for i in range(3)]
    (comparison,) = compare_results([result("a", [], items=own, metric=Metric("mine"))] * 2)
    assert comparison.summaries[0][OVERALL]["counts"] == dict.fromkeys(names, 6)
    assert list(comparison.differences[0][OVERALL]) == names


def test_a_star_needs_an_interval_that_excludes_zero():
    intervals = [(0.1, 0.3), (-0.3, -0.1), (-0.1, 0.3), (0, 0.3), None]
    stars = [difference_cell(Estimate(0.2, each, 50), 100).endswith("*") for each in intervals]
    assert stars == [True, True, False, False, False]


def test_only_shares_are_shown_times_100():
    own = [Item("set", "0", {"x": (1, 4), "claims": (7, 1), "length": (12, 1)})]
    (comparison,) = compare_results([result("a", [], items=own, metric=Metric("mine", unscaled=("claims",)))] * 2)
    assert [row[2] for row in table(comparison).rows[1:4]] == ["25.0 n=4", "7.0 n=1", "12.0 n=1"]


def test_auc_counts_ties_as_halves_and_obeys_weights():
    true, false = np.array([0.9, 0.5]), np.array([0.5, 0.1])
    assert auc(true, false, np.array([[1, 1], [0, 2], [2, 1]])).tolist() == [3.5 / 4, 1, 8 / 9]


def test_harmonic_mean_and_words():
    assert (harmonic_mean(0.5, 1.0), harmonic_mean(0.0, 0.0)) == (pytest.approx(2 / 3), 0)
    assert count_words("- **A** well-lit café, 3.5 m. 两只猫") == 8


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (result("b", [1, 1, 1], judge={"judge": "K"}), "judge is 'J' and 'K'"),
        (result("b", [1, 1, 1], data="e"), "different data"),
        (result("b", [1, 1, 1, 0]), "3 in common"),
        (result("b", [1, 1, 1], revisions_behind=1), "b was scored under revision"),
    ],
)
def test_a_mismatch_is_refused_or_else_announced(other, message):
    results = [result("a", [0, 0, 0]), other]
    with pytest.raises(UserError, match=message):
        compare_results(results)
    (comparison,) = compare_results(results, allow_mismatch=True)
    assert comparison.differences[0][OVERALL]["x"].value == 1
    assert message in table(comparison).text() and message in table(comparison).markdown()


def test_different_commands_are_not_compared():
    with pytest.raises(UserError, match="only one `prism`"):
        compare_results([result("a", [0]), result("b", [1], metric=METRICS["chair"])])


def test_names_stay_text_in_tables():
    (comparison,) = compare_results([result("a|<b>\n*c*\x1b[2J", [0] * 6), result("my_model", [1] * 6)])
    assert "| a\\|\\<b\\> \\*c\\* \\[2J | my_model |" in table(comparison).markdown()
    assert "| +100.0 [+100.0, +100.0] * |" in table(comparison).markdown()
    assert "\x1b" not in table(comparison).text()
