"""Low-rank training."""

from dataclasses import replace

import peft
import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import load_file

import grpo
from judges import Judges
from runtime.cluster.lora import merged
from runtime.engine.models import ModelSpec
from runtime.files import read_lines
from runtime.run.checkpoints import last_checkpoint
from runtime.run.packing_check import trial_captions
from tests.helpers import (
    LetterJudge,
    final_weights,
    finish,
    flags,
    noise,
    plain_logprobs,
    same_weights,
    start,
)


@pytest.fixture
def s(settings):
    return replace(settings, alpha=1, sampler_start="uniform", lora_rank=4, lr=3e-3)


def train(s, **changes):
    grpo.train(s := replace(s, **changes), Judges(LetterJudge()))
    return s


@pytest.mark.parametrize(("family", "freeze_vision"), [("qwen3_vl", False), ("qwen2_5_vl", False), ("idefics3", True)])
def test_a_run_leaves_a_merged_model_and_its_adapter_and_checkpoints_only_that(s, models, family, freeze_vision):
    s = train(s, policy=models[family], freeze_vision=freeze_vision)
    names = load_file(last_checkpoint(s.out) / "weights.safetensors").keys()
    assert all(".lora_" in name for name in names) and any("vis" in name for name in names) != freeze_vision

    load, spec = transformers.AutoModelForImageTextToText.from_pretrained, ModelSpec(s.policy, s.max_pixels)
    final, found = load(s.out / "final", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    adapted = peft.PeftModel.from_pretrained(load(s.policy), s.out / "adapter")
    ours, theirs, base = (
        plain_logprobs(spec, m, noise(0), "Hi", [5, 6, 7]).tolist() for m in (final, adapted, load(s.policy))
    )
    assert ours == approx(theirs, abs=1e-4) and ours != approx(base, abs=1e-2)


@pytest.mark.parametrize("changes", [{}, {"precision": "bf16", "activation_checkpointing": True}], ids=str)
def test_resuming_is_exact(s, tmp_path, changes):
    whole = train(s, steps=3, out=tmp_path / "whole", **changes)
    train(s, steps=1, **changes)
    assert same_weights(final_weights(train(s, steps=3, **changes).out), final_weights(whole.out))
    assert {tensor.dtype for tensor in final_weights(s.out).values()} == {torch.float32}
    assert transformers.AutoConfig.from_pretrained(s.out / "final").dtype == torch.float32


@pytest.mark.parametrize("sharded", [False, True])
def test_the_reference_is_the_same_model_and_merging_leaves_it_as_it_was(s, cluster, sharded):
    models, _ = grpo.load_models(replace(s, activation_checkpointing=sharded), cluster, Judges(LetterJudge()))
    assert models.reference.model is models.policy.model
    captions = trial_captions(models.policy.spec)
    with torch.no_grad():
        before = grpo.plain_logprobs(models.policy, captions)
        for parameter in models.policy.trained_parameters().values():
            parameter.add_(0.01)
        first, *_, last = (dict(models.policy.gather_weights(torch.bfloat16)) for _ in range(3))
        assert same_weights(first, last) and torch.equal(grpo.plain_logprobs(models.reference, captions), before)
        assert (grpo.plain_logprobs(models.policy, captions) - before).abs().max() > 0.1


def test_a_change_too_small_for_bf16_survives_the_merge_on_average():
    base = (1 + 0.9 * torch.rand(200, 200, generator=torch.Generator().manual_seed(0))).bfloat16()  # steps of 1 / 128
    a, b = torch.ones(32, 200), torch.full((200, 32), 1e-3 / 32)
    assert torch.equal((base.float() + 1e-3).bfloat16(), base)
    change = merged("w", base, a, b, torch.bfloat16).float() - base.float()
    assert change.mean().item() == approx(1e-3, rel=0.05) and change.abs().max() == 1 / 128
    assert torch.equal(merged("w", base, a, 0 * b, torch.bfloat16), base)


@pytest.mark.parametrize(("precision", "gap"), [("fp32", 1e-4), ("bf16", 0.03)])
def test_an_engine_with_its_own_weights_follows_the_trainer_through_real_steps(s, precision, gap):
    lines = read_lines(train(s, steps=4, precision=precision, activation_checkpointing=True).out / "metrics.jsonl")
    assert lines[-1]["kl"] > 0.02 and max(line["logprob_gap"] for line in lines) < gap


@pytest.mark.vllm
def test_two_ranks_train_adapters_and_their_engines_follow(s):
    finish(start("grpo.py", *flags(replace(s, engine="vllm", processes=2, steps=3, precision="bf16"))))
    lines = read_lines(s.out / "metrics.jsonl")
    assert lines[-1]["kl"] > 0.02 and max(line["logprob_gap"] for line in lines) < 0.04
    assert load_file(s.out / "adapter" / "adapter_model.safetensors")
