"""`eval.py judges` on labelled images, with scripted judges on loopback."""

import json
import re
from pathlib import Path

import pytest
from PIL import Image

import rewards
from metrics.audit import caption_pairs, likely_inventions
from metrics.benchmarks.references import Reference
from tests.evaluation import Endpoint, any_loss, coco, refusal, run, write

LABELS = {"red": ["cup", "fork"], "green": ["bus", "car"], "blue": ["cow", "dog"]}
CLAIMS = ("--sub-captions", "claims", "--max-sub-captions", 0, "--error-cost", 0.1, "--weights", "form", 0.3)


def careful(text, colour):
    """Reads the caption for an option, and believes a concrete statement that names just the image's objects."""
    if colour:
        named = {name for own in LABELS.values() for name in own if name in text.partition("Statement:")[2]}
        return "5" if named and "moment" not in text and named <= set(LABELS[colour]) else "1"
    caption = text.partition("Description:")[2].partition("Question:")[0]
    options = re.findall(r"([A-D])\. (\w+)", text)
    known = [letter for letter, name in options if name in caption]
    return (known or [letter for letter, _ in options])[0]


@pytest.fixture
def audited(tmp_path):
    for colour in LABELS:
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{colour}.png")
    data = write(tmp_path / "instances.json", coco({f"{colour}.png": own for colour, own in LABELS.items()}))

    def audit(script, *flags):
        with Endpoint(script) as server:
            judges = ("--completeness-judge", server.model, "--correctness-judge", server.model)
            run("judges", *judges, "--data", data, "--out", tmp_path / "out", *flags)
        return json.loads((tmp_path / "out" / "summary.json").read_text())

    return audit


def wins(summary, of="reward"):
    return {key.partition("/")[2]: value for key, value in summary.items() if key.startswith(f"{of}_wins/")}


def test_the_papers_reward_has_gaps_even_with_perfect_judges_and_the_remedies_close_them(audited):
    gaps = {kind for kind, share in wins(audited(careful)).items() if share < 1}
    assert gaps == {"sentence_repeated", "bare_list", "list_of_sentences"}
    assert list(wins(audited(careful, *CLAIMS)).values()) == [1] * 9


def test_a_judge_that_believes_everything_catches_no_invention(audited):
    summary = audited(lambda text, colour: "5" if colour else careful(text, colour), *CLAIMS)
    assert list(wins(summary, "correctness").values()) == [0, 0, 0]


def test_an_extra_term_sees_the_real_image(audited, monkeypatch):
    seen = set()
    monkeypatch.setitem(rewards.EXTRA_TERMS, "mine", lambda c: seen.add(c.picture.image.getpixel((9, 9))) or 0)
    audited(careful)
    assert seen == {(255, 0, 0), (0, 128, 0), (0, 0, 255)}


@any_loss()
def test_an_unusable_verdict_leaves_its_pair_out(audited):
    summary = audited(lambda text, colour: "x" if colour == "red" else careful(text, colour))
    assert summary["counts"]["reward_wins/cut_off"] == 2 and summary["reward_wins/invented_in_run_on"] == 1


def test_too_few_labels_are_refused(tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.png")
    data = write(tmp_path / "instances.json", coco({"a.png": ["cup"]}))
    assert "two labelled objects" in refusal("judges", "--preset", "small", "--data", data, "--out", tmp_path / "out")


def test_the_invented_object_is_one_that_goes_with_the_scene():
    scenes = [{"cup", "fork"}, {"cup", "fork", "bowl"}, {"bus", "person"}, {"car", "person"}, {"cup", "person"}]
    assert likely_inventions([Reference("", "", Path(), "", objects=each) for each in scenes])[0][0] == "bowl"


def test_only_the_worse_caption_of_an_invention_names_it():
    pairs = caption_pairs("a.png", {"cup", "apple", "scissors"}, "bowl")
    assert [kind for kind, (_, worse) in pairs.items() if "bowl" in worse.text] == list(pairs)[:3]
    assert all("bowl" not in better.text and "an apple" in better.text for better, _ in pairs.values())
