"""Compare the memory plan's count for the trainer with what real updates allocate, on a CPU or a GPU."""

import gc
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that it also runs as a file

import grpo
from runtime.cluster import Cluster
from runtime.cluster.footprint import trainer_bytes
from runtime.cluster.policy import Policy
from runtime.data.images import Picture
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.packing import Continuation
from runtime.seeds import random_stream
from runtime.settings import cli
from studies.random_models import save_random_model

WAYS: dict[str, dict[str, Any]] = {
    "full": {},
    "frozen vision": {"freeze_vision": True},
    "LoRA": {"lora_rank": 16},
    "full, checkpointed": {"activation_checkpointing": True},
    "LoRA, frozen vision, checkpointed": {"lora_rank": 16, "freeze_vision": True, "activation_checkpointing": True},
}

# Qwen3-VL-2B's proportions, at a quarter of its width and depth.
_TEXT = {"vocab_size": 37984, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 7}
_TEXT |= {"num_attention_heads": 16, "num_key_value_heads": 8}
_VISION = {"depth": 6, "hidden_size": 256, "intermediate_size": 1024, "num_heads": 4, "out_hidden_size": 512}


def noise(side: int, seed: int) -> Image.Image:
    return Image.fromarray(random_stream(seed).integers(256, size=(side, side, 3), dtype="uint8"))


def random_group(spec: ModelSpec, side: int, caption_tokens: int) -> list[Continuation]:
    """Captions that differ from their first token on, and are sorted, which is the order that packing gives them."""
    picture = Picture(noise(side, 0))
    (context,) = spec.encode([Prompt(grpo.Settings.prompt, picture)])
    captions = random_stream(0).integers(256, size=(grpo.Settings.group_size, caption_tokens - 1)).tolist()
    return [Continuation(picture, context, [first, *tokens]) for first, tokens in enumerate(captions)]


def measure_trainer(s: grpo.Settings, cluster: Cluster, side: int, caption_tokens: int) -> dict[str, dict[str, int]]:
    """The planned and the measured bytes of a trainer in bf16, whose passes hold one group."""
    spec = ModelSpec(s.policy, side**2)
    options = {name: getattr(s, name) for name in ("freeze_vision", "lora_rank")}
    with mock.patch.object(cluster, "size", 2):  # so that a lone CPU rank uses FSDP, as a GPU does
        policy = Policy(
            spec,
            cluster,
            torch.bfloat16,
            grpo.fsdp_plugin(cluster, torch.bfloat16, s.activation_checkpointing),
            **options,
        )
        fsdp = grpo.fsdp_plugin(cluster, torch.bfloat16)
        reference = None if s.lora_rank else Policy(spec, cluster, torch.bfloat16, fsdp, trainable=False)
    (batch,) = policy.micro_batches(random_group(spec, side, caption_tokens), 10**6)
    trained = list(policy.trained_parameters().values())
    optimizer = torch.optim.AdamW(trained, s.lr, fused=True)

    def one_pass() -> None:
        policy.packed(batch, lambda logits, tokens: grpo.logprobs_and_entropy(logits, tokens, 1.0)).mean().backward()

    one_pass()
    optimizer.step()  # the gradient stays, as it does between the passes of an update
    moments = [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    measured = {
        "weights": _bytes([*policy.model.parameters(), *(reference.model.parameters() if reference else [])]),
        "optimizer": _bytes([*moments, *(each.grad for each in trained)]),
        "activations": _peak_bytes(one_pass),
    }
    s = replace(s, max_pixels=side**2, max_new_tokens=caption_tokens, micro_batch_tokens=len(batch.rows[0].ids))
    return {"planned": asdict(trainer_bytes(s, 1)), "measured": measured}


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.to_local().nbytes for tensor in tensors if tensor is not None)


def _peak_bytes(work: Callable[[], None]) -> int:
    """The most that PyTorch's allocator holds during `work`, beyond what it held before."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    results: Any = profile.kineto_results
    events = sorted((each for each in results.events() if each.name() == "[memory]"), key=lambda each: each.start_ns())
    return max(itertools.accumulate(each.nbytes() for each in events))


def main(model: str | None = None, side: int = 512, caption_tokens: int = 128) -> None:
    """Print a line of JSON for each way to train, with the plan's relative errors.

    Args:
        model: by default a random Qwen3-VL of 50M parameters.
        side: of the square image, in pixels.
        caption_tokens: of each of the group's five captions.
    """
    cluster = Cluster()
    with tempfile.TemporaryDirectory() as folder:
        model = model or save_random_model(Path(folder), "qwen3_vl", text=_TEXT, vision=_VISION)
        for way, changes in WAYS.items():
            result = measure_trainer(grpo.Settings(policy=model, **changes), cluster, side, caption_tokens)
            errors = {part: round(result["planned"][part] / size - 1, 3) for part, size in result["measured"].items()}
            print(json.dumps({"way": way, **result, "error": errors}), flush=True)


if __name__ == "__main__":
    cli(main)
