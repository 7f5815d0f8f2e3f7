"""What vLLM is told on a GPU, and what its real scheduler then does. A CPU schedules differently, so no model runs."""

import argparse
import os
import re
import sys
import types
from collections import deque
from dataclasses import replace

import pytest
import torch

import grpo
from runtime.chat import ChatSettings
from runtime.chat.local import LocalBackend
from runtime.cluster.memory import GIB, plan_memory
from runtime.engine import vllm_engine
from runtime.engine.models import ModelSpec
from studies.random_models import save_random_model
from tests.helpers import ROOT

IMAGES, BLOCK, BEFORE_IMAGE = 24, 16, 4


class Started(Exception):
    pass


def gpu_options(monkeypatch, user, name, pixels, free_gib=(23.5,), revision=None):
    """The arguments of `vllm.LLM`, on cards of 24 GB."""

    def llm(model, **options):
        raise Started(options | {"model": model})

    with monkeypatch.context() as patch, pytest.raises(Started) as started:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: len(free_gib))
        patch.setattr(torch.cuda, "mem_get_info", lambda card: (free_gib[card] * GIB, 23.5 * GIB))
        patch.setattr(vllm_engine, "import_vllm", lambda: types.SimpleNamespace(LLM=llm))
        if user == "training":
            spec = ModelSpec(name, pixels, revision=revision)
            vllm_engine.VllmEngine(spec, 4096, torch.bfloat16, vllm_engine.Budget(0, 2**30, 0, 0.5))
        else:
            LocalBackend(name, "vllm", ChatSettings(max_pixels=pixels, tensor_parallel=len(free_gib)))
    return started.value.args[0]


def make_scheduler(options, blocks):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
    from vllm.v1.structured_output import StructuredOutputManager

    options = options | {"distributed_executor_backend": None, "block_size": BLOCK}
    config = EngineArgs(**options).create_engine_config()
    config.scheduler_config.async_scheduling = True  # a GPU's default, which a CPU turns off
    config.cache_config.num_gpu_blocks = blocks
    layers = FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.bfloat16)
    cache = KVCacheConfig(blocks, [], [KVCacheGroupSpec(["layer"], layers)])
    return AsyncScheduler(config, cache, StructuredOutputManager(config), BLOCK)


def prefilled_tokens(options, image_tokens, siblings, text_tokens, new_tokens, cache_tokens=2**20):
    """The prompt tokens that are computed for `siblings` requests about each image, and the preemptions."""
    from vllm import SamplingParams
    from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

    scheduler, hasher = make_scheduler(options, cache_tokens // BLOCK), get_request_block_hasher(BLOCK, sha256)
    init_none_hash(sha256)
    length = BEFORE_IMAGE + image_tokens + text_tokens
    for image in range(IMAGES):
        place = PlaceholderRange(BEFORE_IMAGE, image_tokens)
        features = [MultiModalFeatureSpec(None, "image", f"image {image}", place)]
        for sibling in range(siblings):
            ids = [1] * (length - text_tokens) + [2 + sibling] * text_tokens
            sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True)
            scheduler.add_request(
                Request(f"{image} {sibling}", ids, sampling, None, mm_features=features, block_hasher=hasher)
            )

    total, preempted, in_flight = 0, 0, deque()
    while scheduler.has_unfinished_requests():
        step, sampled = scheduler.schedule(), []
        preempted += len(step.preempted_req_ids)
        for name, count in step.num_scheduled_tokens.items():
            end = scheduler.requests[name].num_computed_tokens
            total += max(0, min(end, length) - (end - count))
            sampled.append([0] if end >= length else [])
        names = list(step.num_scheduled_tokens)
        in_flight.append((step, ModelRunnerOutput(names, {name: i for i, name in enumerate(names)}, sampled)))
        if len(in_flight) == 2:
            scheduler.update_from_output(*in_flight.popleft())
    return total, preempted


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("user", "side", "siblings", "text_tokens", "new_tokens"),
    [
        ("training", 1024, 5, 12, 20),  # a rollout
        ("training", 1024, 25, 40, 1),  # the correctness judge
        ("training", 1536, 5, 12, 20),
        ("evaluation", 1024, 5, 40, 4),
    ],
)
def test_an_image_is_computed_once_for_all_its_requests(
    models, monkeypatch, user, side, siblings, text_tokens, new_tokens
):
    vllm_engine.import_vllm()
    options, image_tokens = gpu_options(monkeypatch, user, models["qwen3_vl"], side**2), (side // 32) ** 2
    work = image_tokens, siblings, text_tokens, new_tokens
    once = IMAGES * (image_tokens + siblings * (BEFORE_IMAGE + text_tokens))
    ours, _ = prefilled_tokens(options, *work)
    unlimited, _ = prefilled_tokens(options | {"max_num_scheduled_tokens": None}, *work)
    assert ours == once and unlimited > 1.5 * once


@pytest.mark.vllm
def test_the_cache_that_the_plan_names_for_a_rollout_ends_preemption(models, monkeypatch):
    vllm_engine.import_vllm()
    s = replace(grpo.PRESETS["one-gpu"], images_per_step=IMAGES, max_new_tokens=128)
    tokens = plan_memory(s, {}, 80 * GIB, 1).rollout_tokens
    work = gpu_options(monkeypatch, "training", models["qwen3_vl"], s.max_pixels), 256, 5, 12, s.max_new_tokens
    assert prefilled_tokens(*work, tokens)[1] == 0 < prefilled_tokens(*work, tokens * 3 // 4)[1]


@pytest.mark.parametrize("free_gib", [(23.1,), (21.1,), (23.1, 12)])
def test_evaluation_takes_its_share_from_the_free_memory_of_its_fullest_card(models, monkeypatch, free_gib):
    options = gpu_options(monkeypatch, "evaluation", models["qwen3_vl"], 64**2, free_gib)
    assert min(free_gib) - 2 < options["gpu_memory_utilization"] * 23.5 < min(free_gib) - 1


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_evaluation_keeps_the_precision_of_a_models_files(tmp_path, monkeypatch, stored):
    name = save_random_model(tmp_path, dtype=stored)
    assert gpu_options(monkeypatch, "evaluation", name, 64**2)["dtype"] == stored


def test_vllm_loads_the_commit_that_the_model_is_pinned_to(models, monkeypatch):
    options = gpu_options(monkeypatch, "training", models["qwen3_vl"], 64**2, revision="0123abc")
    assert options["revision"] == options["tokenizer_revision"] == "0123abc"


@pytest.mark.vllm
def test_vllm_has_the_command_that_the_docs_give_for_an_offline_node():
    vllm_engine.import_vllm()
    from vllm.entrypoints.cli.download_kernels import cmd_init

    parser = argparse.ArgumentParser()
    cmd_init()[0].subparser_init(parser.add_subparsers(dest="command"))
    (words,) = set(re.findall(r"(?m)^vllm ([^#\n]+)", (ROOT / "docs" / "reproduce.md").read_text()))
    assert parser.parse_args(words.split()).command == "download-kernels"


@pytest.mark.parametrize(("chosen", "used"), [(None, "0"), ("1", "1")])
def test_the_sampler_that_needs_nvcc_is_off_unless_it_is_chosen(monkeypatch, chosen, used):
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    monkeypatch.setattr(os, "environ", {"VLLM_USE_FLASHINFER_SAMPLER": chosen} if chosen else {})
    vllm_engine.import_vllm()
    assert os.environ["VLLM_USE_FLASHINFER_SAMPLER"] == used
