"""Ordinary actions that must not cost a run its work."""

import json
import os
import shutil
import signal
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from safetensors.torch import load_file, save_file

import grpo
import runtime.cluster.launch as launch
from judges import Judges
from runtime.errors import UserError
from runtime.files import read_lines
from tests.helpers import LetterJudge, final_weights, noise, same_weights, write_data


@pytest.fixture
def s(settings):
    return replace(settings, alpha=1, sampler_start="uniform")


def train(s, **changes):
    grpo.train(s := replace(s, **changes), Judges(LetterJudge()))
    return s


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("save_every", "gone"), [(10, ["checkpoints"]), (10, ["checkpoints/*", "*.jsonl"]), (1, ["checkpoints", "final"])]
)
def test_a_run_whose_checkpoints_were_deleted_is_not_started_again(s, save_every, gone):
    s = train(s, save_every=save_every)
    for path in [path for pattern in gone for path in s.out.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = files(s.out)
    with pytest.raises(UserError, match=r"checkpoints are gone.*another --out"):
        train(s)
    assert files(s.out) == before


@pytest.mark.parametrize("how", ["plain", "linked", "stored"])
def test_a_rerun_replaces_only_what_it_wrote(s, tmp_path, how):
    final = tmp_path / "disk" if how == "linked" else s.out / "final"
    if how == "linked":
        s.out.mkdir()
        (s.out / "final").symlink_to(final)
    first = final_weights(train(s, steps=1, keep_checkpoints=1).out)
    first = {name: each.clone() for name, each in first.items()}
    if how == "stored":
        (s.out / ".written.jsonl").unlink()
    mine = [final / "README.md", final / "scores" / "config.json", s.out / "checkpoints/step-000001/captions.jsonl"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    train(s, steps=2, keep_checkpoints=1)
    assert [path.read_text() for path in mine] == ["mine"] * 3 and list(mine[-1].parent.iterdir()) == mine[-1:]
    assert not same_weights(first, load_file(final / "model.safetensors"))
    assert (s.out / "final").is_symlink() == (how == "linked")

    (final / "generation_config.json").write_text("{}")
    with pytest.raises(UserError, match=r"generation_config\.json wasn't written by this command, or was edited"):
        train(s, steps=3)
    assert len(read_lines(s.out / "metrics.jsonl")) == 2  # before it trained


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(s):
    wanted = final_weights(train(s).out)
    for name in ("checkpoints", "final"):
        shutil.rmtree(s.out / name)
    assert same_weights(final_weights(train(s).out), wanted)


@pytest.mark.parametrize("recorded", [True, False], ids=["now", "by the release"])
def test_a_local_model_is_known_by_its_weights_and_not_by_its_path(s, tmp_path, recorded):
    s = train(s, policy=str(shutil.copytree(s.policy, tmp_path / "model")), steps=1)
    if not recorded:
        config = json.loads((s.out / "config.json").read_text())
        del config["experiment"]["models"]
        (s.out / "config.json").write_text(json.dumps(config))
    copy = shutil.copytree(s.policy, tmp_path / "copy")
    for steps, name in enumerate([f"{s.policy}/", os.path.relpath(s.policy), str(copy)], 2):
        assert len(read_lines(train(s, policy=name, steps=steps).out / "metrics.jsonl")) == steps

    weights = {name: 1.01 * tensor for name, tensor in load_file(copy / "model.safetensors").items()}
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="--policy: its content differs"):
        train(s, policy=str(copy), steps=5)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGUSR1, 75), (signal.SIGTERM, 143)])
def test_a_signal_saves_the_step_that_it_came_in(s, held_out, tmp_path, monkeypatch, sent, status):
    s = replace(s, val_data=held_out, val_every=2)
    whole = train(s, steps=4, out=tmp_path / "whole")
    update, calls = grpo.update, []

    def warned_in_step_2(*arguments):
        calls.append(None)
        if len(calls) == 2:
            for _ in ("from the scheduler", "from the launcher"):
                os.kill(os.getpid(), sent)
        return update(*arguments)

    monkeypatch.setattr(grpo, "update", warned_in_step_2)
    monkeypatch.setattr(launch, "_exit", lambda message, status: pytest.exit(message, status))
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    try:
        with pytest.raises(pytest.exit.Exception, match=f"Saved and stopped after {sent.name}") as stop:
            launch.launch(lambda: train(s, steps=4), 1, str)
    finally:
        launch._warnings.clear()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert stop.value.returncode == status and not (s.out / "final").exists()
    assert [path.name for path in (s.out / "checkpoints").iterdir()] == ["step-000002"]
    assert [line["step"] for line in read_lines(s.out / "validation.jsonl")] == [0]
    assert same_weights(final_weights(train(s, steps=4).out), final_weights(whole.out)) and len(calls) == 4
    assert read_lines(s.out / "validation.jsonl") == read_lines(whole.out / "validation.jsonl")


@pytest.mark.parametrize("during", [0, 2])
def test_a_signal_doesnt_wait_for_a_validation_and_the_resume_makes_up_for_it(s, tmp_path, monkeypatch, during):
    many = write_data(tmp_path / "many", [(40, 40)] * 9, seed=100)  # two batches
    s, validate, judge = replace(s, val_data=many, val_every=2, steps=3), grpo.Trainer.validate, grpo.Trainer.judge

    def warned_in_its_first_batch(trainer, examples, step):
        if step == during:
            patch.setattr(
                grpo.Trainer, "judge", lambda *given: launch._warnings.append(signal.SIGTERM) or judge(*given)
            )
        validate(trainer, examples, step)

    with monkeypatch.context() as patch, pytest.raises(launch.Warned):
        patch.setattr(launch, "_warnings", [])
        patch.setattr(grpo.Trainer, "validate", warned_in_its_first_batch)
        train(s)
    assert [path.name for path in s.out.glob("checkpoints/*")] == ["step-000002"] * bool(during)
    assert [line["step"] for line in read_lines(s.out / "validation.jsonl")] == [0] * bool(during)
    assert [line["step"] for line in read_lines(train(s).out / "validation.jsonl")] == [0, 2, 3]


@pytest.mark.report
def test_a_moved_run_keeps_its_embedded_images_and_its_image_files_in_its_report(s, tmp_path):
    (old := tmp_path / "old").mkdir()
    query = {"question": "Which?", "options": ["x", "y"], "answer": "A"}
    for i, name in enumerate(("data", "val")):
        noise(i).image.save(old / f"{i}.png")
        image = (old / f"{i}.png").read_bytes() if name == "data" else f"{i}.png"
        pq.write_table(pa.Table.from_pylist([{"image": image, "queries": [query]}]), old / name)
    train(s, data=old / "data", val_data=old / "val", out=old / "run")
    new = old.rename(tmp_path / "new")
    page = (train(s, data=new / "data", val_data=new / "val", out=new / "run", steps=3).out / "report.html").read_text()
    assert page.count("data:image/jpeg") == page.count("<article>") == 4


def test_an_export_keeps_the_files_that_transformers_4_reads(s, tmp_path):
    base = shutil.copytree(s.policy, tmp_path / "base")
    config = json.loads((base / "config.json").read_text()) | {"transformers_version": "4.57.0", "dtype": "bfloat16"}
    text, rope = config["text_config"], config["text_config"].pop("rope_parameters")
    text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    (base / "config.json").write_text(json.dumps(config))

    final = train(s, policy=str(base), steps=1).out / "final"
    assert json.loads((final / "config.json").read_text())["text_config"]["rope_scaling"] == rope
    assert transformers.AutoModelForImageTextToText.from_pretrained(final).dtype.itemsize == 4
    assert transformers.AutoProcessor.from_pretrained(final).image_processor.size["longest_edge"] == s.max_pixels


def test_a_users_file_with_the_name_of_the_samplers_log_is_kept(settings):
    settings.out.mkdir()
    (path := settings.out / "contributions.jsonl").write_text('{"mine": 1}')
    with pytest.raises(UserError, match=r"holds contributions\.jsonl"):
        grpo.train(settings)
    assert path.read_text() == '{"mine": 1}'
