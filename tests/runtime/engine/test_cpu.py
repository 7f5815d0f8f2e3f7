"""What makes one CPU process fast."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import grpo
from judges import Judges
from runtime.engine.cpu import avoid_mkl, quick_attention
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.transformers_engine import TransformersEngine
from runtime.files import read_json, read_lines
from tests.helpers import LetterJudge, noise


@pytest.mark.parametrize("bias", [True, False])
def test_the_linear_layer_for_amd_gives_the_usual_values_and_gradients(monkeypatch, bias):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 300, bias), torch.randn(2, 256, 7).transpose(1, 2).requires_grad_()

    def results():
        y = layer(x).mul_(2)  # in place, as the readout does
        return y, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    usual = results()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD", "avx512_f": True})
    avoid_mkl(layer)
    with torch.autograd.profiler.profile() as profile:
        assert_close(results(), usual, atol=1e-4, rtol=1e-4)
    assert not {"aten::addmm", "aten::mm", "aten::bmm"} & {event.name for event in profile.function_events}  # MKL's


def test_bf16_in_one_process_shares_the_model_and_encodes_each_image_once(settings, monkeypatch):
    encoded, computed, load_models = [], {}, grpo.load_models

    def watched(*arguments):
        models, judges = load_models(*arguments)
        assert models.engines["policy"].model is models.policy.model and not models.policy.sharded
        for role, owner in (models.engines | {"reference": models.reference}).items():
            head, visual = owner.model.get_output_embeddings(), owner.model.base_model.visual
            head.register_forward_hook(
                lambda *call, role=role: computed.setdefault(role, set()).add(call[-1].dtype) and None
            )
            visual.register_forward_hook(lambda *_, role=role: encoded.append(role))
        return models, judges

    monkeypatch.setattr(grpo, "load_models", watched)
    for name in ("check_packing", "probe", "report_probe"):
        monkeypatch.setattr(grpo, name, lambda *_: None)
    grpo.train(s := replace(settings, precision="bf16", freeze_vision=True, sampler_start="uniform"))
    assert computed == {role: {torch.bfloat16} for role in ("policy", "completeness", "correctness", "reference")}
    assert encoded == ["policy"] * 5
    assert max(line["logprob_gap"] for line in read_lines(s.out / "metrics.jsonl")) < 0.03


@pytest.mark.parametrize("has_bf16", [True, False])
def test_a_cpu_without_bf16_is_told_that_fp32_is_faster(settings, cluster, monkeypatch, capsys, has_bf16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16, "avx2": True})
    grpo.load_models(replace(settings, precision="bf16"), cluster)
    assert ("fp32 is faster" in capsys.readouterr().out) != has_bf16


@pytest.mark.parametrize(("queries", "key_heads", "masked"), [(1, 2, False), (1, 2, True), (9, 6, False)])
@torch.no_grad()
def test_quick_attention_gives_the_usual_values(queries, key_heads, masked):
    torch.manual_seed(0)
    query, (key, value) = torch.randn(3, 6, queries, 16), torch.randn(2, 3, key_heads, 9, 16)
    mask = (torch.arange(9) < torch.tensor([[3], [9], [5]]))[:, None, None] if masked else None
    usual = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.2, enable_gqa=True)
    halves = [each.bfloat16() for each in (query, key, value)]
    assert_close(quick_attention(*halves, mask, queries == 1, {"scaling": 0.2}).float(), usual, atol=0.03, rtol=0)
    assert (quick_attention(*halves, mask, True, {}) is None) == (queries > 1)  # it never drops a causal mask


def test_features_are_kept_for_the_same_tower_and_pixels_and_no_other(settings):
    spec, encoded = ModelSpec(settings.policy, settings.max_pixels), []

    def chances(seed, changed=lambda model: None):
        model = spec.load(torch.float32).requires_grad_(False)
        changed(model)
        model.base_model.visual.register_forward_hook(lambda *_: encoded.append(seed))
        return TransformersEngine(spec, 512, model).choose([Prompt("Is it?", noise(seed))], [["Yes", "No"]])

    first = chances(0)
    assert chances(0) == first
    chances(0, lambda model: next(model.get_decoder().parameters()).mul_(2))  # as after a run with frozen vision
    assert encoded == [0]
    assert chances(1) != first
    assert chances(0, lambda model: next(model.base_model.visual.parameters()).mul_(2)) != first
    assert encoded == [0, 1, 0]


def test_a_bf16_run_keeps_its_precision_on_a_cpu_whose_preset_has_none(settings, monkeypatch):
    for steps, precision in enumerate(("bf16", None), 1):
        monkeypatch.setitem(grpo.PRESETS, "paper", replace(grpo.PRESETS["paper"], precision=precision))
        s = replace(settings, precision=precision, steps=steps, alpha=1, sampler_start="uniform")
        grpo.train(s, Judges(LetterJudge()))
    assert read_json(settings.out / "config.json")["settings"]["precision"] == "bf16"
