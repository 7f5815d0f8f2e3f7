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
    edit_config(replace(s, out=stopped), lambda config: config.pop("finished"))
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
    printed = capsys.readouterr().err
    assert all(each in printed for each in ("--lr 0.001", "--steps 3", '--preset "paper"', "the prompt 'score'"))


@pytest.mark.parametrize("way", ["command", "program"])
def test_a_changed_preset_or_prompt_leaves_a_run_as_it_began(s, runs, command, monkeypatch, capsys, way):
    monkeypatch.setitem(grpo.PRESETS, "paper", replace(grpo.PRESETS["paper"], beta=0.5, precision="bf16"))
    monkeypatch.setitem(judges.PROMPTS, "letter", "{caption} {question} {options}")
    monkeypatch.setitem(judges.PROMPTS, "new", "A prompt that the run never had")
    command(*flags(s)) if way == "command" else grpo.train(replace(s, beta=0.5, precision="bf16"))
    assert ends_as_it_would_have(s, runs)
    printed = capsys.readouterr().err
    assert printed.count("--beta 0.01") == 1 and "the prompt 'letter'" in printed and "'new'" not in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--lr", "1e-6", "--preset", "paper"], "--lr: was 0.001, now 1e-06"),  # the preset's own value
        (["--group_size=4"], "--group-size: was 3, now 4"),
        (["--no-soft-completeness"], "--soft-completeness: was True, now False"),
        (["--preset", "small"], "--beta: was 0.01, now 0.1"),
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
    edit_config(s, lambda config: [config[part].pop("normalise_terms") for part in ("settings", "experiment")])
    with pytest.raises(SystemExit, match="--normalise-terms: was False, now True"):
        command(*flags(s), "--normalise-terms")
    monkeypatch.setitem(grpo.PRESETS, "paper", replace(grpo.PRESETS["paper"], normalise_terms=True))
    command(*flags(s))
    assert ends_as_it_would_have(s, runs)


def steps(s):
    return [line["step"] for line in read_lines(s.out / "metrics.jsonl")]


def test_typed_epochs_decide(s, command):
    command("--out", s.out, "--epochs", 1)
    assert steps(s) == [1, 2]


def test_a_run_keeps_to_its_steps_until_the_last_is_exported(s, runs, command, monkeypatch):
    edit_config(s, lambda config: config["settings"].update(steps=1, epochs=2))
    command("--out", s.out)  # as after a kill in the export
    assert steps(s) == [1] and final_weights(s.out)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("runtime.run.folder.export_model", lambda *_, **__: 1 / 0)
        command("--out", s.out, "--steps", 3, "--val-every", 9)
    command("--out", s.out)  # final/ is there, but it is step 1's
    assert steps(s) == [1, 2, 3] and ends_as_it_would_have(s, runs)
    command("--out", s.out)
    assert steps(s) == [1, 2, 3, 4]


def test_check_plan_and_config_mean_the_run_that_is_named(s, command, capsys, monkeypatch):
    command("--out", s.out, "--check")
    assert json.loads(capsys.readouterr().out)["images"] == 5
    monkeypatch.setattr(grpo, "plan_cards", lambda s, *_: (s.policy, s.group_size, s.plan))
    command("--out", s.out, "--plan", "8x80")
    assert capsys.readouterr().out == f"{(s.policy, 3, '8x80')}\n"
    with pytest.raises(SystemExit, match="--group-size: was 3, now 4"):
        command("--out", s.out, "--plan", "8x80", "--group-size", 4)

    monkeypatch.setattr(grpo, "train", lambda s: print(s.out, s.weights))
    command("--config", s.out / "config.json")  # which names the folder that the run was copied from
    assert capsys.readouterr().out == f"{s.out} {{}}\n"
    with pytest.raises(SystemExit, match="add --out"):
        command("--config", shutil.copy(s.out / "config.json", s.out.parent))
    edit_config(s, lambda config: config["settings"].update(weights={"mine": 1, "other": 2}))
    command("--out", s.out, "--weights", "mine", 1)
    assert capsys.readouterr().out == f"{s.out} {{'mine': 1.0, 'other': 2}}\n"
