import types

import pytest
import torch
from pytest import approx

import grpo
from judges import (
    PROMPTS,
    ModelCompletenessJudge,
    ModelCorrectnessJudge,
    Verdict,
)
from runtime.data.prompts import read_prompts
from runtime.data.queries import Query
from runtime.data.splits import captioned_examples
from runtime.engine.models import ModelSpec
from runtime.engine.transformers_engine import TransformersEngine
from runtime.errors import UserError
from runtime.run.probe import probe, report_probe
from tests.helpers import MAX_PIXELS, VISION_FAMILIES, noise

QUERY = Query("Which colour?", ("red", "blue", "green"), 1)


class Canned:
    def __init__(self, probabilities):
        self.probabilities = probabilities

    def choose(self, prompts, candidates):
        (self.prompt,), (self.candidates,) = prompts, candidates
        return [self.probabilities]


def engine(name, context=1024):
    spec = ModelSpec(name, MAX_PIXELS)
    return TransformersEngine(spec, context, spec.load(torch.float32))


@pytest.mark.parametrize(
    ("probabilities", "soft", "score"),
    [([0.3, 0.4, 0.3], False, 1), ([0.5, 0.4, 0.1], False, 0), ([0.5, 0.4, 0.1], True, 0.4)],
)
def test_completeness_is_an_indicator_or_a_probability(probabilities, soft, score):
    assert ModelCompletenessJudge(Canned(probabilities), soft=soft).answer([("A bus.", QUERY)]) == [Verdict(score)]


def test_letter_lists_the_options_and_never_shows_the_image():
    ModelCompletenessJudge(canned := Canned([1, 0, 0])).answer([("A {question} bus.", QUERY)])
    assert canned.candidates == ["A", "B", "C"] and canned.prompt.picture is None
    assert canned.prompt.text.endswith("A {question} bus.\n\nQuestion: Which colour?\nA. red\nB. blue\nC. green")
    assert canned.prompt.reply == "Option"  # so the letter is not the first of a free reply such as "Cannot"


def test_cloze_weighs_the_options_words_without_listing_them():
    ModelCompletenessJudge(canned := Canned([1, 0, 0]), "cloze").answer([("A bus.", QUERY)])
    assert canned.candidates == QUERY.options and "blue" not in canned.prompt.text and not canned.prompt.chat
    ModelCompletenessJudge(canned, "cloze").answer([("A bus.", Query("How many?", ("1", "12", "3"), 1))])
    assert canned.candidates == ("1.", "12.", "3.")


@pytest.mark.parametrize(
    ("style", "probabilities", "candidates", "score"),
    [
        ("score", [0.1, 0, 0.2, 0.3, 0.4], list("12345"), (3.9 - 1) / 4),
        ("score", [1, 0, 0, 0, 0], list("12345"), 0),
        ("yesno", [0.3, 0.7], ["No", "Yes"], 0.7),
    ],
)
def test_correctness_by_hand(style, probabilities, candidates, score):
    (verdict,) = ModelCorrectnessJudge(canned := Canned(probabilities), style).rate([(picture := noise(0), "A bus.")])
    assert verdict.score == approx(score)
    assert canned.candidates == candidates and canned.prompt.picture is picture and "A bus." in canned.prompt.text


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_each_family_judges_in_every_style(models, family):
    model = engine(models[family])
    for style in ("letter", "cloze"):
        first, second = ModelCompletenessJudge(model, style, True).answer([("A bus.", QUERY), ("No idea", QUERY)])
        assert 0 < first.score < 1 and first.score != approx(second.score, rel=1e-3)
    for style in ("score", "yesno"):
        first, second = ModelCorrectnessJudge(model, style).rate([(noise(0), "A bus."), (noise(1), "A bus.")])
        assert 0 < first.score < 1 and first.score != approx(second.score, rel=1e-4)


def test_a_caption_too_long_for_the_judge_is_cut_and_marked(models):
    judge = ModelCompletenessJudge(engine(models["llama"], context=150), "cloze", soft=True)
    impossible = Query("Why? " * 40, QUERY.options, 0)
    short, long, hopeless = judge.answer([("A bus.", QUERY), ("A bus. " * 100, QUERY), ("A bus.", impossible)])
    assert not short.cut and long.cut and 0 < long.score < 1
    assert hopeless == Verdict(0.0, cut=True)


def test_rotation_keeps_the_right_answer():
    assert QUERY.rotated(1) == Query(QUERY.question, ("blue", "green", "red"), 0)
    assert {QUERY.rotated(i).options[QUERY.rotated(i).answer] for i in range(-4, 5)} == {"blue"}


def test_prompts_from_a_file_replace_ours(tmp_path):
    (path := tmp_path / "p.toml").write_text('yesno = """{{x}} {sub_caption}?\r\n"""\r\n', encoding="utf-8-sig")
    prompts = read_prompts(path, PROMPTS)
    assert prompts == PROMPTS | {"yesno": "{{x}} {sub_caption}?\n"}
    ModelCorrectnessJudge(canned := Canned([0, 1]), "yesno", prompts).rate([(noise(0), "A bus")])
    assert canned.prompt.text == "{x} A bus?\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nyesno = oops\n", "line 2"),
        ('yes_no = "{sub_caption}"', "'yes_no' isn't a prompt"),
        ('yesno = "Is it true?"', "must hold {sub_caption}"),
        ('yesno = "{sub_caption.__class__}"', "must hold"),
        ('yesno = "{sub_caption} {"', "must hold"),
    ],
)
def test_a_bad_prompt_file_is_named(tmp_path, content, message):
    (path := tmp_path / "p.toml").write_text(content)
    with pytest.raises(UserError, match=f"p.toml: .*{message}"):
        read_prompts(path, PROMPTS)


class Knowing:
    def answer(self, items):
        return [Verdict(float(query.options[query.answer] in caption)) for caption, query in items]

    def rate(self, items):
        truth = {example.image: caption for example, caption in captioned_examples()}
        return [Verdict(float(truth[path].startswith(sentence))) for path, sentence in items]


class Blind:
    def answer(self, items):
        return [Verdict(float(query.answer == 0)) for _, query in items]

    def rate(self, items):
        return [Verdict(len(sentence) / 100) for _, sentence in items]


def test_the_probe_passes_a_good_judge(capsys):
    figures = probe(Knowing(), Knowing(), lambda path: path)
    assert figures == {"accuracy": 1, "auc": 1, "image_effect": 1}
    report_probe(figures, grpo.PRESETS["small"].judge_models, (), False)
    assert "warning" not in capsys.readouterr().err


def test_the_probe_refuses_a_guessing_and_a_blind_judge_by_name():
    figures = probe(Blind(), Blind(), lambda path: path)
    assert figures == {"accuracy": 0.25, "auc": 0.5, "image_effect": 0}
    with pytest.raises(UserError, match="add --force") as error:
        report_probe(figures, {"completeness": "reader", "correctness": "viewer"}, {"letter", "score"}, False)
    warnings = str(error.value)
    assert "reader scores 0.25" in warnings and "viewer doesn't see the image" in warnings and "AUC of 0.50" in warnings
    assert "--completeness-style cloze" in warnings and "--correctness-style yesno" in warnings
    with pytest.raises(UserError) as error:
        report_probe(figures, grpo.PRESETS["small"].judge_models, {"cloze", "yesno"}, False)
    assert "-style" not in str(error.value)


def test_a_prompt_file_sets_the_start_of_each_reply(tmp_path):
    (file := tmp_path / "prompts.toml").write_text('letter_reply = "L"\nlook_reply = ""\nscore_reply = "{{S"')
    prompts, replies = read_prompts(file, PROMPTS), []

    class Recorder:
        def choose(self, asked, candidates):
            replies.extend(each.reply for each in asked)
            return [[1 / len(each)] * len(each) for each in candidates]

    query = Query("What?", ("a", "b"), 0)
    for wording in (prompts, PROMPTS):
        ModelCompletenessJudge(Recorder(), prompts=wording).answer([("A cat.", query)])
        ModelCompletenessJudge(Recorder(), prompts=wording).look([(None, query)])
        ModelCorrectnessJudge(Recorder(), prompts=wording).rate([(None, "A cat.")])
    assert replies == ["L", "", "{S", "Option", "Option", ""]


@pytest.mark.parametrize(("yes", "threshold", "expected"), [(0.1, 0.1, 0.5), (0.5, 0.1, 0.9), (0, 0.1, 0), (1, 0.1, 1)])
def test_the_threshold_moves_even_odds(yes, threshold, expected):
    engine = types.SimpleNamespace(choose=lambda *_: [[1 - yes, yes]])
    (verdict,) = ModelCorrectnessJudge(engine, "yesno", threshold=threshold).rate([(None, "A cat.")])
    assert verdict.score == pytest.approx(expected)
