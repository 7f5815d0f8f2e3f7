"""What a CPU can show of a GPU run: the refusals, and the GPU check at its small size."""

import importlib.util
import json
import os
import subprocess
import sys
import types
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState

import grpo
import runtime.cluster.placement
from bench import gpu_check
from judges import ModelCompletenessJudge, ModelCorrectnessJudge, Verdict
from runtime.cluster import Cluster, ranks
from runtime.cluster.launch import RENDEZVOUS
from runtime.cluster.memory import GIB
from runtime.cluster.policy import Policy
from runtime.engine.models import ModelSpec
from runtime.errors import UserError
from tests.helpers import finish, start


@pytest.mark.parametrize(
    ("preset", "cards", "gib", "changes", "message"),
    [
        ("paper", 1, 23.5, {}, "(?s)more than fits.*\n  --preset one-gpu"),
        ("paper", 0, 0, {}, "no GPU.*--preset small"),
        ("one-gpu", 0, 0, {}, "no GPU.*--preset small"),
        ("one-gpu", 2, 80, {"processes": 3, "engine": "transformers"}, "2 visible"),
        ("one-gpu", 1, 23.5, {}, "vLLM isn't"),
    ],
)
def test_a_machine_that_cant_run_it_is_told_at_once(monkeypatch, preset, cards, gib, changes, message):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.setattr(runtime.cluster.placement, "_card_bytes", lambda: gib * GIB)
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: None if name == "vllm" else find(name, *more))
    with pytest.raises(UserError, match=message):
        runtime.cluster.placement.check_node(replace(grpo.PRESETS[preset], **changes), grpo.PRESETS)


@pytest.mark.vllm
def test_the_gpu_check_passes_at_its_small_size():
    output = finish(start("bench/gpu_check.py", "--size", "small"))
    result = json.loads(output[output.rindex('{\n  "device"') :])
    assert result["engine"] == "vllm" and result["failed"] == []
    for step in result["full"]["steps"] + result["lora"]["steps"]:  # though nearly every caption is cut off
        assert step["truncated"] > 0.5 and min(step["queries_asked"], step["sub_captions_rated"]) >= 18
    assert "Resuming from" in output
    assert ("segments use flash attention" in result["not_checked"]) == (result["device"] == "CPU")


@pytest.mark.parametrize("fault", ["no caption reaches a judge", "the judges give all captions one score"])
def test_every_check_of_training_fails_without_a_reward(models, tmp_path, monkeypatch, fault):
    def run_here(command, **_):
        monkeypatch.setattr(sys, "argv", command[1:])
        grpo.main()
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(gpu_check, "subprocess", types.SimpleNamespace(run=run_here))
    monkeypatch.setattr(gpu_check, "in_own_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(grpo, "launch", lambda work, *_: work())
    monkeypatch.setattr(grpo, "probe", lambda *_: {})
    if fault == "no caption reaches a judge":
        monkeypatch.setattr(ModelSpec, "decode", lambda *_: "")
    else:
        monkeypatch.setattr(ModelCompletenessJudge, "answer", lambda _, items: [Verdict(0.5)] * len(items))
        monkeypatch.setattr(ModelCorrectnessJudge, "rate", lambda _, items: [Verdict(0.5)] * len(items))
    (tmp_path / "model").symlink_to(models["qwen3_vl"])
    runs = gpu_check._train(tmp_path, gpu_check._Size({}, 64, 2, 2), "transformers", True)
    assert set(gpu_check._training_checks(**runs).values()) == {False}


def test_a_dynamo_backend_in_accelerates_config_is_overridden(settings, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR")
    monkeypatch.setattr(AcceleratorState, "_shared_state", {})  # as in a new process
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("the model was compiled"))
    cluster = Cluster()
    policy = Policy(ModelSpec(settings.policy, 64**2), cluster, fsdp=grpo.fsdp_plugin(cluster, torch.float32, True))
    assert policy.sharded
    grpo.check_packing(policy, grpo.plain_logprobs, grpo.batch_logprobs)


def test_a_gpu_rank_takes_its_own_card_and_its_store_waits_as_long_as_the_run_says(tmp_path, monkeypatch):
    place = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", RENDEZVOUS: str(tmp_path / "store")}
    monkeypatch.setattr(os, "environ", place)
    monkeypatch.setattr(ranks, "atexit", mock.Mock())
    monkeypatch.setattr(torch.cuda, "set_device", set_device := mock.Mock())
    monkeypatch.setattr(torch.distributed, "init_process_group", join := mock.Mock())
    ranks._join("nccl", timeout := timedelta(minutes=77))
    set_device.assert_called_once_with(1)
    assert join.call_args.kwargs["store"].timeout == join.call_args.kwargs["timeout"] == timeout


def test_a_rank_turns_cudnns_attention_off_without_vllm():
    torch.backends.cuda.enable_cudnn_sdp(True)
    Cluster()
    assert not torch.backends.cuda.cudnn_sdp_enabled()
