"""Estimate a step of the paper's run from operation counts and assumed rates. It needs no GPU, and measures nothing."""

import json
import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that it also runs as a file

import grpo
from runtime.cluster.footprint import cache_bytes_per_token, skeleton
from runtime.cluster.placement import plan_cards
from runtime.settings import cli

_RANKS, _IMAGE, _PROMPT = 8, 1024, 1040  # the last two in tokens
_QUESTION = 70  # tokens that a judge reads of a query or a sub-caption, with their instructions
_STEPS = 20 * math.ceil(44077 / 512)


@dataclass(frozen=True)
class Assumptions:
    """The rates are assumed for an H100 SXM, and none was measured."""

    caption_tokens: int = 500
    peak_tflops: float = 989  # the card's, dense in bf16
    matmul_tflops: float = 600
    attention_tflops: float = 300
    memory_tb_per_second: float = 2.4  # for the other operations, and for decoding
    prefill_tflops: float = 350  # vLLM's, everything included
    decoding_step_ms: float = 1.5  # the host's part
    request_ms: float = 0.5  # the same, for each request
    imbalance: float = 1.1  # the slowest rank's work over the mean
    sync_seconds: float = 1


def forward_flops(model: Any, image: int, prompt: int, captions: int, length: int) -> tuple[float, float]:
    """Of a Qwen3-VL's matrix products and of its attention, for one group. Masked pairs count for nothing."""
    text, vision, tower = model.config.text_config, model.config.vision_config, model.model.visual
    patches, scored = image * vision.spatial_merge_size**2, captions * length
    parts = [(tower.blocks, patches), (tower.merger, image), (tower.deepstack_merger_list, image)]
    parts += [(model.model.language_model.layers, prompt + scored), (model.lm_head, scored)]
    pairs = prompt**2 / 2 + scored * (prompt + length / 2)
    attention = text.num_hidden_layers * text.num_attention_heads * text.head_dim * pairs
    attention += vision.depth * vision.hidden_size * patches**2
    return 2 * sum(count * _size(part) for part, count in parts), 4 * attention


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


class _Traffic(TorchDispatchMode):
    """Counts the bytes that are read and written by all operations but matrix products."""

    total = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if not (operation.is_view or operation.__name__.split(".")[0] in ("mm", "addmm", "_unsafe_view")):
            self.total += sum(each.nbytes for each in tree_leaves((args, result)) if isinstance(each, Tensor))
        return result


def _no_attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any) -> tuple[Tensor, None]:
    """Attention is counted apart. This stands for the copies around it, and gives all three a gradient."""
    return (query + (key + value)[:, :1]).transpose(1, 2), None


def _traffic(model: Any, tokens: int, scored: int) -> tuple[int, int]:
    """The bytes of one group's forward pass and of its backward pass, from a layer of each kind on the meta device."""
    AttentionInterface.register("none", _no_attention)
    text, vision, patches = model.config.text_config, model.config.vision_config, 4 * _IMAGE
    text._attn_implementation = vision._attn_implementation = "none"

    def values(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)

    def layer() -> Tensor:
        angles = (values(1, tokens, text.head_dim).detach(),) * 2
        return model.model.language_model.layers[0](values(1, tokens, text.hidden_size), angles)

    def block() -> Tensor:
        angles = (values(patches, vision.hidden_size // vision.num_heads).detach().float(),) * 2
        ends = torch.tensor([0, patches])
        return model.model.visual.blocks[0](values(patches, vision.hidden_size), ends, position_embeddings=angles)

    def readout() -> Tensor:
        return grpo.token_logprobs(values(scored, text.vocab_size), values(scored).detach().long())

    forward = backward = 0
    for run, count in ((layer, text.num_hidden_layers), (block, vision.depth), (readout, 1)):
        with _Traffic() as there:
            output = run()
        with _Traffic() as back:
            output.backward(output)
        forward, backward = forward + count * there.total, backward + count * back.total
    return forward, backward


def estimate(a: Assumptions) -> dict[str, Any]:
    s, length, bandwidth = grpo.PRESETS["paper"], a.caption_tokens, a.memory_tb_per_second * 1e12
    model, judge = skeleton(s.policy).bfloat16(), skeleton(s.completeness_judge).model.language_model.layers
    images, scored = s.images_per_step // _RANKS, s.group_size * length
    captions = images * s.group_size

    # A group goes forward for π_ref, for π, and for π_old after the first update. Backward costs two forwards.
    forwards = 3 - s.images_per_update / s.images_per_step
    matmul, attention = (images * (forwards + 2) * each for each in forward_flops(model, _IMAGE, _PROMPT, 5, length))
    there, back = _traffic(model, _PROMPT + scored, scored)
    moved = images * (forwards * there + back)
    update = matmul / a.matmul_tflops / 1e12 + attention / a.attention_tflops / 1e12 + moved / bandwidth

    # Each token reads its whole context's keys and values. Each step reads the weights, for as many groups as fit.
    prefill = images * sum(forward_flops(model, _IMAGE, _PROMPT, 0, 0))
    plan = plan_cards(replace(s, plan=f"{_RANKS}x80"), grpo.PRESETS)
    cache = plan.engines["policy",].cache_tokens
    steps = max(1, images * (_PROMPT + scored) / cache) * length + s.max_new_tokens - length
    read = captions * length * (_PROMPT + length / 2) * cache_bytes_per_token(s.policy, s)
    read += steps * 2 * _size(model.model.language_model)
    rollout = prefill / a.prefill_tflops / 1e12 + read / bandwidth + steps * a.decoding_step_ms / 1000

    judging = prefill + 2 * captions * s.max_sub_captions * _QUESTION * _size(model.model.language_model.layers)
    judging += 2 * captions * (length + s.queries_per_image * _QUESTION) * _size(judge)
    requests = captions * (s.queries_per_image + s.max_sub_captions)
    judges = judging / a.prefill_tflops / 1e12 + requests * a.request_ms / 1000

    seconds = {"rollout": rollout, "judge": judges, "update": update * a.imbalance, "sync": a.sync_seconds}
    return {
        "update_pflop": {"matmul": matmul / 1e15, "attention": attention / 1e15},
        "update_other_tb": moved / 1e12,
        "decoding": {"steps": steps, "tb": read / 1e12},
        "prefill_pflop": {"rollout": prefill / 1e15, "judge": judging / 1e15},
        "seconds": seconds | {"step": sum(seconds.values())},
        "update_utilisation": (matmul + attention) / seconds["update"] / a.peak_tflops / 1e12,
        "hours": _STEPS * sum(seconds.values()) / 3600,
    }


if __name__ == "__main__":
    print(json.dumps(estimate(cli(Assumptions, description=__doc__)), indent=2))
