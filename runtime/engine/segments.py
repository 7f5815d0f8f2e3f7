"""Attention over packed rows without a mask, so that a GPU uses flash attention.

A segment is the stretch of a row that one sequence adds to it: the first holds the prompt and a caption, and each later
one another caption. Its tokens attend to their ancestors in earlier segments and, causally, to each other. A dense mask
would have attention compute every pair of a row's tokens, and then throw most of them away.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runtime.engine.cpu import quick_attention


@dataclass(frozen=True)
class Segments:
    lengths: list[int]  # of each segment in turn
    keys: Tensor  # for each in turn: the places of its ancestors, and then its own
    key_counts: list[int]


def find_segments(depths: list[int], device: torch.device) -> Segments:
    """`depths` give each token's index in its own sequence, for any number of rows laid end to end."""
    lengths, keys, key_counts = [], [], []
    path: list[int] = []  # the places of the current token's ancestors, and its own
    start = 0
    for place, depth in enumerate(depths):
        path[depth:] = [place]
        if place + 1 == len(depths) or depths[place + 1] != depth + 1:
            lengths.append(place + 1 - start)
            keys += path
            key_counts.append(len(path))
            start = place + 1
    return Segments(lengths, torch.tensor(keys).to(device), key_counts)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """`[1, heads, tokens, width]` each, to `[1, tokens, heads, width]`."""
    from torch.nn.attention.bias import causal_lower_right
    from transformers import AttentionInterface

    segments = options.get("segments")
    if segments is None or not module.is_causal:  # the vision tower gets the same keywords
        is_causal = options.get("is_causal") or getattr(module, "is_causal", True)
        if (output := quick_attention(query, key, value, attention_mask, is_causal, options)) is not None:
            return output.transpose(1, 2).contiguous(), None
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    if value.is_cuda and value.dtype == torch.float32:
        # Flash attention lacks fp32. Before torch 2.14, shared heads then need a kernel that keeps every pair's score.
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    queries = query.to(value.dtype).split(segments.lengths, dim=2)
    keys = key.to(value.dtype).index_select(2, segments.keys).split(segments.key_counts, dim=2)
    values = value.index_select(2, segments.keys).split(segments.key_counts, dim=2)
    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        causal = causal_lower_right(q.shape[2], k.shape[2])  # the last query sees all the keys
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, causal, scale=options.get("scaling"), enable_gqa=True
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


def attention_by_segments() -> str:
    """The name to give as `attn_implementation`. A forward that is given no segments then uses plain SDPA."""
    from transformers import AttentionInterface, AttentionMaskInterface

    name = "cccaption_segments"
    AttentionInterface.register(name, _attention)
    AttentionMaskInterface.register(name, AttentionMaskInterface()["sdpa"])
    return name
