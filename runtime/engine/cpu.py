"""Speed on a CPU. The linear layers use two private oneDNN operators, and fall back to public PyTorch."""

import ctypes
import functools
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def has_bf16() -> bool:
    """Whether this is an x86 CPU with bf16 instructions. No other kind has been timed."""
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def quick_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, options: dict[str, Any]
) -> Tensor | None:
    """Two cases in which PyTorch's bf16 kernel is slow, or else None. All are `[rows, heads, tokens, width]`."""
    if not value.is_cpu or value.dtype != torch.bfloat16 or torch.is_grad_enabled():
        return None
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if query.shape[2] == 1:  # decoding: the heads that share a key head go in as if they were its tokens
        folded = query.reshape(*key.shape[:2], -1, query.shape[-1])
        return nn.functional.scaled_dot_product_attention(folded, key, value, mask, scale=scale).reshape(query.shape)
    if mask is None and not is_causal and query.shape == key.shape:  # a vision tower: one head's scores fit the cache
        heads = zip((query * scale).flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), strict=True)
        return torch.stack([(q @ k.T).softmax(-1) @ v for q, k, v in heads]).view(query.shape)
    return None


def keep_freed_memory() -> None:
    """glibc hands each large tensor's memory back to the system, so that every step pays for fresh pages again."""
    # In bf16, PyTorch and oneDNN would each keep a kernel for the last 1,024 shapes, which come to gigabytes.
    for cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "64")
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def _product(weight: Tensor, rows: int | None = None) -> Callable[[Tensor, Tensor | None], Tensor]:
    """(x, bias) ↦ x·weightᵀ + bias, with no gradient. Given x's `rows`, the weight is laid out once for many calls."""
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows) if rows else weight
        linear = torch.ops.mkldnn._linear_pointwise.default
        linear(weight.new_zeros(1, 1), weight.new_zeros(1, 1), None, "none", [], "")
    except (AttributeError, RuntimeError, TypeError):  # this PyTorch, or this CPU, lacks them
        return lambda x, bias: nn.functional.linear(x, weight, bias)
    return lambda x, bias: linear(x, packed, bias, "none", [], "")


@contextmanager
def prepacked(model: Any, rows: int, dtype: torch.dtype) -> Iterator[None]:
    """Lay the weights out once, in `dtype`, for a whole decoding loop over `rows` sequences.

    With so few rows, the usual kernel spends half of its time laying them out again for every token.
    """

    def forward(product: Callable[[Tensor, None], Tensor], x: Tensor) -> Tensor:
        return product(x.to(dtype), None)

    layers: list[Any] = []
    if model.device.type == "cpu" and torch.backends.mkl.is_available():
        layers = [each for each in model.get_decoder().modules() if type(each) is nn.Linear]
        layers = [each for each in {*layers, model.get_output_embeddings()} if each.bias is None]
    usual = [layer.forward for layer in layers]
    try:
        for layer in layers:
            layer.forward = functools.partial(forward, _product(layer.weight.to(dtype), rows))
        yield
    finally:
        for layer, own in zip(layers, usual, strict=True):
            layer.forward = own


def avoid_mkl(model: Any) -> None:
    """On AMD's CPUs with AVX-512, PyTorch's fp32 matrix product (MKL) takes twice as long as oneDNN's. Use that there.

    Without AVX-512 the two are level, and oneDNN's backward pass is slower.
    """

    def forward(layer: nn.Linear, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.float32 and x.numel() and not torch.is_autocast_enabled("cpu"):
            return _Linear.apply(x.reshape(-1, x.shape[-1]), layer.weight, layer.bias).view(*x.shape[:-1], -1)
        return nn.functional.linear(x, layer.weight, layer.bias)

    cpu = torch.cpu.get_capabilities()
    if "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f") and not torch.cuda.is_available():
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.weight.numel() >= 2**16:  # for a small one, the call costs more
                vars(layer)["forward"] = functools.partial(forward, layer)


class _Linear(torch.autograd.Function):
    """For a matrix `x`. With more dimensions the result would be a view, which autograd wouldn't let be changed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _product(weight)(x, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            _product(weight.T)(gradient, None) if wants_x else None,
            _product(x.T)(gradient.T, None) if wants_weight else None,
            gradient.sum(0) if wants_bias else None,
        )
