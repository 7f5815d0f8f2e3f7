"""--config, --weights and --help."""

import dataclasses
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import cccaption
import grpo
from judges import PROMPTS, Judges
from runtime.errors import UserError
from runtime.migrations import OLD_PROMPTS, OLD_SETTINGS
from runtime.run.config import read_command_line
from runtime.settings import cli, flag, parse_flags
from tests.helpers import LetterJudge, final_weights, finish, same_weights, start
from tests.release.commands import RECORDED


def read(*words):
    return read_command_line(grpo._defaults, "", list(map(str, words)), resumes=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_the_file_which_overrides_its_preset(tmp_path, encoding):
    text = 'preset = "small"\r\ndata = "é.jsonl"\r\nlr = 1\r\n'
    text += 'group-size = 7\r\ntrackers = ["wandb"]\r\nweights = {a = 2}'
    (file := tmp_path / "run.toml").write_bytes(text.encode(encoding))
    s, chosen = read("--config", file, "--lr", "0.5", "--no-freeze-vision")
    changes = {"data": Path("é.jsonl"), "lr": 0.5, "group_size": 7, "trackers": ("wandb",), "freeze_vision": False}
    assert s == replace(grpo.PRESETS["small"], **changes, weights={"form": 0.3, "a": 2})
    assert chosen == {*changes, "preset", "weights"}
    assert read(f"--config={file}", "--weights", "b", "-0.5", "form", "0")[0].weights == {"form": 0, "a": 2, "b": -0.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("group_sise = 3", "'group_sise' isn't a setting; the nearest is 'group_size'"),
        ("group_size = 2.5", "'group_size' can't be 2.5; it takes int"),
        ("seed = true", "'seed' can't be True"),
        ('freeze_vision = "false"', "it takes bool"),
        ('loss_norm = "tokens"', "'caption', 'token', 'constant'"),
        ("data = 3", "'data' can't be 3"),
        ('weights = {a = 1, b = "2"}', "'weights' can't be"),
        ("alpha = 2", "--alpha must be from 0 to 1"),
        ("alpha = 1\nlr =", "line 2"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, message):
    (file := tmp_path / "run.toml").write_text(text + "\n")
    with pytest.raises(UserError, match=f"run.toml.*{re.escape(message)}"):
        read("--config", file)


def test_a_second_weights_or_config_adds_to_the_first(tmp_path):
    (first := tmp_path / "first.toml").write_text("lr = 1\nbeta = 2\nweights = {a = 1}")
    (second := tmp_path / "second.toml").write_text("beta = 3\nweights = {b = 2}")
    weights = "--weights", "mine", "-1e-3", "--seed", 4, "--weights", "form", 0.5
    s, _ = read("--config", first, *weights, f"--config={second}")
    assert (s.lr, s.beta, s.seed, s.weights) == (1, 3, 4, {"a": 1, "b": 2, "mine": -1e-3, "form": 0.5})


def test_a_weight_leaves_the_presets_other_terms_in_any_command(monkeypatch):
    monkeypatch.setattr("sys.argv", ["eval.py judges", "--weights", "mine", "1"])
    assert parse_flags(lambda *_: grpo.PRESETS["small"], "").weights == {"form": 0.3, "mine": 1}


def test_a_tilde_is_the_home_folder_in_a_file_and_in_any_commands_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "home.toml").write_text('data = "~/sets/train.jsonl"\nout = "~/runs/trial"')
    s, _ = read("--config=~/home.toml", "--policy", "~/model", "--prompt", "~5 words")
    assert (s.data, s.out) == (tmp_path / "sets/train.jsonl", tmp_path / "runs/trial")
    assert (s.policy, s.prompt) == (str(tmp_path / "model"), "~5 words")
    built = cli(cccaption.Settings, ["~/photos", "--out=~/a=b", "--exclude", "~/x", "--exclude", "y"])
    assert (built.photos, built.out) == (tmp_path / "photos", tmp_path / "a=b")
    assert built.exclude == (tmp_path / "x", Path("y"))


def test_a_plan_in_a_file_is_as_the_flag(tmp_path):
    (file := tmp_path / "plan.toml").write_text('plan = "8x80"')
    assert read("--config", file) == read("--plan", "8x80") == (replace(grpo.PRESETS["paper"], plan="8x80"), {"plan"})


def test_typed_epochs_override_the_files_steps(tmp_path):
    (file := tmp_path / "run.toml").write_text("steps = 4\nepochs = 2")
    flags = [], ["--epochs", 3], ["--epochs", 3, "--steps", 5]
    assert [read("--config", file, *each)[0].steps for each in flags] == [4, None, 5]


@pytest.mark.parametrize("text", [None, "", "[]", '{"lr": 1}', '{"format": 1, "settings": null}'])
def test_json_that_is_no_runs_record_is_refused(tmp_path, text):
    if text is not None:
        (tmp_path / "run.json").write_text(text)
    with pytest.raises(UserError, match=r"run\.json") as refusal:
        read("--config", tmp_path / "run.json")
    assert "--out" not in str(refusal.value)


def test_a_run_is_repeated_from_its_record_without_its_prompt_file(settings, tmp_path):
    (prompts := tmp_path / "prompts.toml").write_text('score = "True? {sub_caption}"\nscore_reply = "Grade"')
    grpo.train(replace(settings, judge_prompts=prompts, steps=1, sampler_start="uniform", normalise_terms=True))
    prompts.unlink()
    again, _ = read("--config", settings.out / "config.json", "--out", tmp_path / "again", "--force")
    grpo.train(again)
    assert same_weights(final_weights(again.out), final_weights(settings.out))
    recorded = json.loads((again.out / "config.json").read_text())["experiment"]["judge_prompts"]
    assert recorded == PROMPTS | {"score": "True? {sub_caption}", "score_reply": "Grade"}


def test_a_setting_that_a_record_lacks_has_its_old_value_and_every_later_one_has_such_a_value(tmp_path):
    (file := tmp_path / "config.json").write_text(json.dumps({"format": 1, "settings": {"preset": "small"}}))
    s, _ = read("--config", file, "--out", tmp_path / "again")
    assert (s.weights, s.sub_captions, s.judge_threshold) == ({}, "sentences", 0.5)
    oldest = json.loads((RECORDED / "files/run/config.json").read_text())["experiment"]
    assert s.experiment().keys() - oldest.keys() - OLD_SETTINGS.keys() == set()
    assert PROMPTS.keys() - oldest["judge_prompts"].keys() - OLD_PROMPTS.keys() == set()


def test_help_shows_every_flag_with_the_presets_defaults(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    with pytest.raises(SystemExit) as stop:
        read("--preset", "small", "--help")
    text = capsys.readouterr().out
    assert stop.value.code == 0 and "SmolVLM-256M" in text and "G, captions for each image" in text
    assert [each.name for each in dataclasses.fields(grpo.Settings) if f" {flag(each.name)}" not in text] == []


@pytest.mark.slow
def test_reading_flags_waits_for_no_slow_library():
    slow = {"transformers", "matplotlib", "scipy", "torch._dynamo"}
    code = f"import sys, grpo, cccaption, eval; print({slow} & sys.modules.keys())"
    assert finish(start("-c", code)).strip() == "set()"


def test_a_run_with_custom_judges_is_never_repeated_or_resumed_with_models(settings):
    s = replace(settings, alpha=1, sampler_start="uniform", steps=1)
    grpo.train(s, Judges(LetterJudge()))
    with pytest.raises(UserError, match="its own judges, LetterJudge"):
        read("--config", s.out / "config.json")
    with pytest.raises(UserError, match="its own judges, LetterJudge"):
        grpo.train(replace(s, steps=2))


def test_a_flag_that_a_second_one_overrides_is_named(capsys):
    assert read("--data", "a", "--data", "b", "--seed", 1, "--seed", 1)[0].data == Path("b")
    assert capsys.readouterr().err == "warning: --data is given 2 times, and only the last counts\n"


def test_a_check_is_never_silently_about_something_else(tmp_path, capsys):
    read("--out", tmp_path / "typo", "--check")
    assert "typo holds no run, so this is about the built-in example" in capsys.readouterr().err
    with pytest.raises(UserError, match="give --check a command of its own"):
        read("--check", "--plan", "8x80")
