"""Extra reward terms, GDPO, and the reward on its own."""

import json
from dataclasses import asdict, replace

import pytest
import torch
from PIL import Image
from pytest import approx

import grpo
from judges import Judges
from rewards import BATCH_TERMS, EXTRA_TERMS, Score
from runtime.data import load_dataset
from runtime.errors import UserError
from runtime.files import read_lines
from runtime.run.figures import summarise
from tests.helpers import LetterJudge

# Completeness barely varies, and ranks the captions the other way round from correctness but for the middle one.
TERMS = [{"completeness": a, "correctness": b} for a, b in [(0.51, 0.0), (0.50, 0.5), (0.49, 1.0)]]


def test_decoupled_advantages_by_hand():
    """Normalised, the terms are (1, 0, −1) and (−1, 0, 1). Mixed first, correctness would win whatever its weight."""
    scores = [Score(0, None, None, [], {}, terms | {"constant": 0.3}, 0) for terms in TERMS]
    weights = {"completeness": 0.75, "correctness": 0.25, "constant": 9}
    assert grpo.decoupled_advantages(scores, weights).tolist() == approx([0.5, 0, -0.5], abs=1e-4)
    rewards = torch.tensor([0.75 * each["completeness"] + 0.25 * each["correctness"] for each in TERMS])
    assert grpo.group_advantages(rewards).tolist() == approx([-1, 0, 1], abs=1e-4)
    centred = grpo.decoupled_advantages(scores, weights, divide_by_std=False)
    assert centred.tolist() == approx([-0.1175, 0, 0.1175], abs=1e-6)


def test_the_shares_follow_the_normalised_terms():
    rest = {
        "reward": 0,
        "text": "",
        "length": 1,
        "truncated": False,
        "queries_asked": 0,
        "sub_captions": [],
        "cut": False,
    }
    group = {"captions": [terms | {"terms": terms} | rest for terms in TERMS]}
    summary = summarise([group], {"completeness": 0.75, "correctness": 0.25}, normalised=True)
    assert (summary["completeness_share"], summary["correctness_share"]) == approx((1.5, -0.5))


@pytest.mark.report
@pytest.mark.parametrize("normalise", [False, True])
def test_any_number_of_terms_reach_the_advantages_the_logs_and_the_report(settings, monkeypatch, capsys, normalise):
    for letter in "aeiou":
        monkeypatch.setitem(EXTRA_TERMS, f"from_{letter}", lambda caption, x=letter: sum(c > x for c in caption.text))
    weights = {"from_a": 0.1, "from_u": -0.2}
    s = replace(settings, alpha=1, sampler_start="uniform", steps=1, weights=weights, normalise_terms=normalise)
    grpo.train(s, Judges(LetterJudge()))

    for group in read_lines(s.out / "rollouts.jsonl"):
        captions = group["captions"]
        terms = torch.tensor([[each["terms"][name] for each in captions] for name in ("completeness", *weights)])
        assert terms[1].tolist() == [sum(c > "a" for c in each["text"]) for each in captions]
        mixer = torch.tensor([1, 0.1, -0.2])
        assert [each["reward"] for each in captions] == approx((mixer @ terms).tolist(), abs=1e-6)
        expected = mixer @ grpo.group_advantages(terms) if normalise else grpo.group_advantages(mixer @ terms)
        assert [each["advantage"] for each in captions] == approx(expected.tolist(), abs=1e-4)
    (line,) = read_lines(s.out / "metrics.jsonl")
    assert line["from_e"] > 0 == line["from_e_share"] != line["from_a_share"]
    assert line["completeness_share"] + line["from_a_share"] + line["from_u_share"] == approx(1)
    assert f"from_o {line['from_o']:.3f}" in capsys.readouterr().out
    assert json.loads((s.out / "config.json").read_text())["settings"]["weights"] == weights
    page = (s.out / "report.html").read_text()
    assert "from_o" in page and f"advantage {captions[0]['advantage']:.2f}" in page
    with pytest.raises(UserError, match="--weights: was"):
        grpo.train(replace(s, weights={"from_a": 1}), Judges(LetterJudge()))


@pytest.mark.parametrize(
    ("term", "weights", "message"),
    [
        ("short", {"shrot": 1}, "--weights shrot: .* has .*short"),
        ("short", {"correctness": 1}, "set by --alpha"),
        ("short", {"short": float("nan")}, "finite"),
        ("length", {}, "a figure called 'length'"),
    ],
)
def test_a_weight_needs_a_term_and_a_term_a_name_of_its_own(settings, monkeypatch, term, weights, message):
    monkeypatch.setitem(EXTRA_TERMS, term, lambda caption: 0)
    with pytest.raises(UserError, match=message):
        grpo.train(replace(settings, weights=weights))


def test_a_batch_term_gets_whole_groups_in_one_call_and_must_give_a_number_for_each_caption(settings, monkeypatch):
    query = {"question": "Which?", "options": ["red", "blue"], "answer": "A"}
    images = [Image.new("RGB", (8, 8), colour) for colour in ("red", "red", "blue")]
    reward = grpo.load_reward(replace(settings, alpha=1))

    def values(term):
        monkeypatch.setitem(BATCH_TERMS, "mine", term)
        return [score.terms["mine"] for score in reward(images, ["a", "b", "c"], [[query]] * 3)]

    assert values(lambda groups: [torch.arange(len(each.captions)) + len(groups) for each in groups]) == [2, 3, 2]
    for wrong in (None, [1, 2, 3], [[1, 2]], [[1], [2, 3]]):
        with pytest.raises(UserError, match="'mine' must give a list for each group"):
            values(lambda _, wrong=wrong: wrong)
    with pytest.raises(UserError, match="'mine' gave nan for 'c'"):
        values(lambda _: [[1, 2], [float("nan")]])
    monkeypatch.setitem(EXTRA_TERMS, "mine", len)
    with pytest.raises(UserError, match="another name"):
        grpo.load_reward(settings)


def test_the_reward_alone_is_the_reward_of_training(settings, data):
    s = replace(settings, steps=1, queries_per_image=3, sampler_start="uniform", max_sub_captions=0)
    grpo.train(s)
    examples, images, captions, queries, expected = load_dataset(data).examples, [], [], [], []
    for group in read_lines(s.out / "rollouts.jsonl"):
        example = examples[group["example"]]
        for c, caption in enumerate(group["captions"]):
            as_dicts = [
                asdict(query) | {"options": list(query.options), "answer": "ABCD"[query.answer]}
                for query in example.queries
            ]
            images.append([example.image, str(example.image), Image.open(example.image).convert("RGBA")][c])
            queries.append(as_dicts if c else example.queries)
            captions.append(caption["text"])
            expected.append(caption["reward"])

    reward = grpo.load_reward(replace(s, policy="/no/such/model"))
    assert [score.reward for score in reward(images, captions, queries)] == approx(expected, abs=1e-5)
    assert len(set(expected)) > 6 and reward([], [], []) == []
    with pytest.raises(UserError, match="1 images, 2 captions"):
        reward(images[:1], captions[:2], queries[:1])
    with pytest.raises(UserError, match=r"queries\[0\]: no options"):
        reward(images[:1], captions[:1], [[{"question": "What?", "answer": "A"}]])
