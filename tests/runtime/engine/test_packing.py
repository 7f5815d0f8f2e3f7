from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import grpo
import runtime.engine.packing
from runtime.cluster.policy import Policy
from runtime.engine import Completion
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.packing import Continuation, pack, padded_inputs
from runtime.engine.segments import _attention, find_segments
from runtime.errors import UserError
from tests.helpers import MAX_PIXELS, VISION_FAMILIES, noise, plain_logprobs

# Unequal lengths, a shared beginning, a duplicate, one inside another, and a single token.
CAPTIONS = [[5, 6, 7, 8, 9, 10], [5, 6, 20], [30], [5, 6, 7, 8, 9, 10], [5, 6, 7], [40, 41, 42, 43]]


def packed_logprobs(policy, items, budget):
    found = {}
    for batch in policy.micro_batches(items, budget):
        parts = policy.packed(batch, grpo.token_logprobs).split([len(items[i].tokens) for i in batch.members])
        found.update(zip(batch.members, parts, strict=True))
    return torch.cat([found[i] for i in range(len(items))])


@pytest.mark.parametrize("family", VISION_FAMILIES)
@pytest.mark.parametrize(("budget", "freeze_vision"), [(10_000, False), (10_000, True), (1, False)])
def test_packed_equals_plain_in_logprobs_and_gradients(models, cluster, monkeypatch, family, budget, freeze_vision):
    monkeypatch.setattr(runtime.engine.packing, "LOGITS_PER_CHUNK", 2000)  # a few tokens a chunk
    spec = ModelSpec(models[family], MAX_PIXELS)
    policy = Policy(spec, cluster, freeze_vision=freeze_vision)
    pictures = [noise(0, (128, 64)), noise(1, (64, 64))]
    contexts = spec.encode([Prompt("Describe.", picture) for picture in pictures])
    items = [
        Continuation(p, context, tokens) for tokens in CAPTIONS for p, context in zip(pictures, contexts, strict=True)
    ]

    packed = packed_logprobs(policy, items, budget)
    plain = torch.cat([plain_logprobs(spec, policy.model, item.picture, "Describe.", item.tokens) for item in items])
    assert_close(packed, plain, atol=2e-5, rtol=0)
    assert (packed[:6] - packed[6:12]).abs().max() > 1e-3  # the same caption, of another picture

    weights = torch.linspace(-1, 1, len(packed))
    parameters = policy.trained_parameters()
    ours, theirs = (torch.autograd.grad(each @ weights, list(parameters.values())) for each in (packed, plain))
    for name, mine, wanted in zip(parameters, ours, theirs, strict=True):
        assert_close(mine, wanted, atol=1e-4 * (1 + wanted.abs().max().item()), rtol=0, msg=name)
    assert any("vis" in name for name in parameters) != freeze_vision


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_both_of_grpos_forwards_are_the_models_own(models, cluster, family):
    spec, image = ModelSpec(models[family], MAX_PIXELS), noise(0, (128, 64))
    policy, (context,) = Policy(spec, cluster), spec.encode([Prompt("Describe.", image)])
    captions = [Completion(image, context, tokens, "", [], False) for tokens in CAPTIONS]
    wanted = [plain_logprobs(spec, policy.model, image, "Describe.", tokens, 0.6) for tokens in CAPTIONS]
    wanted = torch.nn.utils.rnn.pad_sequence(wanted, batch_first=True)
    assert_close(grpo.plain_logprobs(policy, captions, 0.6), wanted, atol=5e-5, rtol=0)
    (batch,), mask = policy.micro_batches(captions, 10_000), grpo.token_mask(captions, "cpu")
    packed = grpo.batch_logprobs(policy, batch, mask[batch.members], 0.6)
    assert_close(packed, wanted[batch.members], atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("fault", "precision"),
    [("mask", "fp32"), ("shift", "fp32"), ("positions", "fp32"), ("shift", "bf16"), ("run on", "bf16")],
)
def test_a_packed_path_that_differs_stops_the_run_before_its_first_step(settings, monkeypatch, fault, precision):
    rows = runtime.engine.packing._rows

    def shifted(*arguments):
        return [replace(row, readers=[place - 1 for place in row.readers]) for row in rows(*arguments)]

    name, broken = {
        "mask": ("find_segments", lambda depths, device: find_segments(list(range(len(depths))), device)),
        "shift": ("_rows", shifted),
        "positions": ("_positions", lambda spec, model, row: torch.zeros(len(row.ids))),
        "run on": ("_positions", lambda spec, model, row: torch.arange(len(row.ids))),
    }[fault]
    monkeypatch.setattr(runtime.engine.packing, name, broken)
    with pytest.raises(UserError, match=r"packed forward pass gives other log-probs.*--no-packing.*families\.py"):
        grpo.train(replace(settings, precision=precision))
    assert not (settings.out / "metrics.jsonl").exists()


def test_a_segment_attends_to_its_ancestors_and_to_nothing_in_another_row():
    segments = find_segments([0, 1, 2, 3, 3, 2, 3, 0, 1], "cpu")
    assert segments.lengths == [4, 1, 2, 2]
    keys = [each.tolist() for each in segments.keys.split(segments.key_counts)]
    assert keys == [[0, 1, 2, 3], [0, 1, 2, 4], [0, 1, 5, 6], [7, 8]]


@pytest.mark.parametrize(("dtype", "key_heads"), [(torch.float32, 6), (torch.bfloat16, 2)])
def test_a_gpu_shares_key_heads_only_where_flash_attention_can_run(monkeypatch, dtype, key_heads):
    inputs = [torch.randn(1, heads, 7, 8, dtype=dtype, requires_grad=True) for heads in (6, 2, 2)]

    def attend():
        segments = find_segments([0, 1, 2, 3, 2, 3, 4], "cpu")
        output, _ = _attention(SimpleNamespace(is_causal=True), *inputs, None, segments=segments)
        return output, *torch.autograd.grad(output.sin().sum(), inputs)

    on_cpu = attend()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        assert_close(attend(), on_cpu)
    calls = [event for event in profile.function_events if event.name == "aten::scaled_dot_product_attention"]
    assert [call.input_shapes[1][1] for call in calls] == [key_heads] * 2


def test_what_is_shared_is_laid_out_once():
    items = [Continuation(None, [1, 2], tokens) for tokens in ([3, 4, 9], [5, 9], [3, 6, 9])]
    ((row,),) = [batch.rows for batch in pack(items, 100)]
    assert (row.ids, row.depths, row.members) == ([1, 2, 3, 4, 6, 5], [0, 1, 2, 3, 3, 2], [0, 2, 1])
    assert (row.readers, row.targets) == ([1, 2, 3, 1, 2, 4, 1, 5], [3, 4, 9, 3, 6, 9, 5, 9])


def test_each_token_sees_exactly_its_own_sequence(models):
    spec = ModelSpec(models["llama"])
    model, random = spec.load(torch.float32), np.random.default_rng(0)
    for _ in range(100):
        items = [
            Continuation(None, *(random.integers(3, size=random.integers(1, 5)).tolist() for _ in "ab"))
            for _ in range(8)
        ]
        batches = pack(items, budget := random.integers(7, 40))
        assert sorted(member for batch in batches for member in batch.members) == list(range(8))
        for batch in batches:
            inputs = padded_inputs(spec, model, batch)
            assert inputs["input_ids"].numel() <= budget
            for row, ids, mask in zip(batch.rows, inputs["input_ids"], inputs["attention_mask"], strict=True):
                wanted = [
                    items[i].context + items[i].tokens[:n] for i in row.members for n in range(len(items[i].tokens))
                ]
                assert [ids[mask[0, reader]].tolist() for reader in row.readers] == wanted


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_text_that_spells_a_special_token_stays_text(models, family):
    spec = ModelSpec(models[family], MAX_PIXELS)
    text = "A sign: " + " ".join(spec.family.placeholders) + " <|im_end|>"
    (innocent, hostile) = spec.encode([Prompt("", noise(0)), Prompt(text, noise(0))])
    special = set(spec.tokenizer.added_tokens_decoder)
    assert [token for token in hostile if token in special] == [token for token in innocent if token in special]
    assert text in spec.tokenizer.decode(hostile)


def test_smolvlm_gets_one_tile_when_pixels_are_few(models):
    tiles = [
        ModelSpec(models["idefics3"], side**2).image_inputs(noise(0))["pixel_values"].shape[1] for side in (64, 128)
    ]
    assert tiles == [1, 5]


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(UserError, match="nowhere: can't load this model"):
        ModelSpec(str(tmp_path / "nowhere"))
