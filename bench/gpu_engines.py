"""The parts of gpu_check.py that run engines in their own process: training with LoRA, and evaluation."""

from pathlib import Path
from typing import Any
from unittest import mock

import torch

import grpo
from bench.memory import noise
from runtime.chat import ChatSettings
from runtime.chat.asks import Ask
from runtime.chat.local import LocalBackend
from runtime.cluster import placement
from runtime.cluster.memory import GIB, USABLE, plan_memory
from runtime.data.images import Picture
from runtime.engine.models import Prompt
from runtime.files import read_lines

SMALL_CARD_BYTES = int(23.5 * GIB)  # what PyTorch finds on a card of 24 GB


def spare_gib(s: grpo.Settings, card_bytes: int) -> float:
    """Below 0, the memory plan would refuse the run."""
    return plan_memory(s, s.judge_models, card_bytes, 1).spare_bytes / GIB


def train_lora(s: grpo.Settings) -> dict[str, Any]:
    """Train as planned for a card of 24 GB, whatever this one has, and then look at the engines."""
    on_gpu = torch.cuda.is_available()
    loaded: list[Any] = []
    load = grpo.load_models

    def load_and_keep(*arguments: Any) -> Any:
        loaded.append(load(*arguments))
        return loaded[0]

    with (
        mock.patch("grpo.load_models", load_and_keep),
        mock.patch.object(placement, "_card_bytes", lambda: SMALL_CARD_BYTES),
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
        "spare_gib": spare_gib(s, SMALL_CARD_BYTES),
        "planned_gib": USABLE * SMALL_CARD_BYTES / GIB,
        "peak_gib": peak,
        "prefill_ratio": _prefill_ratio(models.engines["correctness"]) if vllm_on_gpu else None,
    }


def start_evaluation(model: Path, precision: str, image: Path, side: int) -> dict[str, Any]:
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
