"""Files that the release wrote: they open, resume and give the same results, and no saved reply is asked for again."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file

import grpo
from metrics.results.runs import read_run
from tests.evaluation import any_loss, paint, write
from tests.helpers import ROOT
from tests.release import commands
from tests.release.commands import FOLDER, RECORDED, key_paths, read, run, sample_weights
from tests.release.record import endpoint

# Times, defaults, wording, and the count of corrections.
FREE = {"seconds", "id", "versions", "settings", "warnings", "missed", "doubted", "revision"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A copy of the recorded files as the working folder. Any request to an endpoint fails the test."""
    folder = shutil.copytree(RECORDED / "files", tmp_path.resolve() / "files")
    shutil.copytree(commands.SECOND, folder, dirs_exist_ok=True)
    commands.replace_in_json(folder, FOLDER, str(folder))
    monkeypatch.chdir(folder)
    with commands.offline(lambda messages, **_: pytest.fail(f"A saved reply was asked for again: {messages}"[:500])):
        yield


def assert_kept(now, then, place, tolerance=1e-9):
    """`now` has every key of `then`, and but for `FREE` the same values."""
    if isinstance(then, dict):
        assert then.keys() - now.keys() == set(), place
        for key in then.keys() - FREE:
            assert_kept(now[key], then[key], f"{place} > {key}", tolerance)
        for key in then.keys() & {"seconds", "settings"}:
            assert then[key].keys() - now[key].keys() == set(), f"{place} > {key}"
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_kept(*pair, f"{place} > {index}", tolerance)
    else:
        assert now == (pytest.approx(then, rel=tolerance, abs=tolerance / 10) if isinstance(then, float) else then), (
            place
        )


def assert_rewritten(command, *paths, tolerance=1e-9):
    before = {path: read(path) for path in paths}
    for path in paths:
        os.remove(path)
    run(command)
    for path, then in before.items():
        assert_kept(read(path), then, path, tolerance)


def assert_ends_as_the_release_did(out):
    for log in ("contributions.jsonl", "metrics.jsonl", "rollouts.jsonl"):
        assert_kept(read(out / log), read(f"finished/{log}"), log, tolerance=1e-3)
    assert_has_the_weights(out, "finished/weights.safetensors")


def assert_has_the_weights(out, sample):
    then = load_file(sample)["sample"]
    assert (sample_weights(out / "final") - then).norm() < 1e-3 * (sample_weights("model") - then).norm()


def test_a_stopped_run_resumes_to_the_releases_result():
    config, logged, validated = read("run/config.json"), read("run/metrics.jsonl"), read("run/validation.jsonl")
    run(commands.TRAIN)
    # All its validation images are training images.
    assert read("run/validation-before-upgrade.jsonl") == validated and not Path("run/validation.jsonl").exists()
    assert read("run/config.json")["validation"] == {"images": 0, "left_out": 2}
    assert_ends_as_the_release_did(Path("run"))
    assert_kept(read("run/config.json"), config, "config.json")
    assert read("run/config.json")["id"] == config["id"]
    assert [line["seconds"] for line in read("run/metrics.jsonl")[:2]] == [line["seconds"] for line in logged[:2]]


def test_a_new_run_from_the_same_seed_gives_the_releases_result():
    config = read("run/config.json")
    paths = {"data": "train.jsonl", "judge_prompts": "prompts.toml", "out": "new"}
    changes = {name: Path(path) for name, path in paths.items()} | {"val_data": None, "force": True}
    grpo.train(grpo.Settings(**config["settings"] | changes))
    del config["experiment"]["val_data"]
    config["experiment"]["precision"] = "fp32"  # which the release left unnamed
    assert_ends_as_the_release_did(Path("new"))
    assert_kept(read("new/config.json"), config, "config.json")
    state = "checkpoints/step-000002/state.json"
    assert_kept(read(f"new/{state}"), read(f"run/{state}"), state)


def texts(rollouts):
    return [(line["image"], caption["text"]) for line in rollouts for caption in line["captions"]]


@pytest.mark.parametrize("name", ["lora", "terms"])
def test_a_run_of_the_second_release_resumes_to_its_result(name):
    config, metrics, rollouts = (read(f"{name}/{log}") for log in ("config.json", "metrics.jsonl", "rollouts.jsonl"))
    assert "cut into sentences by corrected rules" in run(f"grpo --out {name}")
    assert_kept(read(f"{name}/config.json"), config, "config.json")
    if name == "terms":  # today's rules find one more sentence in a caption of its last step
        assert_kept(read("terms/metrics.jsonl")[:3], metrics[:3], "metrics.jsonl", tolerance=1e-3)
        assert texts(read("terms/rollouts.jsonl")) == texts(rollouts)
    else:
        assert_kept(read("lora/metrics.jsonl"), metrics, "metrics.jsonl", tolerance=1e-3)
        assert_has_the_weights(Path("lora"), "lora-finished.safetensors")
    assert read_run(Path(name)).settings["revision"] == 0  # so `compare` doesn't pool it with new runs
    # A second resume still has the run's own images, and nothing more to say.
    assert "earlier release" not in run(f"grpo --out {name} --steps 5")
    assert {line["image"] for line in read(f"{name}/rollouts.jsonl")} == {line["image"] for line in rollouts}


def test_a_stored_run_validates_on_the_images_that_are_left():
    run("grpo --out lora")
    lines = read("lora/validation.jsonl")
    assert [(line["step"], [group["image"] for group in line["groups"]]) for line in lines] == [
        (2, ["new.png"]),
        (4, ["new.png"]),
    ]
    assert read("lora/best/best.json")["reward"] == max(line["reward"] for line in lines)


@pytest.mark.report
def test_a_run_on_rows_that_now_merge_keeps_its_weights_and_restarts_its_sampler(monkeypatch):
    images, saved = {line["image"] for line in read("claims/rollouts.jsonl")}, "claims/checkpoints/step-000002"
    step, first = grpo.Trainer.step, {}

    def watched(trainer, *arguments):
        for name, each in trainer.policy.trained_parameters().items():
            first.setdefault(name, (each.detach().clone(), trainer.optimizer.state[each]["exp_avg"].clone()))
        return step(trainer, *arguments)

    monkeypatch.setattr(grpo.Trainer, "step", watched)
    printed = run("grpo --out claims --epochs 2")  # of its seven rows, at four a step
    assert all(each in printed for each in ("into claims by corrected", "now merged", "sampler can't be used"))
    weights, moments = load_file(f"{saved}/weights.safetensors"), load_file(f"{saved}/exp_avg.safetensors")
    assert all(first[name][0].equal(weights[name]) and first[name][1].equal(moments[name]) for name in weights)
    later = [line for line in read("claims/rollouts.jsonl") if line["step"] > 2]
    assert {line["step"] for line in later} == {3, 4} and {line["image"] for line in later} == images
    assert read("claims/config.json")["data"]["queries"] == 3 * len(images)
    assert "sampler can't be used" not in run("grpo --out claims --steps 5")


def test_a_stored_run_keeps_every_split_that_it_trained_on():
    rows, before = read("train.jsonl"), read("terms/config.json")
    write(Path("train.jsonl"), [row | {"split": "train" if i else "test"} for i, row in enumerate(rows)])
    assert f'"images": {len(rows) - 1},' in run("grpo --data train.jsonl --check")
    assert f'"images": {len(rows)},' in run("grpo --out terms --check")
    run("grpo --out terms --steps 3")
    assert read("terms/config.json")["data"] == before["data"]
    for steps in (1, 2):  # a new run takes the training rows, also when it resumes
        run(f"grpo --config terms/config.json --out new --force --steps {steps}")
        assert read("new/config.json")["data"]["images"] == len(rows) - 1


def test_a_run_whose_data_is_read_otherwise_today_keeps_its_weights_and_restarts_its_sampler():
    config, rows, before = read("terms/config.json"), read("train.jsonl"), read("terms/metrics.jsonl")
    rows[0]["queries"][0]["question"] += "\nOptions:"  # which the first release took for a part of the question
    write(Path("train.jsonl"), rows)
    config["experiment"]["data"] = "the digest of a misreading"
    write(Path("terms/config.json"), config)
    with pytest.raises(SystemExit):  # another file
        run(f"grpo --out terms --data {shutil.copy('train.jsonl', 'other.jsonl')}")
    printed = run("grpo --out terms --steps 3")
    assert "train.jsonl is read otherwise today" in printed and "sampler can't be used" in printed
    assert read("terms/metrics.jsonl")[:2] == before[:2] and len(read("terms/metrics.jsonl")) == 3
    rows[0]["queries"].pop()
    write(Path("train.jsonl"), rows)
    for name in ("terms", "lora"):  # one is now held to today's digest, and the other will have lost a row
        with pytest.raises(SystemExit):
            run(f"grpo --out {name} --steps 4")
        write(Path("train.jsonl"), rows[1:])


@pytest.mark.parametrize(
    "edited",
    [
        {"question": "Thing 0?", "options": ["car", "dog", "couch", "cat"], "answer": "B"},
        {"question": "Thing 0?", "options": {"A": "bus", "B": "dog"}, "answer": "A"},
        {"question": "Thing 0?\n   - A) bus\n   - B) dog", "answer": "A"},
    ],
)
def test_an_edit_of_a_file_that_every_release_reads_alike_is_refused(edited, capfd):
    rows = read("train.jsonl")
    rows[0]["queries"][0] = edited
    write(Path("train.jsonl"), rows)
    with pytest.raises(SystemExit):
        run("grpo --out lora")
    assert "--data: its content differs" in capfd.readouterr().err


def test_a_stored_sampler_that_holds_nan_starts_again():
    extras = "terms/checkpoints/step-000002/extras.safetensors"
    contributions = load_file(extras)["contributions"].clone()
    contributions[0] = float("nan")
    save_file({"contributions": contributions}, extras)
    assert "sampler can't be used" in run("grpo --out terms")
    assert read("terms/metrics.jsonl")[-1]["contribution_mean"] > 0


@pytest.mark.parametrize("output", commands.SECOND_CAPTIONS | commands.SECOND_RESULTS)
def test_the_second_releases_captions_and_results_come_from_their_saved_replies(output):
    command = (commands.SECOND_CAPTIONS | commands.SECOND_RESULTS)[output]
    paths = [output] if output in commands.SECOND_CAPTIONS else [f"{output}/summary.json", f"{output}/items.jsonl"]
    with mock.patch("transformers.PreTrainedModel.from_pretrained", lambda *_, **__: pytest.fail("It was loaded")):
        assert_rewritten(command, *paths)


def corrected(value, is_difference=False):
    """A stored comparison without the intervals of its differences, which four images are too few for."""
    if isinstance(value, list):
        return [corrected(each, is_difference) for each in value]
    if not isinstance(value, dict):
        return value
    own = {key: corrected(each, is_difference or key in ("differences", "before")) for key, each in value.items()}
    return own | {"interval": None} if is_difference and "interval" in own else own


def test_results_open_and_compare_as_they_did():
    then = corrected(read("compared/compare.json"))
    with any_loss():
        run(commands.COMPARE)
    assert_kept(read("compared/compare.json"), then, "compare.json")


def test_a_stored_result_with_too_much_unscored_opens_and_gives_no_figure():
    with pytest.raises(SystemExit, match=r"prism-a has no accuracy for train, since 16\.7% went unscored"):
        run(commands.COMPARE)
    first, second = read("compared/compare.json")["prism"]["summaries"]
    assert (first["accuracy"], second["accuracy"]) == (None, read("results/prism-b/summary.json")["accuracy"])


@pytest.mark.parametrize("folder", [folder for folder in commands.RESULTS if folder.endswith("-a")])
def test_an_evaluation_gives_the_same_result_from_its_saved_replies(folder):
    then = read(f"{folder}/summary.json")
    with any_loss():  # prism-a has lost a sixth of a data set
        assert_rewritten(commands.RESULTS[folder], f"{folder}/summary.json", f"{folder}/items.jsonl")
    assert read(f"{folder}/summary.json")["judge"] == then["judge"]  # with one more key, `compare` refuses the pair


def test_captions_come_from_their_saved_replies():
    assert_rewritten(commands.CAPTION, "hosted.jsonl")


def test_the_builder_goes_on_in_its_work_folder():
    before = {path: read(path) for path in ("built/train.jsonl", "built/val.jsonl")}
    assert_rewritten(commands.BUILD, "built/train.jsonl.work/summary.json")
    for path, then in before.items():
        assert_kept(read(path), then, path)
    write(Path("built/val.jsonl"), [])
    run(commands.BUILD)
    assert read("built/val.jsonl") == [] and read("built/train.jsonl") == before["built/train.jsonl"]


@pytest.mark.parametrize("is_copied", [False, True])
def test_corrections_to_the_releases_training_file_last(is_copied):
    newest = max(path.stat().st_ctime_ns for path in Path().rglob("*"))
    touched = Path("photos/0.png" if is_copied else "built/train.jsonl.work/summary.json")
    while touched.stat().st_ctime_ns <= newest:
        touched.touch()
    edited, _, untouched = read("built/train.jsonl")
    edited["queries"][0]["answer"] = "A"
    write(Path("built/train.jsonl"), [edited, untouched])
    if not is_copied:  # then even a photo that went with its row isn't taken for the new one
        os.remove("photos/1.png")
    new = paint(Path("photos/new.png"))
    while new.stat().st_ctime_ns <= touched.stat().st_ctime_ns:
        new.touch()
    with commands.offline(endpoint):
        run(commands.BUILD)
        assert all(row in read("built/train.jsonl") for row in (edited, untouched))
        run(f"{commands.BUILD} --set-size 1")
    rows = {Path(row["image"]).stem: row for name in ("train", "val") for row in read(f"built/{name}.jsonl")}
    assert rows.pop("0") == edited
    assert {name: len(row["queries"]) for name, row in rows.items()} == {"2": 1, "3": 1, "new": 1}


def test_a_row_that_was_moved_between_the_releases_files_stays_moved():
    (first, *rest), held_out = read("built/train.jsonl"), read("built/val.jsonl")
    write(Path("built/train.jsonl"), rest)
    write(Path("built/val.jsonl"), [first, *held_out])
    run(commands.BUILD)
    assert read("built/train.jsonl") == rest and first in read("built/val.jsonl")


def test_a_row_added_to_the_releases_file_hides_no_deleted_one():
    record, (first, deleted, last) = read(path := "built/train.jsonl.work/summary.json"), read("built/train.jsonl")
    paint(Path("photos/bare.png"))
    record["left_out"].append({"image": "bare.png", "reason": "no query", "detail": "none passed"})
    write(Path(path), json.dumps(record))
    write(Path("built/train.jsonl"), rows := [first, last, first | {"image": "../photos/bare.png"}])
    with commands.offline(endpoint):
        run(commands.BUILD)
    assert read("built/train.jsonl") == rows and deleted not in read("built/val.jsonl")


@pytest.mark.parametrize("log", commands.LOCAL)
def test_a_model_in_a_folder_isnt_loaded_for_saved_replies(log):
    for path in Path("model").iterdir():
        os.utime(path, (commands.MODIFIED, commands.MODIFIED))
    # The recorded keys are still the text to hash, since they hold the model's absolute path.
    write(Path(log), [line | {"key": hashlib.sha256(line["key"].encode()).hexdigest()[:32]} for line in read(log)])
    with mock.patch("transformers.PreTrainedModel.from_pretrained", lambda *_, **__: pytest.fail("It was loaded")):
        assert_rewritten(*commands.LOCAL[log])


def test_the_example_file_is_where_the_docs_said_and_a_new_log_has_the_old_keys():
    Path("runtime").symlink_to(ROOT / "runtime")
    with commands.offline(lambda **_: "A"):
        run(f"eval judges --data runtime/example.jsonl --completeness-judge {commands.HOSTED} --out new")
    assert read("new/summary.json")["images"] == 6
    assert key_paths(read("new/replies.jsonl")) >= key_paths(read("hosted.jsonl.replies"))


@pytest.mark.parametrize("command", commands.PRINTING)
def test_printed_json_is_kept(command):
    assert_kept(json.loads(run(command)), read(RECORDED / "printed.json")[command], command)
