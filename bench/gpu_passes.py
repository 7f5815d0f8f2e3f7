"""The part of gpu_check.py that needs no engine: the trainer's forward and backward pass, and the memory it takes."""

import copy
import gc
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image
from torch import Tensor, nn

import grpo
from bench.step_time import forward_flops
from runtime.cluster import Cluster
from runtime.cluster.memory import GIB, trainer_bytes
from runtime.cluster.policy import Policy
from runtime.data.images import Picture
from runtime.engine.features import pixel_inputs
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.packing import Continuation, next_logits, pack, packed_forward
from runtime.seeds import random_stream
from studies.random_models import save_random_model

_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}  # dense bf16
_GROUP = grpo.Settings.group_size


def noise(side: int, seed: int) -> Image.Image:
    return Image.fromarray(random_stream(seed).integers(256, size=(side, side, 3), dtype="uint8"))


def _random_group(spec: ModelSpec, side: int, caption_tokens: int) -> list[Continuation]:
    """Captions that differ from their first token on, and are sorted, which is the order that packing gives them."""
    picture = Picture(noise(side, 0))
    (context,) = spec.encode([Prompt(grpo.Settings.prompt, picture)])
    captions = random_stream(0).integers(256, size=(_GROUP, caption_tokens - 1)).tolist()
    return [Continuation(picture, context, [first, *tokens]) for first, tokens in enumerate(captions)]


def compare_passes(
    folder: Path, sizes: dict[str, Any], side: int, caption_tokens: int, peak_tflops: float | None
) -> dict[str, Any]:
    """Build the model, then run one group forward and backward in bf16: packed and plain."""
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    torch.backends.cuda.enable_cudnn_sdp(False)  # as `Cluster` does in a real run
    with device:
        save_random_model(folder, dtype=torch.bfloat16, **sizes)
    spec = ModelSpec(str(folder), side**2)
    model: Any = spec.load(torch.bfloat16).to(device)
    group: list[Any] = _random_group(spec, side, caption_tokens)
    (batch,), context = pack(group, 10**6), group[0].context
    pixels = pixel_inputs(spec, [group[0].picture], device)
    weights = torch.linspace(-1, 2, _GROUP, device=device)[:, None] / caption_tokens

    def packed() -> Tensor:
        logp = packed_forward(spec, model, batch, grpo.token_logprobs, False, by_segments=True).view(_GROUP, -1)
        (logp * weights).sum().backward()
        return logp.detach()

    def plain() -> Tensor:
        rows = []
        for caption, weight in zip(group, weights, strict=True):
            ids = torch.tensor([context + caption.tokens], device=device)
            kinds = (ids == spec.config.image_token_id).int()
            hidden = model.base_model(input_ids=ids, mm_token_type_ids=kinds, use_cache=False, **pixels)[0][0]
            logp = grpo.token_logprobs(next_logits(spec, model, hidden[len(context) - 1 : -1]), ids[0, len(context) :])
            (logp * weight).sum().backward()
            rows.append(logp.detach())
        return torch.stack(rows)

    def measure(run: Callable[[], Tensor]) -> tuple[Tensor, list[Tensor], dict[str, Any]]:
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        seconds = []
        for _ in range(4):  # the first warms up
            model.zero_grad()
            start = time.perf_counter()
            logp = run().cpu()  # which waits for the GPU
            seconds.append(time.perf_counter() - start)
        peak = round(torch.cuda.max_memory_allocated() / GIB, 1) if on_gpu else None
        gradient = [each.grad.cpu() for each in model.parameters()]
        return logp, gradient, {"seconds": sum(seconds[1:]) / 3, "peak_gib": peak}

    (logp, gradient, ours), (plain_logp, plain_gradient, theirs) = measure(packed), measure(plain)
    model.zero_grad()  # on a CPU, `plain_gradient` holds these very tensors
    with torch.autograd.profiler.profile() as profile:
        packed()
    kernels = [event.name for event in profile.function_events or [] if "_scaled_dot_product_" in event.name]
    name = torch.cuda.get_device_name() if on_gpu else "CPU"
    peak_tflops = peak_tflops or next((peak for card, peak in _PEAK_TFLOPS.items() if card in name), None)
    flops = 3 * sum(forward_flops(model, (side // 32) ** 2, len(context), _GROUP, caption_tokens))
    tflops = flops / ours["seconds"] / 1e12
    return {
        "device": name,
        "parameters": model.num_parameters(),
        "logprob_difference": (logp - plain_logp).abs().mean().item(),
        "gradient_difference": _difference(gradient, plain_gradient),
        "packed": ours,
        "plain": theirs,
        "speedup": theirs["seconds"] / ours["seconds"],
        "model_tflops": tflops,
        "model_flop_utilisation": tflops / peak_tflops if peak_tflops else None,
        "attention_kernels": {kernel: kernels.count(kernel) for kernel in sorted(set(kernels))},
        "later_segments": (_GROUP - 1) * spec.text_config.num_hidden_layers,
        "patch_embedding_difference": _compare_patch_embedding(model.model.visual, pixels["pixel_values"]),
        "vision_layer_waits": _count_waits(model.model.visual, packed) if on_gpu else None,
    }


def _difference(ours: list[Tensor], theirs: list[Tensor]) -> float:
    """As a share of the norm."""
    squares = sum((a.float().cpu() - b.float()).square().sum().item() for a, b in zip(ours, theirs, strict=True))
    return math.sqrt(squares / sum(each.float().square().sum().item() for each in theirs))


def _compare_patch_embedding(tower: Any, pixels: Tensor) -> float:
    """Values and the weight's gradient, against the convolution in fp32 on the CPU."""
    tower.zero_grad()
    convolution = copy.deepcopy(tower.patch_embed).cpu().float()
    convolution.proj.__class__ = nn.Conv3d
    results = []
    for embed in (tower.patch_embed, convolution):
        values = embed(pixels.to(embed.proj.weight.device))
        values.float().square().sum().backward()
        results.append((values.detach(), embed.proj.weight.grad))
    return max(_difference([ours], [theirs]) for ours, theirs in zip(*results, strict=True))


def _count_waits(tower: Any, run: Callable[[], Tensor]) -> int:
    """How often the host waits for the GPU between the tower's first layer and its last."""
    tower.blocks[0].register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("warn"))
    tower.blocks[-1].register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return sum("called a synchronizing" in str(each.message) for each in caught)


def measure_trainer(s: grpo.Settings, side: int, caption_tokens: int) -> dict[str, dict[str, float]]:
    """The planned and the measured GiB of a trainer in bf16, whose passes hold one group."""
    spec, cluster = ModelSpec(s.policy, side**2), Cluster()
    with mock.patch.object(cluster, "size", 2):  # so that a lone CPU rank uses FSDP, as a GPU does
        fsdp = grpo.fsdp_plugin(cluster, torch.bfloat16, s.activation_checkpointing)
        policy = Policy(spec, cluster, torch.bfloat16, fsdp, freeze_vision=s.freeze_vision, lora_rank=s.lora_rank)
        fsdp = grpo.fsdp_plugin(cluster, torch.bfloat16)
        reference = None if s.lora_rank else Policy(spec, cluster, torch.bfloat16, fsdp, trainable=False)
    (batch,) = policy.micro_batches(_random_group(spec, side, caption_tokens), 10**6)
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
    counts = {"planned": asdict(trainer_bytes(s, 1)), "measured": measured}
    return {kind: {part: count / GIB for part, count in parts.items()} for kind, parts in counts.items()}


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
