"""A run resumes as it began, and compares only what was typed."""

import json
import shutil
import sys
from dataclasses import replace

import pytest

import grpo
import judges
from runtime.files import read_lines
from tests.helpers import final_weights, flags, same_weights, tiny_settings


@pytest.fixture(scope="module")
def runs(models, data, held_out, tmp_path_factory):
    """A run of three steps, and the same run as a kill after its first step leaves it."""
    root = tmp_path_factory.mktemp("resume")
    (prompts := root / "prompts.toml").write_text('score = "Grade {sub_caption}"')
    s = tiny_settings(models, data, root / "whole", steps=3, save_every=1, keep_checkpoints=3, val_data=held_out)
    grpo.train(s := replace(s, judge_prompts=prompts, sampler_start="uniform"))
    stopped = shutil.copytree(s.out, root / "stopped", ignore=shutil.ignore_patterns("final", "step-00000[23]"))
    return s, stopped


@pytest.fixture
def s(runs, tmp_path):
    return replace(runs[0], out=shutil.copytree(runs[1], tmp_path / "run"))


@pytest.fixture
def command(monkeypatch):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["grpo.py", *map(str, words)])
        grpo.main()

    monkeypatch.setattr(grpo, "launch", lambda work, *_: work())
    return run


def ends_as_it_would_have(s, runs):
    return same_weights(final_weights(s.out), final_weights(runs[0].out))


def edit_config(s, change):
    config = json.loads((s.out / "config.json").read_text())
    change(config)
    (s.out / "config.json").write_text(json.dumps(config))


def test_what_isnt_typed_is_taken_over_and_named(s, runs, command, capsys):
    command("--out", s.out)
    assert ends_as_it_would_have(s, runs) and len(read_lines(s.out / "validation.jsonl")) == 2
    printed = capsys.readouterr().out
    assert all(each in printed for each in ("--lr 0.001", "--steps 3", '--preset "paper"', "the prompt 'score'"))


@pytest.mark.parametrize("way", ["command", "program"])
def test_a_changed_preset_or_prompt_leaves_a_run_as_it_began(s, runs, command, monkeypatch, capsys, way):
    monkeypatch.setitem(grpo.PRESETS, "paper", replace(grpo.PRESETS["paper"], beta=0.5))
    monkeypatch.setitem(judges.PROMPTS, "letter", "{caption} {question} {options}")
    monkeypatch.setitem(judges.PROMPTS, "new", "A prompt that the run never had")
    command(*flags(s)) if way == "command" else grpo.train(replace(s, beta=0.5))
    assert ends_as_it_would_have(s, runs)
    printed = capsys.readouterr().out
    assert printed.count("--beta 0.01") == 1 and "the prompt 'letter'" in printed and "'new'" not in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--lr", "1e-6", "--preset", "paper"], "--lr: was 0.001, now 1e-06"),  # the preset's own value
        (["--group_size=4"], "--group-size: was 3, now 4"),
        (["--no-soft-completeness"], "--soft-completeness: was True, now False"),
        (["--preset", "small"], "--alpha: was 0.5, now 0.85"),
    ],
)
def test_a_typed_change_is_refused(s, command, words, message):
    with pytest.raises(SystemExit, match=message):
        command("--out", s.out, *words)


def test_a_typed_file_must_agree_with_the_recorded_prompts(s, command, tmp_path):
    (edited := tmp_path / "edited.toml").write_text('score = "Rate {sub_caption}"')
    with pytest.raises(SystemExit, match="--judge-prompts: its content differs"):
        command("--out", s.out, "--judge-prompts", edited)


def test_a_setting_that_the_run_lacks_takes_the_releases_behaviour(s, runs, command, monkeypatch):
    edit_config(s, lambda config: [config[part].pop("shuffle_rewards") for part in ("settings", "experiment")])
    with pytest.raises(SystemExit, match="--shuffle-rewards: was False, now True"):
        command(*flags(s), "--shuffle-rewards")
    monkeypatch.setitem(grpo.PRESETS, "paper", replace(grpo.PRESETS["paper"], shuffle_rewards=True))
    command(*flags(s))
    assert ends_as_it_would_have(s, runs)


@pytest.mark.parametrize(("recorded", "words"), [({"steps": 1, "epochs": 1}, []), ({}, ["--epochs", 1])])
def test_epochs_decide_if_they_are_typed_or_the_recorded_steps_are_done(s, command, recorded, words):
    edit_config(s, lambda config: config["settings"].update(recorded))
    command("--out", s.out, *words)
    assert [line["step"] for line in read_lines(s.out / "metrics.jsonl")] == [1, 2]
