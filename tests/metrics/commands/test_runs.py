"""`compare` on training runs, and `caption` on a run's model."""

import json
import shutil
from dataclasses import replace

import pytest
from pytest import approx

import grpo
from judges import PROMPTS
from metrics.results.compare import comparison
from metrics.results.runs import pool_seeds, read_run, training_of
from runtime.files import read_lines
from runtime.folders import as_recorded
from runtime.report import plots
from tests.evaluation import refusal, run, write
from tests.helpers import ROOT
from tests.metrics.results.test_arms import result as result_of

DEFAULTS = as_recorded(grpo.Settings().experiment() | {"judge_prompts": PROMPTS, "judge_threshold": 0.5})


@pytest.fixture
def trained(tmp_path):
    """Writes a run whose scores rise from 0.1 to `final` at step 2."""

    def make(name, final=0.5, terms=(), validated=True, last=2, lacks=(), record=None, **changes):
        settings = as_recorded(vars(grpo.Settings()) | {"data": "train.jsonl", "val_data": "val.jsonl"} | changes)
        experiment = DEFAULTS | {key: value for key, value in changes.items() if key not in ("steps", "out")}
        experiment |= {"data": "rows", "val_data": "other rows"} | (record or {})
        experiment = {key: value for key, value in experiment.items() if key not in lacks}
        write(tmp_path / name / "config.json", {"format": 1, "experiment": experiment, "settings": settings})
        names, lines = ["completeness", "correctness", *terms], []
        for step, score in enumerate([0.1, 0.2, final][: last + 1]):
            scores = dict.fromkeys(["reward", *names], score) | {f"{each}_share": 0.5 for each in names}
            lines.append({"step": step, "length": 9, **scores})
        write(tmp_path / name / "metrics.jsonl", lines[1:])
        if validated:
            write(tmp_path / name / "validation.jsonl", lines)
        return tmp_path / name

    return make


@pytest.fixture
def compared(tmp_path, monkeypatch):
    """compare.json, with the titles of the plot's panels."""

    def compare(*folders):
        panels = []
        monkeypatch.setattr(plots, "as_png", lambda plot: panels.extend(a.get_title() for a in plot.axes) or b"")
        run("compare", *folders, "--out", tmp_path / "out")
        return json.loads((tmp_path / "out" / "compare.json").read_text()) | {"panels": panels}

    return compare


def names(*folders):
    return {arm.name: len(arm.runs) for arm in pool_seeds([read_run(each) for each in folders])}


def test_seeds_are_pooled_and_differences_are_paired(trained, compared):
    base = [trained(f"a{seed}", final, seed=seed) for seed, final in enumerate([0.2, 0.4, 0.6])]
    other = [trained(f"b{seed}", final, seed=seed, beta=0) for seed, final in enumerate([0.3, 0.6, 0.9])]
    result = compared(*base, *reversed(other))
    first, second = result["held_out"]["reward"]
    assert (first["run"], second["run"], result["warnings"]) == ("beta=0.01", "beta=0", [])
    assert (first["start"], first["step"], first["difference"]) == (approx(0.1), 2, None)
    assert first["final"] == approx([0.4, -0.0968, 0.8968], abs=1e-4)  # 4.303 × 0.2 / √3
    assert second["difference"] == approx([0.2, -0.0484, 0.4484], abs=1e-4)


def test_names_hold_only_what_differs(trained):
    assert names(trained("a", lacks=["lora_rank", "judge_threshold"]), trained("b", seed=1, out="elsewhere")) == {
        "all runs": 2
    }
    assert list(names(trained("a"), trained("b", beta=0, steps=5))) == [
        "beta=0.01, epochs=20, steps=none",
        "beta=0, epochs=none, steps=5",
    ]
    weighted = [trained(name, seed=i, weights=each) for i, (name, each) in enumerate([("a", {}), ("b", {"x": 0})])]
    assert names(*weighted, trained("c", weights={"x": 0.2})) == {"weights.x=none": 2, "weights.x=0.2": 1}


def test_files_and_models_are_known_by_their_content(trained):
    def pair(identity):
        return trained("a", policy="m", record={"models": {"policy": "1"}}), trained(
            "b", seed=1, policy="./m", data="moved.jsonl", record={"models": {"policy": identity}}
        )

    assert names(*pair("1")) == {"all runs": 2}
    assert list(names(*pair("2"))) == ["policy=m", "policy=./m"]
    assert len(names(trained("a"), trained("b", seed=1, record={"data": "edited rows"}))) == 2
    assert len(names(trained("a", prompt="Say" + " it" * 20), trained("b", seed=1, prompt="Do" + " it" * 20))) == 2


def test_a_commit_tells_runs_apart_only_where_all_record_one_for_the_same_model(trained, compared):
    def pinned(name, seed, commit, judge="hub/judge"):
        return trained(name, seed=seed, correctness_judge=judge, record={"commits": {judge: commit}, "subset_seed": 0})

    older = trained("older", seed=2, correctness_judge="hub/judge", record={"subset_seed": 2})
    assert names(pinned("a", 0, "1"), pinned("b", 1, "1"), older) == {"all runs": 3}
    moved = compared(pinned("a", 0, "1"), pinned("b", 0, "2"))
    assert list(moved["arms"]) == ["correctness_judge.commit=1", "correctness_judge.commit=2"]
    assert "correctness can't be compared" in moved["warnings"][1]
    assert "commit" not in str(names(pinned("a", 0, "1"), pinned("b", 0, "2", "hub/other")))


def test_runs_from_before_and_after_a_correction_of_the_reward_are_kept_apart(trained, compared):
    config = trained("b", seed=1) / "config.json"
    write(config, json.loads(config.read_text()) | {"revision": 1})
    result = compared(trained("a"), config.parent)
    assert list(result["arms"]) == ["revision=0", "revision=1"] and "differ in revision" in result["warnings"][0]


def test_runs_that_only_the_code_tells_apart_are_named_by_their_folders(trained, tmp_path):
    folders = [trained(f"{name}-seed{seed}", seed=seed) for name in ("plain", "edited") for seed in (0, 1)]
    assert names(*folders) == {str(tmp_path / "plain"): 2, str(tmp_path / "edited"): 2}
    assert "give each run once" in refusal("compare", folders[0], folders[0])


@pytest.mark.parametrize(
    ("changes", "comparable"),
    [
        ({"lr": 1}, ["reward", "completeness", "correctness", "length"]),
        ({"alpha": 1}, ["completeness", "correctness", "length"]),
        ({"weights": {"x": 1}}, ["completeness", "correctness", "length"]),
        ({"correctness_judge": "mine"}, ["completeness", "length"]),
        ({"max_pixels": 4096}, ["completeness", "length"]),
        ({"judge_prompts": {"letter": "Mine"}}, ["length"]),
        ({"record": {"custom_judges": "Mine"}}, ["length"]),
        ({"record": {"val_data": "new rows"}}, []),
    ],
)
def test_scores_with_another_meaning_get_a_warning_and_no_difference(changes, comparable, trained, compared):
    result = compared(trained("a"), trained("b", **changes))
    assert [key for key, (_, other) in result["held_out"].items() if other["difference"]] == comparable
    *warnings, single = result["warnings"]
    assert "under 3 seeds" in single and bool(warnings) == ("reward" not in comparable)


def test_every_term_gets_curves_and_a_run_without_validation_gets_nothing_else(trained, compared):
    terms = [f"term{i}" for i in range(6)]
    result = compared(trained("a", validated=False), trained("b", terms=terms, validated=False, lr=1))
    assert result["panels"] == [
        f"training {key}" for key in ["reward", "completeness", "correctness", *terms, "length"]
    ]
    assert not any(result["held_out"].values()) and "training curves alone" in result["warnings"][-1]


def test_an_unfinished_seed_holds_its_arm_to_the_common_steps(trained, compared):
    compared(trained("a"), trained("b", seed=1))  # a comparison may replace an earlier one
    result = compared(trained("a"), trained("b", seed=1, last=1))
    assert [(each["step"], each["final"][0]) for each in result["held_out"]["reward"]] == [(1, 0.2)]
    assert "end at different steps" in result["warnings"][-1]


def test_skipped_updates_get_a_warning_and_go_with_the_runs_captions(trained, compared):
    log = trained("b", seed=1) / "metrics.jsonl"
    write(log, [line | {"skipped_updates": line["step"]} for line in read_lines(log)])
    warned = [each for each in compared(trained("a"), log.parent)["warnings"] if "skipped" in each]
    assert len(warned) == 1 and warned[0].startswith(f"{log.parent} skipped 3 of its updates")
    (log.parent / "final").mkdir()
    scored = replace(result_of([1]), run=training_of(str(log.parent / "final")))
    assert "skipped 3 of its updates" in comparison([scored]).warnings[0]


def test_an_arm_that_is_scored_at_another_step_gets_a_warning(trained, compared):
    result = compared(trained("a"), trained("b", lr=1, last=1))
    assert "lr=1 is scored at step 1 and the first run at step 2" in result["warnings"][-1]


def test_a_run_of_the_release_is_compared_and_names_stay_text(tmp_path):
    folders = [shutil.copytree(ROOT / "tests/release/recorded/files/finished", tmp_path / name) for name in "ab"]
    config = json.loads((folders[1] / "config.json").read_text())
    config["experiment"]["prompt"] = r"<script> $\x$"
    write(folders[1] / "config.json", config)
    run("compare", *folders, "--out", tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "prompt=&lt;script&gt;" in page and "<script>" not in page and "Final held-out scores" in page


def test_what_compare_refuses(trained, tmp_path):
    first, second = trained("a"), trained("b", seed=1)
    assert "two or more" in refusal("compare", first)
    assert "named twice" in refusal("compare", first, second / ".." / "a")
    assert "isn't a training run" in refusal("compare", first, tmp_path)
    assert "isn't a training run" in refusal("compare", first, write(tmp_path / "final" / "config.json", {}).parent)
    assert "holds a training run" in refusal("compare", first, second, "--out", first)
    mine = write(tmp_path / "mine" / "curves.png", "mine")
    assert "wasn't written by" in refusal("compare", first, second, "--out", mine.parent)
    (second / "metrics.jsonl").unlink()
    assert "no step" in refusal("compare", first, second)


@pytest.mark.parametrize(
    ("model", "flags", "prompt", "pixels", "said"),
    [
        ("run/final", [], "Say it.", 4096, "--prompt 'Say it.' --max-pixels 4096"),
        ("run/exports/step-000001/", ["--preset", "small"], "Say it.", 4096, "--prompt 'Say it.' --max-pixels 4096"),
        ("run/best", [], "Say it.", 4096, "--prompt 'Say it.' --max-pixels 4096"),
        ("run/checkpoints/step-000003", [], "Say it.", 4096, "--prompt 'Say it.' --max-pixels 4096"),
        ("run/final", ["--prompt", grpo.Settings.prompt], grpo.Settings.prompt, 4096, "run: --max-pixels 4096"),
        ("other/final", [], grpo.Settings.prompt, grpo.Settings.max_pixels, ""),
    ],
)
def test_a_runs_model_captions_as_it_was_trained(model, flags, prompt, pixels, said, trained, monkeypatch, capsys):
    used, root = [], trained("run", prompt="Say it.", max_pixels=4096).parent
    (root / model).mkdir(parents=True)
    monkeypatch.setattr("metrics.commands.main.caption", used.append)
    run("caption", "--model", f"{root}/{model}", "--data", root, "--out", root / "out.jsonl", *flags)
    printed = capsys.readouterr().out
    assert (used[0].prompt, used[0].max_pixels) == (prompt, pixels)
    assert said in printed and bool(said) == bool(printed)


def test_like_gives_a_runs_starting_model_the_settings_of_its_final_one(trained, monkeypatch):
    used, folder = [], trained("run", policy="hub/base", prompt="Say it.", max_pixels=4096)
    (folder / "final").mkdir()
    monkeypatch.setattr("metrics.commands.main.caption", used.append)
    for flags in (["--model", folder / "final"], ["--like", folder], ["--like", folder, "--model", "hub/other"]):
        run("caption", *flags, "--data", folder, "--out", folder / "out.jsonl")
    assert [each.model for each in used] == [str(folder / "final"), "hub/base", "hub/other"]
    assert {(each.prompt, each.max_pixels, each.max_new_tokens) for each in used} == {("Say it.", 4096, 1024)}
    assert "isn't a training run" in refusal("caption", "--like", folder / "final", "--data", folder, "--out", "o")
