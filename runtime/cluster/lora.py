"""Low-rank adapters, through peft: adding them, turning them off, merging them and saving them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runtime.seeds import derive_seed

_ALPHA = 32  # an adapter is scaled by this over its rank, so that one learning rate suits all ranks


def add_adapters(model: Any, rank: int, seed: int, revision: str | None) -> Any:
    """Put an fp32 adapter on each trainable linear layer but the output head, and freeze the model."""
    import peft

    layers = [(name, each) for name, each in model.named_modules() if type(each) is nn.Linear]
    names = [name for name, each in layers if each.weight.requires_grad and each is not model.get_output_embeddings()]
    config = peft.LoraConfig(
        r=rank, lora_alpha=_ALPHA, target_modules=names, base_model_name_or_path=model.name_or_path, revision=revision
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "adapters"))
        peft.inject_adapter_in_model(config, model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return config


@contextmanager
def adapters_off(model: Any) -> Iterator[None]:
    """By their scale. peft's own switch changes which parameters need a gradient, and FSDP has fixed that."""
    layers = [layer for layer in model.modules() if hasattr(layer, "lora_A")]
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)


def merged(name: str, base: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """W + scale·B·A as a new tensor in `dtype`, summed in fp32.

    A bf16 base lies exactly on bf16's grid, so rounding to the nearest would undo every change under half a step of it,
    which is most of them. Each value therefore rounds up or down at random, and is right on average.
    """
    exact = torch.addmm(base.float(), b.float(), a.float(), alpha=_ALPHA / len(a))
    if dtype != torch.bfloat16:
        return exact.to(dtype)
    random = torch.Generator(exact.device).manual_seed(derive_seed(name))  # alike on all ranks, and after a resume
    noise = torch.randint(2**16, exact.shape, generator=random, dtype=torch.int32, device=exact.device)
    return ((exact.view(torch.int32) + noise) & -(2**16)).view(torch.float32).bfloat16()  # bf16 is fp32's upper half
