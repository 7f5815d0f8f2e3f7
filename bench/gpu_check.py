"""Check on one GPU, with no download, that a node will train: run this before renting one."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that it also runs as a file

import grpo
from bench.gpu_passes import compare_passes, measure_trainer, noise
from bench.isolation import in_own_process
from runtime.chat import ChatSettings
from runtime.chat.asks import Ask
from runtime.chat.local import LocalBackend
from runtime.cluster import placement
from runtime.cluster.memory import DIMENSIONS, GIB, USABLE, plan_memory
from runtime.data.images import Picture
from runtime.engine.models import Prompt
from runtime.files import read_lines, write_lines
from runtime.settings import cli, flag

_GROUP, _IMAGES = grpo.Settings.group_size, 4
_POLICY = DIMENSIONS[grpo.Settings.policy]
_SMALL_CARD_BYTES = int(23.5 * GIB)  # what PyTorch finds on a card of 24 GB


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


def _train(folder: Path, size: _Size, engine: str, cuda_graphs: bool) -> dict[str, Any]:
    """A run of all weights, and one of LoRA. Both are forced, so `_training_checks` stands in for their refusals."""
    query = {"question": "Which colour?", "options": ["red", "green", "blue", "grey"], "answer": "A"}
    for i in range(_IMAGES):
        noise(size.side, i).save(folder / f"{i}.png")
    write_lines(folder / "train.jsonl", [{"image": f"{i}.png", "queries": [query]} for i in range(_IMAGES)])
    shared: dict[str, Any] = dict.fromkeys(["policy", "completeness_judge", "correctness_judge"], str(folder / "model"))
    shared |= {"data": folder / "train.jsonl", "images_per_step": _IMAGES, "engine": engine, "precision": "bf16"}
    shared |= {"force": True, "soft_completeness": True, "alpha": 0.5}  # a random model fails the judges' probe

    full = shared | {"out": folder / "run", "processes": 1, "keep_checkpoints": 1, "activation_checkpointing": True}
    full |= {"max_pixels": size.side**2, "max_new_tokens": size.sampled_tokens, "lr": 1e-4}
    lora = replace(grpo.PRESETS["one-gpu"], **shared, out=folder / "lora", steps=2, lr=1e-3, cuda_graphs=cuda_graphs)
    lora = replace(lora, max_pixels=min(lora.max_pixels, size.side**2), max_new_tokens=size.caption_tokens)
    return {"full": _train_and_resume(full), "lora": in_own_process(_train_lora, lora)}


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
    card = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else _SMALL_CARD_BYTES
    return {"steps": read_lines(s.out / "metrics.jsonl"), "spare_gib": _spare_gib(s, card)}


def _train_lora(s: grpo.Settings) -> dict[str, Any]:
    """Train as planned for a card of 24 GB, whatever this one has, and then look at the engines."""
    on_gpu = torch.cuda.is_available()
    loaded: list[Any] = []
    load = grpo.load_models

    def load_and_keep(*arguments: Any) -> Any:
        loaded.append(load(*arguments))
        return loaded[0]

    with (
        mock.patch("grpo.load_models", load_and_keep),
        mock.patch.object(placement, "_card_bytes", lambda: _SMALL_CARD_BYTES),
    ):
        grpo.train(s)
    # What is reserved would include fragments, which the plan leaves room for and a larger card never has to release.
    peak = torch.cuda.max_memory_allocated() / GIB if on_gpu else None
    ((models, _),) = loaded

    (captions,) = models.engines["policy"].generate([Prompt(s.prompt, Picture(noise(64, 9)))], [0], s.group_size, 16)
    sampled = torch.tensor([logprob for caption in captions for logprob in caption.logprobs])
    mask, gaps = grpo.token_mask(captions, sampled.device), {}
    for name, policy in (("gap_to_trainer", models.policy), ("gap_to_base", models.reference)):
        with torch.no_grad():
            gaps[name] = (grpo.plain_logprobs(policy, captions).cpu()[mask] - sampled).abs().mean().item()
    graphs, vllm_on_gpu = None, on_gpu and s.engine == "vllm"
    if vllm_on_gpu and s.cuda_graphs:
        from vllm.compilation.counter import compilation_counter

        graphs = compilation_counter.num_cudagraph_captured
    return gaps | {
        "steps": read_lines(s.out / "metrics.jsonl"),
        "engines": len(set(models.engines.values())),
        "cuda_graphs": graphs,
        "spare_gib": _spare_gib(s, _SMALL_CARD_BYTES),
        "planned_gib": USABLE * _SMALL_CARD_BYTES / GIB,
        "peak_gib": peak,
        "prefill_ratio": _prefill_ratio(models.engines["correctness"]) if vllm_on_gpu else None,
    }


def _start_evaluation(model: Path, precision: str, image: Path, side: int) -> dict[str, Any]:
    """Start vLLM as eval.py and cccaption.py do. Its warm-up is where a missing nvcc would show."""
    backend = LocalBackend(str(model), "vllm", ChatSettings(max_pixels=side**2, context=4096))
    (reply,) = backend.answer([Ask("Describe it.", image, max_new_tokens=4, temperature=1)])
    ratio = _prefill_ratio(backend.engine) if torch.cuda.is_available() else None
    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}[precision]
    answers = not reply.problem and backend.engine.dtype == dtype
    return {"answers": answers, "problem": reply.problem, "dtype": str(backend.engine.dtype), "prefill_ratio": ratio}


def _prefill_ratio(engine: Any) -> float:
    """The prompt tokens that vLLM computes for five requests about each image, over those of one request for each."""
    side, computed = round(engine.spec.max_pixels**0.5), 0
    count = 3 * 8192 * 32**2 // side**2  # enough to fill the cache of encoded images three times
    prompts = [Prompt("Hi", Picture(noise(side, 100 + seed))) for seed in range(count)]
    contexts = engine.spec.encode(prompts)
    jobs = [(prompt.picture, ids, {"max_tokens": 1}) for prompt, ids in zip(prompts, contexts, strict=True)]
    for output in engine._run([job for job in jobs for _ in range(5)]):
        computed += len(output.prompt_token_ids) - output.num_cached_tokens
    return computed / sum(map(len, contexts))


def _spare_gib(s: grpo.Settings, card_bytes: int) -> float:
    """Below 0, the memory plan would refuse the run."""
    return plan_memory(s, s.judge_models, card_bytes, 1).spare_bytes / GIB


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
    side, tokens = chosen.side, chosen.caption_tokens
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")  # or a second check would reuse the sampler's start
        result = in_own_process(compare_passes, folder / "model", chosen.model, side, tokens, peak_tflops)
        paper = replace(grpo.PRESETS["paper"], policy=str(folder / "model"))
        result["trainer_gib"] = in_own_process(measure_trainer, paper, side, 2 * tokens)  # the longest group
        print(json.dumps(result), file=sys.stderr)  # in case training fails
        result |= _train(folder, chosen, engine, cuda_graphs) | {"evaluation": {}}
        if engine == "vllm":  # a GPU evaluates a base model in bf16 and an export in fp32. A CPU has only fp32
            models = {"bf16": folder / "model"} if on_gpu else {}
            for precision, model in (models | {"fp32": folder / "lora" / "final"}).items():
                arguments = model, precision, folder / "0.png", side
                result["evaluation"][precision] = in_own_process(_start_evaluation, *arguments)
    checks = _checks(result)
    failed = [check for check, passed in checks.items() if passed is False]
    result |= {"engine": engine, "minutes": (time.perf_counter() - start) / 60, "failed": failed}
    print(json.dumps(result | {"not_checked": [check for check in checks if checks[check] is None]}, indent=2))
    if failed:
        raise SystemExit(f"FAILED: {'; '.join(failed)}")


if __name__ == "__main__":
    cli(main)
