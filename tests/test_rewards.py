from collections import Counter
from dataclasses import replace

import pytest
from pytest import approx

import rewards
from judges import Judges, Verdict
from rewards import Group, draw_sub_captions, form, group_record, mix
from runtime.cluster.loader import LoadedExample
from runtime.data import Example
from runtime.data.queries import Query
from runtime.engine import Completion
from runtime.run.figures import summarise

QUERIES = (
    Query("Which vehicle?", ("bus", "car"), 0),
    Query("Not asked?", ("yes", "no"), 0),
    Query("Which colour?", ("blue", "red"), 1),
)


def score_groups(groups, judges, alpha, max_sub_captions, unit="sentences", error_cost=None):
    return rewards.score_groups(groups, judges, alpha, max_sub_captions, {}, unit, error_cost)


class WordJudge:
    """Knows an answer if the caption holds it, and doubts any sentence about a dog."""

    def __init__(self):
        self.calls = []

    def answer(self, items):
        self.calls.append(items)
        return [Verdict(float(query.options[query.answer] in caption)) for caption, query in items]

    def rate(self, items):
        self.calls.append(items)
        return [Verdict(0.0 if "dog" in sentence else 1.0) for _, sentence in items]


def group(*texts):
    captions = [Completion(None, [1], [2] * (1 + len(text.split())), text, [], False) for text in texts]
    return Group(LoadedExample(0, 0, Example("a.jpg", "a.jpg", QUERIES), None), captions, [0, 2], seed=0)


def test_the_mix_by_hand():
    assert mix(0.2, 0.8, alpha=0.05) == approx(0.77)


def test_the_worked_group_of_the_docs():
    import torch

    from grpo import group_advantages

    judge = WordJudge()
    texts = "A red bus.", "A bus.", "A red bus. A dog drives it.", ""
    (scores,) = score_groups([group(*texts)], Judges(judge, judge), alpha=0.05, max_sub_captions=5)
    assert [(s.completeness, s.correctness) for s in scores] == [(1, 1), (0.5, 1), (1, 0.5), (0, 0)]
    assert [s.reward for s in scores] == approx([1, 0.975, 0.525, 0])
    advantages = group_advantages(torch.tensor([[s.reward for s in scores]]))
    assert advantages[0].tolist() == approx([0.80, 0.74, -0.21, -1.33], abs=0.005)


def test_each_judge_gets_one_call_and_no_empty_caption():
    judge = WordJudge()
    scores = score_groups([group("A bus.", ""), group("A dog. A cat.", "Red.")], Judges(judge, judge), 0.5, 5)
    questions, sentences = judge.calls
    assert [query for _, query in questions] == [QUERIES[0], QUERIES[2]] * 3
    assert [sentence for _, sentence in sentences] == ["A bus.", "A dog.", "A cat.", "Red."]
    assert [[s.reward for s in each] for each in scores] == [[0.75, 0], [0.25, 0.5]]


def test_repeating_a_true_sentence_earns_nothing():
    (scores,) = score_groups([group("A dog. " + "A bus. " * 9, "A dog. A bus.")], Judges(None, WordJudge()), 0, 5)
    assert [(s.reward, s.completeness) for s in scores] == [(0.5, None)] * 2


def test_every_sentence_of_a_long_caption_is_as_likely_to_be_judged():
    caption = " ".join(f"There is thing {letter}{letter}." for letter in "abcdefghij")
    draws = [draw_sub_captions(caption, 5, seed) for seed in range(1000)]
    assert all(len(set(draw)) == 5 for draw in draws)
    assert list(Counter(sentence for draw in draws for sentence in draw).values()) == approx([500] * 10, abs=50)
    assert draws[0] == draw_sub_captions(caption, 5, 0)
    assert len(draw_sub_captions(caption, 0, 0)) == 10


@pytest.mark.parametrize(("alpha", "share"), [(0.5, 0.5), (0.25, 0.1)])
def test_the_summary_by_hand(alpha, share):
    """One varied group, in which the two rewards are uncorrelated and equally spread, and one constant group."""
    judge = WordJudge()
    groups = [group("A red bus.", "A red bus dog.", "A cat.", "A dog."), group(*["A bus."] * 4)]
    scores = score_groups(groups, Judges(judge, judge), alpha, 5)
    summary = summarise(list(map(group_record, groups, scores)), {"completeness": alpha, "correctness": 1 - alpha})
    assert (summary["completeness"], summary["correctness"], summary["zero_std"]) == (0.5, 0.75, 0.5)
    assert (summary["completeness_share"], summary["correctness_share"]) == approx((share, 1 - share))
    assert (summary["length"], summary["queries_asked"], summary["sub_captions_rated"]) == (27 / 8, 16, 8)


def test_an_invention_in_a_long_sentence_gets_a_verdict_of_its_own():
    judges, groups = Judges(None, WordJudge()), [group("A bus, a car, a dog and a van.")]
    assert score_groups(groups, judges, 0, 0)[0][0].correctness == 0
    assert score_groups(groups, judges, 0, 0, unit="claims")[0][0].correctness == 0.75


@pytest.mark.parametrize(("unit", "expected"), [("claims", [(0.5, 1), (0, 0)]), ("sentences", [(1, 0.5), (0, 0.5)])])
def test_with_claims_neither_judge_reads_a_sentence_that_was_cut_off(unit, expected):
    cut = group("A bus. A red dog", "A dog. A")
    cut.captions = [replace(each, truncated=True) for each in cut.captions]
    (scores,) = score_groups([cut], Judges(WordJudge(), WordJudge()), 0.5, 0, unit=unit)
    assert [(each.completeness, each.correctness) for each in scores] == expected


def test_with_an_error_cost_true_sentences_neither_cost_nor_hide_anything():
    texts = "A bus.", "A bus. A car.", "A dog.", "A dog. A bus. A car.", "A dog. A big dog.", ""
    (scores,) = score_groups([group(*texts)], Judges(None, WordJudge()), 0, 0, error_cost=0.1)
    assert [each.correctness for each in scores] == approx([1, 1, 0.9, 0.9, 0.81, 0])


def test_inventions_in_one_long_sub_caption_do_not_cost_as_one():
    (scores,) = score_groups([group("A dog" + " a dog" * 9 + ".")], Judges(None, WordJudge()), 0, 0, error_cost=0.1)
    assert scores[0].correctness == approx(0.81)


FIRST, SECOND = "A red bus waits at the corner. ", "Two people are about to get on it. "


@pytest.mark.parametrize(
    ("text", "truncated", "expected"),
    [
        (FIRST + SECOND, False, 1),
        (FIRST, False, 0.5),
        (FIRST + SECOND + FIRST, False, 2 / 3),
        ("In this image we can see a cup. The same picture also shows a cup.", False, 0.5),
        ("In the picture we can see a cup. In the picture, we can see a fork.", False, 0.5),
        ("In the picture we can see a cup. In the picture there is a silver fork.", False, 1),
        (FIRST + SECOND + "Behind the two of them there is a", True, 1 / 3),
        (FIRST + "A cup, a fork, a bowl, a pot, a pan.", False, 0.5),
        (FIRST + "A cup" + " and a cup" * 12 + ".", False, 0.5),
        ("There is a cup. There is a fork.", False, 0),
        ("", False, 0),
    ],
)
def test_form_by_hand(text, truncated, expected):
    assert form(Completion(None, [], [], text.strip(), [], truncated)) == approx(expected)
