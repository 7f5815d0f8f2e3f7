"""Check on one GPU, with no download, that a node will train: run this before renting one."""

import copy
import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that it also runs as a file

import grpo
from bench.gpu_engines import SMALL_CARD_BYTES, spare_gib, start_evaluation, train_lora
from bench.isolation import in_own_process
from bench.memory import measure_trainer, noise, random_group
from bench.step_time import forward_flops
from runtime.cluster import Cluster
from runtime.cluster.footprint import DIMENSIONS
from runtime.cluster.memory import GIB
from runtime.engine.models import ModelSpec
from runtime.engine.packing import next_logits, pack, packed_forward, pixel_inputs
from runtime.files import read_lines, write_lines
from runtime.settings import cli, flag
from studies.random_models import save_random_model

_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}  # dense bf16
_GROUP, _IMAGES = grpo.Settings.group_size, 4
_POLICY = DIMENSIONS[grpo.Settings.policy]


@dataclass(frozen=True)
class _Size:
    model: dict[str, Any]
    side: int  # of the image; 32 pixels make a token
    caption_tokens: int
    sampled_tokens: int  # in the steps that train all weights


_SIZES = {
    "full": _Size({"text": _POLICY["text_config"], "vision": _POLICY["vision_config"]}, 1024, 512, 64),
    "small": _Size({"text": {"vocab_size": 512, "intermediate_size": 2048, "initializer_range": 0.1}}, 128, 16, 8),
}


def _compare_passes(folder: Path, size: _Size, peak_tflops: float | None) -> dict[str, Any]:
    """Build the model, then run one group forward and backward in bf16: packed and plain."""
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    torch.backends.cuda.enable_cudnn_sdp(False)  # as `Cluster` does in a real run
    with device:
        save_random_model(folder, "qwen3_vl", dtype=torch.bfloat16, **size.model)
    spec = ModelSpec(str(folder), size.side**2)
    model: Any = spec.load(torch.bfloat16).to(device)
    group: list[Any] = random_group(spec, size.side, size.caption_tokens)
    (batch,), context = pack(group, 10**6), group[0].context
    pixels = pixel_inputs(spec, [group[0].picture], device)
    weights = torch.linspace(-1, 2, _GROUP, device=device)[:, None] / size.caption_tokens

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
        return (
            logp,
            [each.grad.cpu() for each in model.parameters()],
            {"seconds": sum(seconds[1:]) / 3, "peak_gib": peak},
        )

    (logp, gradient, ours), (plain_logp, plain_gradient, theirs) = measure(packed), measure(plain)
    model.zero_grad()  # on a CPU, `plain_gradient` holds these very tensors
    with torch.autograd.profiler.profile() as profile:
        packed()
    kernels = [event.name for event in profile.function_events or [] if "_scaled_dot_product_" in event.name]
    name = torch.cuda.get_device_name() if on_gpu else "CPU"
    peak_tflops = peak_tflops or next((peak for card, peak in _PEAK_TFLOPS.items() if card in name), None)
    flops = 3 * sum(forward_flops(model, (size.side // 32) ** 2, len(context), _GROUP, size.caption_tokens))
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


def _compare_memory(folder: Path, size: _Size) -> dict[str, dict[str, float]]:
    """The paper's trainer on one rank, with the longest group in a single pass."""
    s = replace(grpo.PRESETS["paper"], policy=str(folder))
    result = measure_trainer(s, Cluster(), size.side, 2 * size.caption_tokens)
    return {kind: {part: count / GIB for part, count in parts.items()} for kind, parts in result.items()}


def _train(folder: Path, size: _Size, engine: str, cuda_graphs: bool) -> dict[str, Any]:
    """A run of all weights, and one of LoRA. Both are forced, so `_training_checks` stands in for their refusals."""
    query = {"question": "Which colour?", "options": ["red", "green", "blue", "grey"], "answer": "A"}
    for i in range(_IMAGES):
        noise(size.side, i).save(folder / f"{i}.png")
    write_lines(folder / "train.jsonl", [{"image": f"{i}.png", "queries": [query]} for i in range(_IMAGES)])
    shared: dict[str, Any] = dict.fromkeys(["policy", "completeness_judge", "correctness_judge"], str(folder / "model"))
    shared |= {"data": folder / "train.jsonl", "images_per_step": _IMAGES, "engine": engine, "precision": "bf16"}
    # A random model fails the judges' probe. It never finishes a sentence, and claims are cut only from finished ones.
    shared |= {"force": True, "sub_captions": "sentences", "soft_completeness": True, "alpha": 0.5}

    full = shared | {"out": folder / "run", "processes": 1, "keep_checkpoints": 1, "activation_checkpointing": True}
    full |= {"max_pixels": size.side**2, "max_new_tokens": size.sampled_tokens, "lr": 1e-4}
    lora = replace(grpo.PRESETS["one-gpu"], **shared, out=folder / "lora", steps=2, lr=1e-3, cuda_graphs=cuda_graphs)
    lora = replace(lora, max_pixels=min(lora.max_pixels, size.side**2), max_new_tokens=size.caption_tokens)
    return {"full": _train_and_resume(full), "lora": in_own_process(train_lora, lora)}


def _train_and_resume(changes: dict[str, Any]) -> dict[str, Any]:
    """One step with `python grpo.py`, and a second in a new process. Neither waits for vLLM to compile."""
    s = replace(grpo.PRESETS["paper"], **changes)
    flags = [flag(name) if value is True else f"{flag(name)}={value}" for name, value in changes.items()]
    for steps in (1, 2):
        command = [sys.executable, grpo.__file__, *flags, "--no-cuda-graphs", f"--steps={steps}"]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            raise SystemExit(f"FAILED: training step {steps}; the reason is above")
        shutil.rmtree(s.out / "final")  # to save disk
    shutil.rmtree(s.out / "checkpoints")
    card = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else SMALL_CARD_BYTES
    return {"steps": read_lines(s.out / "metrics.jsonl"), "spare_gib": spare_gib(s, card)}


def _at_most(value: float | None, limit: float) -> bool | None:
    return None if value is None else value <= limit


def _training_checks(full: dict[str, Any], lora: dict[str, Any]) -> dict[str, bool | None]:
    """All fail without a reward. Rounding alone moves a policy then, and idle judges take no memory."""
    (first, *_, last), steps = full["steps"], full["steps"] + lora["steps"]
    fewest = min(step[key] for step in steps for key in ("queries_asked", "sub_captions_rated"))
    judged = fewest > _IMAGES * _GROUP / 2  # a caption may be empty by chance
    rewarded = judged and all(step["completeness_share"] and step["correctness_share"] for step in steps)
    checks = {
        "captions reach both judges, and each judge tells them apart": rewarded,
        "the resumed policy has left its reference": last["kl"] > max(1e-6, 10 * first["kl"]),
        "each step is logged once": [step["step"] for step in steps] == [1, 2, 1, 2],
        "every update has a finite gradient": all(step["grad_norm"] and not step["skipped_updates"] for step in steps),
        "the engine follows the trainer": all(step["logprob_gap"] < 0.05 for step in steps),
        "the engine has the merged adapters": lora["gap_to_base"] > 2 * lora["gap_to_trainer"],
        "the engines captured CUDA graphs": None if lora["cuda_graphs"] is None else lora["cuda_graphs"] > 0,
        "judges of one model share an engine": lora["engines"] == 2,
        "the memory plan accepts both runs": min(full["spare_gib"], lora["spare_gib"]) >= 0,
        "one-gpu keeps to its plan for 24 GB": _at_most(lora["peak_gib"], lora["planned_gib"]),
        "training computes an image once": _at_most(lora["prefill_ratio"], 1.5),
    }
    return {name: rewarded and passed for name, passed in checks.items()}


def _checks(result: dict[str, Any]) -> dict[str, bool | None]:
    """None for what this machine can't show."""
    kernels, memory = result["attention_kernels"], result["trainer_gib"]
    flash = sum(count for kernel, count in kernels.items() if "flash" in kernel and "backward" not in kernel)
    unmasked = flash >= result["later_segments"] and not any("math" in kernel for kernel in kernels)
    checks = {
        "packed log-probs equal plain ones": result["logprob_difference"] < 0.05,
        "the packed gradient equals the plain one": result["gradient_difference"] < 0.1,
        "segments use flash attention": None if result["device"] == "CPU" else unmasked,
        "the patch embedding equals the convolution": result["patch_embedding_difference"] < 0.02,
        "the vision tower's layers never wait for the GPU": _at_most(result["vision_layer_waits"], 0),
        "the trainer keeps to its plan": sum(memory["measured"].values()) < 1.1 * sum(memory["planned"].values()),
    }
    for precision in ("bf16", "fp32"):
        evaluation = result["evaluation"].get(precision, {})
        checks[f"evaluation starts and answers in {precision}"] = evaluation.get("answers")
        checks[f"evaluation computes an image once in {precision}"] = _at_most(evaluation.get("prefill_ratio"), 1.5)
    return checks | _training_checks(result["full"], result["lora"])


def main(
    size: Literal["full", "small"] = "full",
    scratch: Path | None = None,
    peak_tflops: float | None = None,
    cuda_graphs: bool = True,
) -> None:
    """Print the figures as one JSON object, and exit with an error if a check fails.

    Args:
        size: `full` is a random model of Qwen3-VL-2B's size and needs an 80 GB card. `small` runs on a CPU.
        scratch: a folder with 60 GB free, if the temporary folder lacks that.
        peak_tflops: the card's dense bf16 peak. It is known for the A100, H100 and H200.
        cuda_graphs: let vLLM compile in the LoRA run, as in a real one.
    """
    on_gpu, engine = torch.cuda.is_available(), "vllm" if importlib.util.find_spec("vllm") else "transformers"
    if size == "full" and not on_gpu:
        raise SystemExit("error: the full size needs a GPU, with driver 580 or later; --size small runs on a CPU")
    compiles = shutil.which("gcc") and Path(sysconfig.get_path("include"), "Python.h").exists()
    if on_gpu and engine == "vllm" and not compiles:
        raise SystemExit("FAILED: vLLM's Triton kernels need gcc and Python.h; install gcc and python3-dev")
    start, chosen = time.perf_counter(), _SIZES[size]
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")  # or a second check would reuse the sampler's start
        result = in_own_process(_compare_passes, folder / "model", chosen, peak_tflops)
        result["trainer_gib"] = in_own_process(_compare_memory, folder / "model", chosen)
        print(json.dumps(result), file=sys.stderr)  # in case training fails
        result |= _train(folder, chosen, engine, cuda_graphs) | {"evaluation": {}}
        if engine == "vllm":  # a GPU evaluates a base model in bf16 and an export in fp32. A CPU has only fp32
            models = {"bf16": folder / "model"} if on_gpu else {}
            for precision, model in (models | {"fp32": folder / "lora" / "final"}).items():
                arguments = model, precision, folder / "0.png", chosen.side
                result["evaluation"][precision] = in_own_process(start_evaluation, *arguments)
    checks = _checks(result)
    failed = [check for check, passed in checks.items() if passed is False]
    result |= {"engine": engine, "minutes": (time.perf_counter() - start) / 60, "failed": failed}
    print(json.dumps(result | {"not_checked": [check for check in checks if checks[check] is None]}, indent=2))
    if failed:
        raise SystemExit(f"FAILED: {'; '.join(failed)}")


if __name__ == "__main__":
    cli(main)
