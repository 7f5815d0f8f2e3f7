"""--config, --weights and --help."""

import dataclasses
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import grpo
from judges import PROMPTS, Judges
from runtime.errors import UserError
from runtime.run.config import read_command_line
from runtime.settings import flag
from tests.helpers import LetterJudge, final_weights, finish, same_weights, start


def read(*words):
    return read_command_line(grpo._defaults, "", list(map(str, words)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_the_file_which_overrides_its_preset(tmp_path, encoding):
    text = 'preset = "small"\r\ndata = "é.jsonl"\r\nlr = 1\r\n'
    text += 'group-size = 7\r\ntrackers = ["wandb"]\r\nweights = {a = 2}'
    (file := tmp_path / "run.toml").write_bytes(text.encode(encoding))
    s, chosen = read("--config", file, "--lr", "0.5", "--no-freeze-vision")
    changes = {"data": Path("é.jsonl"), "lr": 0.5, "group_size": 7, "trackers": ("wandb",), "freeze_vision": False}
    assert s == replace(grpo.PRESETS["small"], **changes, weights={"form": 0.25, "a": 2})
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


def test_a_setting_that_an_older_record_lacks_has_the_behaviour_of_that_time(tmp_path, monkeypatch):
    monkeypatch.setitem(grpo.PRESETS, "small", replace(grpo.PRESETS["small"], normalise_terms=True))
    (file := tmp_path / "config.json").write_text(json.dumps({"format": 1, "settings": {"preset": "small"}}))
    assert not read("--config", file)[0].normalise_terms


def test_help_shows_every_flag_in_groups_with_the_first_few_first(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    with pytest.raises(SystemExit) as stop:
        read("--preset", "small", "--help")
    text = capsys.readouterr().out
    assert stop.value.code == 0 and "SmolVLM-256M" in text and "G, captions for each image" in text
    assert [each.name for each in dataclasses.fields(grpo.Settings) if f" {flag(each.name)}" not in text] == []
    places = [text.index(each) for each in ("start here", " --data ", " --config", "reward options", " --alpha")]
    assert places == sorted(places)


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
