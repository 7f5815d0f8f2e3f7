"""A run that has gone wrong stops, says why, and leaves nothing spoiled."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import grpo
from judges import Judges, Verdict
from rewards import EXTRA_TERMS
from runtime.engine.transformers_engine import TransformersEngine
from runtime.errors import UserError
from runtime.files import read_lines
from runtime.run.alarms import Alarms
from runtime.run.config import read_command_line
from runtime.run.figures import UpdateLog
from tests.helpers import LetterJudge


@pytest.fixture
def s(settings):
    return replace(settings, alpha=1, sampler_start="uniform", save_every=1)


def train(s, **changes):
    grpo.train(replace(s, **changes), Judges(LetterJudge()))


def holds_no_model(s):
    return not (s.out / "final").exists() and not (s.out / "checkpoints").exists()


@pytest.mark.parametrize(("value", "weight"), [(math.nan, 1), (math.nan, 0), (math.inf, 0), (None, 1), ("high", 0)])
def test_a_term_that_isnt_a_number_is_named_with_its_caption(s, monkeypatch, value, weight):
    seen = []
    monkeypatch.setitem(EXTRA_TERMS, "patchy", lambda each: seen.append(each.text) or (value if len(seen) == 5 else 1))
    with pytest.raises(UserError, match=f"term 'patchy' gave {value!r}") as error:
        train(s, weights={"patchy": weight} if weight else {})
    assert repr(seen[4]) in str(error.value) and holds_no_model(s)


class FailsOnce:
    def __init__(self, call):
        self.calls_left = call

    def answer(self, items):
        self.calls_left -= 1
        return [Verdict(math.nan if self.calls_left == i == 0 else i % 2) for i in range(len(items))]

    rate = answer


@pytest.mark.parametrize(
    ("role", "start"), [("completeness", "uniform"), ("completeness", "captions"), ("correctness", "uniform")]
)
def test_a_judges_nan_stops_the_run_and_a_resume_goes_on(s, role, start):
    s = replace(s, alpha=float(role == "completeness"), sampler_start=start, steps=3)
    judges = Judges(**{role: FailsOnce(1 if start == "captions" else 2)})
    with pytest.raises(UserError, match=f"The {role} judge, FailsOnce, gave nan"):
        grpo.train(s, judges)
    grpo.train(s, judges)
    assert [line["contribution_mean"] > 0 for line in read_lines(s.out / "metrics.jsonl")] == [True] * 3


@pytest.mark.parametrize("role", ["policy", "completeness", "correctness"])
def test_an_engine_that_gives_nan_stops_even_a_forced_run(settings, monkeypatch, role):
    begin, load, loaded = grpo.Run.begin, grpo.load_models, []

    def spoil(run):
        loaded[0][0].engines[role].model.get_decoder().norm.weight.data.fill_(math.nan)
        begin(run)

    monkeypatch.setattr(grpo, "load_models", lambda *arguments: loaded.append(load(*arguments)) or loaded[0])
    monkeypatch.setattr(grpo.Run, "begin", spoil)
    with pytest.raises(UserError, match="its engine, TransformersEngine, gave a log-prob that isn't") as error:
        grpo.train(settings)
    assert str(error.value).startswith(loaded[0][0].engines[role].spec.name) and holds_no_model(settings)


def spoil_updates(monkeypatch, numbers):
    clip, count = torch.nn.utils.clip_grad_norm_, iter(range(1000))

    def spoiled(*given):
        return clip(*given) * (math.nan if next(count) in numbers else 1)

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", spoiled)


def test_five_skipped_updates_in_a_row_stop_the_run_and_four_dont(s, monkeypatch):
    spoil_updates(monkeypatch, {*range(0, 4), *range(5, 10)})  # steps take two updates and one in turn
    with pytest.raises(UserError, match="5 updates in a row"):
        train(s, steps=20)
    assert [line["skipped_updates"] for line in read_lines(s.out / "metrics.jsonl")] == [2, 1, 1, 1, 2, 1]
    spoil_updates(monkeypatch, range(9))
    with pytest.raises(UserError, match="5 updates in a row"):  # a resume counts on
        train(s, steps=7)
    assert not (s.out / "final").exists()


def test_a_run_whose_every_update_was_skipped_writes_no_model_even_when_run_again(s, monkeypatch):
    spoil_updates(monkeypatch, range(3))
    for _ in range(2):
        with pytest.raises(UserError, match="Every update was skipped"):
            train(s)
    assert not (s.out / "final").exists()


def shift_the_engine(monkeypatch, gap):
    sample = TransformersEngine._sample

    def shifted(*arguments):
        return [(tokens, [each - gap for each in logprobs]) for tokens, logprobs in sample(*arguments)]

    monkeypatch.setattr(TransformersEngine, "_sample", shifted)


@pytest.mark.parametrize(("gap", "warnings"), [(0.05, 0), (0.5, 2)])
def test_a_small_gap_is_printed_and_a_larger_one_warned_of(s, monkeypatch, capsys, gap, warnings):
    shift_the_engine(monkeypatch, gap)
    train(s, force=False)
    printed = capsys.readouterr()
    assert printed.out.count(f"logprob_gap {gap}") == 2 and printed.err.count("warning: logprob_gap") == warnings


def test_a_large_gap_needs_force_each_time(s, monkeypatch, capsys):
    shift_the_engine(monkeypatch, 1.5)
    with pytest.raises(UserError, match=r"logprob_gap is 1.5 .*add --force"):
        train(s, force=False)
    assert holds_no_model(s)
    grpo.train(replace(s, force=True))
    assert "--engine transformers. Going on, because of --force" in capsys.readouterr().err
    assert not grpo.resumed_settings(replace(s, force=False), grpo.PRESETS).force
    assert not read_command_line(grpo._defaults, "", ["--config", str(s.out / "config.json")])[0].force


def test_force_lets_no_nan_through_from_the_trainer(s, monkeypatch):
    packed = grpo.batch_logprobs
    monkeypatch.setattr(grpo, "check_packing", lambda *_: None)
    monkeypatch.setattr(grpo, "batch_logprobs", lambda *arguments: packed(*arguments) * math.nan)
    with pytest.raises(UserError, match="trainer's forward pass gave a log-prob that isn't"):
        train(s, force=True)
    assert holds_no_model(s)


def test_a_reference_that_gives_nan_stops_the_run(s, monkeypatch):
    packed = grpo.batch_logprobs

    def spoiled(policy, *rest):
        return packed(policy, *rest) * (1 if policy.trained_parameters() else math.nan)

    monkeypatch.setattr(grpo, "batch_logprobs", spoiled)
    with pytest.raises(UserError, match="The reference model gave a log-prob that isn't"):
        train(s)
    assert holds_no_model(s)


def test_one_faulty_card_of_eight_isnt_averaged_away():
    log, mask = UpdateLog(with_kl=False), torch.ones(1, 4)
    log.add(torch.zeros(()), {"logprob_gap": torch.zeros(1, 4)}, mask)
    log.grad_norms.append(1.0)
    eight = SimpleNamespace(gather=lambda own: own * 5 + [own[0] | {"logprob_gap": 8.0}] + own * 2)
    figures = log.summary(eight)
    assert figures["logprob_gap"] == 0.25
    with pytest.raises(UserError, match="logprob_gap is 2 a token on rank 5"):
        Alarms().check(figures)


def test_a_judge_that_fails_the_probe_stops_a_new_run(settings):
    with pytest.raises(UserError, match=f"failed its probe.*{settings.completeness_judge}.*add --force"):
        grpo.train(replace(settings, force=False))
    assert not (settings.out / "config.json").exists()


def test_only_queries_that_were_put_to_the_judge_are_logged(s):
    class Counting(LetterJudge):
        asked = 0

        def answer(self, items):
            self.asked += len(items)
            return super().answer(items)

        def rate(self, items):
            return [Verdict(1.0)] * len(items)

    # Most random captions hold no whole sentence, so under claims the judges read nothing of them.
    grpo.train(replace(s, sub_captions="claims", max_new_tokens=40), Judges(judge := Counting()))
    groups = read_lines(s.out / "rollouts.jsonl")
    assert any(caption["text"] and not caption["queries_asked"] for group in groups for caption in group["captions"])
    assert sum(line["queries_asked"] for line in read_lines(s.out / "metrics.jsonl")) == judge.asked > 0

    grpo.train(s := replace(s, alpha=0, out=s.out / "other"), Judges(correctness=judge))
    assert [group["queries"] for group in read_lines(s.out / "rollouts.jsonl")] == [[]] * 5


def test_a_repeated_runs_threshold_is_not_given_to_another_judge(s):
    grpo.train(replace(s, judge_threshold=0.03, steps=1))

    def threshold(*words):
        return read_command_line(grpo._defaults, "", ["--config", str(s.out / "config.json"), *words])[
            0
        ].judge_threshold

    assert (threshold(), threshold("--correctness-judge", "larger")) == (0.03, 0.5)
