"""Estimate a step of the paper's run from operation counts and assumed rates. It needs no GPU, and measures nothing."""

import json
import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that it also runs as a file

import grpo
from runtime.cluster.memory import cache_bytes_per_token, skeleton
from runtime.cluster.placement import plan_cards
from runtime.settings import cli

_RANKS, _IMAGE, _PROMPT = 8, 1024, 1040  # the last two in tokens
_QUESTION = 70  # tokens that a judge reads of a query or a sub-caption, with their instructions
_STEPS = 20 * math.ceil(44077 / 512)


@dataclass(frozen=True)
class Assumptions:
    """The rates are assumed for an H100 SXM, and none was measured."""

    caption_tokens: int = 500
    update_tflops: float = 275  # of the trainer's passes, everything included; gpu_check.py measures it as model_tflops
    memory_tb_per_second: float = 2.4  # which limits decoding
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


def estimate(a: Assumptions) -> dict[str, Any]:
    s, length, bandwidth = grpo.PRESETS["paper"], a.caption_tokens, a.memory_tb_per_second * 1e12
    model, judge = skeleton(s.policy), skeleton(s.completeness_judge).model.language_model.layers
    images, scored = s.images_per_step // _RANKS, s.group_size * length
    captions = images * s.group_size

    # A group goes forward for π_ref, for π, and for π_old after the first update. Backward costs two forwards.
    forwards = 3 - s.images_per_update / s.images_per_step
    training = images * (forwards + 2) * sum(forward_flops(model, _IMAGE, _PROMPT, s.group_size, length))
    update = training / a.update_tflops / 1e12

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
        "update_pflop": training / 1e15,
        "decoding": {"steps": steps, "tb": read / 1e12},
        "prefill_pflop": {"rollout": prefill / 1e15, "judge": judging / 1e15},
        "seconds": seconds | {"step": sum(seconds.values())},
        "hours": _STEPS * sum(seconds.values()) / 3600,
    }


if __name__ == "__main__":
    print(json.dumps(estimate(cli(Assumptions, description=__doc__)), indent=2))
