"""This node's GPUs, and so the engine to use. Importing this doesn't load torch."""

import importlib.util
import os
from collections.abc import Sequence

from runtime.errors import UserError


def visible_gpus() -> list[str]:
    import torch

    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def choose_engine(named: str | None) -> str:
    return named or ("vllm" if visible_gpus() else "transformers")


def require_engine(engine: str) -> None:
    if engine == "vllm" and not importlib.util.find_spec("vllm"):
        raise UserError("vLLM isn't installed: install this project's `vllm` extra, or use --engine transformers")


def count_ranks(named: int | None) -> int:
    """By default one for each visible GPU."""
    gpus = len(visible_gpus())
    if 0 < gpus < (named or 0):
        raise UserError(f"--processes {named} is more than the {gpus} visible GPUs")
    return named or max(1, gpus)


def require_gpu(engine: str | None, large_models: Sequence[str], model: str) -> None:
    """Refuse a default that would download gigabytes and then crawl. Naming an engine overrides this."""
    if model in large_models and not engine and not visible_gpus():
        raise UserError(
            f"{model} needs a GPU, and this machine has none. Use --preset small, or name another model or an "
            "endpoint (NAME@URL). To run it on the CPU all the same, add --engine transformers"
        )
