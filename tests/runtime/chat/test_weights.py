"""The precision that a model runs in, and a run's checkpoints as models."""

import dataclasses
import hashlib
import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import grpo
from runtime.chat import ChatSettings
from runtime.chat.asks import Ask
from runtime.chat.exporting import exported
from runtime.chat.local import LocalBackend
from runtime.chat.models import ChatModels
from runtime.chat.weights import checkpoint_base, precision_for
from runtime.errors import UserError
from runtime.files import read_lines
from runtime.identity import model_identity
from studies.random_models import save_random_model
from tests.evaluation import change_weights, run, write
from tests.helpers import same_weights, tiny_settings
from tests.release.commands import RECORDED

LOCAL = ChatSettings(engine="transformers", max_pixels=64**2, context=512)
STEP = "checkpoints/step-000002"


def ask(folder, model, asks, **settings):
    with ChatModels(dataclasses.replace(LOCAL, **settings), folder / "replies.jsonl") as models:
        return models.ask(str(model), asks)


def pretend_gpu(monkeypatch):
    """To the choice of precision alone."""
    for module in ("weights", "models"):
        monkeypatch.setattr(f"runtime.chat.{module}.visible_gpus", lambda: ["0"])


def edit(path, part, **values):
    config = json.loads(path.read_text())
    write(path, config | {part: config[part] | values})


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """In bf16, which its config says as Qwen3-VL's does: of the text model alone, and written by transformers 4."""
    folder = tmp_path_factory.mktemp("published")
    save_random_model(folder, dtype=torch.bfloat16, text={"initializer_range": 0.1})
    config = json.loads((folder / "config.json").read_text())
    del config["dtype"], config["vision_config"]["dtype"]
    write(folder / "config.json", config | {"transformers_version": "4.57.0"})
    return str(folder)


@pytest.fixture(scope="module")
def runs(models, published, data, tmp_path_factory):
    kinds = {"full": {}, "frozen": {"freeze_vision": True}, "lora": {"lora_rank": 2}}
    root = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runtime.run.folder.write_training_report", lambda *_: None)
        for kind, changes in kinds.items():
            changes |= {"policy": published, "sampler_start": "uniform", "images_per_step": 2, "lr": 0.01}
            grpo.train(tiny_settings(models, data, root / kind, **changes))
    return root


@pytest.fixture
def released(tmp_path):
    """The runs that the releases stored, beside the base that they name by a relative path."""
    for name in ("files/model", "files/run", "e5b84d1/lora", "e5b84d1/terms"):
        shutil.copytree(RECORDED / name, tmp_path / Path(name).name)
    return tmp_path


@pytest.fixture
def asks(data):
    image = data.parent / "0.png"
    return [Ask("Describe.", image, max_new_tokens=8), Ask("Red?", image, choices=("No", "Yes"))]


def test_on_a_gpu_a_published_model_runs_in_bf16_and_what_was_trained_from_it_in_fp32(published, runs, monkeypatch):
    names = [published, *(str(runs / name) for name in ("full/final", "lora/final", f"lora/{STEP}"))]
    assert list(map(precision_for, names)) == ["fp32"] * 4
    pretend_gpu(monkeypatch)
    assert list(map(precision_for, names)) == ["bf16", "fp32", "fp32", "fp32"]
    assert [LocalBackend(name, "transformers", LOCAL).engine.model.dtype for name in names[:3:2]] == [
        torch.bfloat16,
        torch.float32,
    ]
    assert precision_for("m@http://127.0.0.1/v1") is None


def test_a_reply_is_saved_under_its_precision(published, asks, tmp_path, monkeypatch):
    on_cpu = ask(tmp_path, published, asks[1:])
    with monkeypatch.context() as patch:
        pretend_gpu(patch)
        assert ask(tmp_path, published, asks[1:]) != on_cpu
    assert ask(tmp_path, published, asks[1:]) == on_cpu and len(read_lines(tmp_path / "replies.jsonl")) == 2


@pytest.mark.parametrize(("on_gpu", "trained", "reused"), [(0, 0, 1), (0, 1, 1), (1, 0, 1), (1, 1, 0)])
def test_a_stored_reply_is_reused_where_the_precision_is_the_old_default(
    on_gpu, trained, reused, published, runs, tmp_path, monkeypatch
):
    model, question = str(runs / "lora/final") if trained else published, Ask("x", max_new_tokens=2)
    setup = [[model_identity(model)], "transformers", 64**2, 512, True]
    key = hashlib.sha256(json.dumps([setup, vars(question)]).encode()).hexdigest()[:32]
    line = {"format": 1, "key": key, "text": "saved", "value": None, "truncated": False, "problem": ""}
    write(tmp_path / "replies.jsonl", [line])
    if on_gpu:
        pretend_gpu(monkeypatch)
    assert (ask(tmp_path, model, [question])[0].text == "saved") == reused


@pytest.mark.parametrize("kind", ["full", "frozen", "lora"])
def test_a_checkpoint_captions_and_judges_as_its_export_does(kind, runs, published, asks, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in (runs / kind).rglob("*")}
    replies = ask(tmp_path, runs / kind / STEP, asks)
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == ["replies.jsonl"]
    assert replies == ask(tmp_path, runs / kind / "final", asks) != ask(tmp_path, published, asks)
    with exported(str(runs / kind / STEP), tmp_path / "scratch") as folder:
        assert model_identity(folder) == model_identity(str(runs / kind / "final"))  # every byte
    assert {path: path.stat().st_mtime_ns for path in (runs / kind).rglob("*")} == before


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"processes": 2, "batch_size": 1}, marks=pytest.mark.slow),
        pytest.param({"engine": "vllm"}, marks=pytest.mark.vllm),
    ],
)
def test_workers_share_a_checkpoints_export(settings, runs, asks, tmp_path):
    caption, choice = ask(tmp_path / "workers", runs / "lora" / STEP, asks, **settings)
    assert not multiprocessing.active_children()
    expected = ask(tmp_path, runs / "lora/final", asks)
    assert caption == expected[0] and choice.value == pytest.approx(expected[1].value, abs=1e-3)


@pytest.mark.parametrize("name", ["run", "lora", "terms"])
def test_a_released_checkpoint_is_its_weights_over_its_base(name, released, data):
    checkpoint, config = released / name / STEP, json.loads((released / name / "config.json").read_text())
    base, trained = load_file(released / "model/model.safetensors"), load_file(checkpoint / "weights.safetensors")
    with exported(str(checkpoint), released / "scratch") as folder:
        whole = load_file(Path(folder, "model.safetensors"))
    if rank := config["settings"].get("lora_rank"):
        for layer in {key.partition(".lora_")[0] for key in trained}:
            a, b = (trained[f"{layer}.lora_{part}.default.weight"] for part in "AB")
            base[f"{layer}.weight"] += 32 / rank * b @ a
        torch.testing.assert_close(whole, base)
    else:
        assert same_weights(whole, base | trained)
    run("caption", "--data", data, "--limit", 1, "--max-new-tokens", 2, "--model", checkpoint, "--out", released / "c")
    assert [row["model"] for row in read_lines(released / "c")] == [str(checkpoint)]


def test_saved_replies_follow_a_checkpoints_weights_and_base_alone(released, asks, monkeypatch):
    first = ask(released, released / "lora" / STEP, asks)
    checkpoint = (released / "lora").rename(released / "moved") / STEP
    (checkpoint / "exp_avg.safetensors").unlink()
    monkeypatch.setattr("runtime.chat.exporting.exported", lambda *_: 1 / 0)
    assert ask(released, checkpoint, asks) == first
    identities = {model_identity(str(checkpoint))}
    edit(released / "moved/config.json", "experiment", models={"policy": "sha256:another"})
    identities.add(model_identity(str(checkpoint)))
    weights = bytearray((checkpoint / "weights.safetensors").read_bytes())
    weights[-4] ^= 1
    (checkpoint / "weights.safetensors").write_bytes(weights)
    assert len(identities | {model_identity(str(checkpoint))}) == 3


def test_a_checkpoints_base_is_found_by_its_content_or_its_commit(released):
    checkpoint, config = str(released / "lora" / STEP), released / "lora/config.json"
    assert checkpoint_base(checkpoint) == (str(released / "model"), None)
    moved = (released / "model").rename(released / "moved")
    with pytest.raises(UserError, match="model is gone"):
        checkpoint_base(checkpoint)
    edit(config, "settings", policy=str(moved))
    assert checkpoint_base(checkpoint) == (str(moved), None)
    change_weights(moved)
    with pytest.raises(UserError, match="moved has changed"):
        ask(released, checkpoint, [Ask("x")])
    edit(config, "settings", policy="some/model")
    edit(config, "experiment", models={"policy": "some/model"}, commits={"some/model": "abc"})
    assert checkpoint_base(checkpoint) == ("some/model", "abc")


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda run: os.truncate(run / STEP / "weights.safetensors", 1000), "is damaged"),
        (lambda run: (run / "config.json").unlink(), "needs its run's"),
        (lambda run: edit(run / "config.json", "settings", lora_rank=7), "aren't the weights"),
        (lambda run: write(run / STEP / "state.json", {"format": 99}), "format 99"),
    ],
)
def test_an_unusable_checkpoint_is_refused(damage, problem, released):
    damage(released / "lora")
    with pytest.raises(UserError, match=problem):
        ask(released, released / "lora" / STEP, [Ask("x")])


def test_an_export_outlives_neither_a_sigterm_nor_the_next_command(released):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"), ChatModels(LOCAL, released / "replies.jsonl") as models:
        models.ask(str(released / "lora" / STEP), [Ask("x", max_new_tokens=1)])
        (scratch,) = released.glob(".*.export")
        signal.raise_signal(signal.SIGTERM)
    assert not scratch.exists() and signal.getsignal(signal.SIGTERM) == handler
    write(scratch / "left by a kill", "")
    ask(released, released / "model", [])
    assert not scratch.exists()
