"""The engine for GPUs: vLLM inside the trainer's process, a whole copy on each rank.

Every rank must build its engines in the same order and keep them until it exits: collecting one tears down the
process group.
"""

import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runtime.data.images import Picture
from runtime.engine.base import Engine, Request, Sample
from runtime.engine.families import most_image_tokens
from runtime.engine.models import ModelSpec, Prompt, read_config
from runtime.errors import UserError

MAX_SEQUENCES = 512  # that a training engine on a GPU works on at once

_ALIVE: list[Any] = []
_ON_CPU = {
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 2**29,
    "max_num_seqs": 16,
    "enforce_eager": True,
    "enable_chunked_prefill": False,  # a seeded request that is split crashes vLLM there
}
_ENCODER_CACHE_TOKENS = 8192  # at least
_STATE_TOKENS = 512  # a sequence's state of linear attention takes at least the cache of so many tokens
_NEVER = -1e9  # a logit bias; a true infinity would turn into NaN


@dataclass(frozen=True)
class Budget:
    """One engine's part of a card."""

    weight_bytes: int
    cache_bytes: int
    cache_tokens: int
    share: float  # of the whole card


def import_vllm() -> Any:
    """vLLM, kept inside this process and off the network."""
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # or vLLM probes an outside address to learn its own
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # it compiles at start-up, and fails without nvcc
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    import vllm

    # These warn at every sync of buffers that it rightly leaves alone, and at every image of the CPU's threads.
    for name in ("vllm.model_executor.model_loader.reload.layerwise", "vllm.v1.worker.cpu_worker"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return vllm


def start_llm(model: ModelSpec, context: int, dtype: torch.dtype, **options: Any) -> Any:
    """A `vllm.LLM` with the settings that training and evaluation share. On a GPU, `options` give its sizes."""
    if torch.cuda.is_available():
        options = _step_sizes(model, context) | {"enable_prefix_caching": True} | options
    else:
        options = _ON_CPU | {"max_num_batched_tokens": max(1024, context)} | options
        options["enable_prefix_caching"] = not _has_linear_attention(model)  # there it needs chunked prefill
    if model.sees:
        options |= {
            "limit_mm_per_prompt": {"image": 1, "video": 0},
            "mm_processor_kwargs": model.image_options,
            "mm_processor_cache_gb": 0,  # each image keeps its own, and another thread can then prepare it
        }
    return import_vllm().LLM(
        model.base,
        revision=model.base_revision,
        tokenizer_revision=model.base_revision,
        dtype=dtype,
        max_model_len=context,
        load_format="safetensors",
        generation_config="vllm",  # not the model's top-k or repetition penalty
        seed=0,
        **options,
    )


def _has_linear_attention(model: ModelSpec) -> bool:
    return "linear_attention" in (getattr(model.text_config, "layer_types", None) or ())


def _step_sizes(model: ModelSpec, context: int) -> dict[str, int]:
    """Keep the cache of encoded images, which has `max_num_batched_tokens`, from ever being full.

    A request that finds it full starts without its image, too early to share it with the image's other requests, and
    each then computes it again. It must hold the two steps that are in flight, and an image cut off at either end.
    """
    if not model.sees:
        return {"max_num_batched_tokens": max(_ENCODER_CACHE_TOKENS, context)}
    image = most_image_tokens(model.config, model.max_pixels)
    cache = max(_ENCODER_CACHE_TOKENS, context, 4 * image)
    return {"max_num_batched_tokens": cache, "max_num_scheduled_tokens": cache // 2 - image}


class VllmEngine(Engine):
    def __init__(
        self,
        spec: ModelSpec,
        context: int,
        dtype: torch.dtype,
        budget: Budget | None = None,
        cuda_graphs: bool = True,
        timeout_minutes: float | None = None,
        llm: Any = None,
    ) -> None:
        """`budget` is the engine's part of a GPU, if there is one. A running `llm` is used as it is.

        The first engine forms vLLM's own groups of ranks, which wait `timeout_minutes` for each other.
        """
        super().__init__(spec, context, dtype)
        self._llm = llm
        if llm is not None:
            return
        options: dict[str, Any] = {
            "distributed_executor_backend": "external_launcher",
            "logprobs_mode": "processed_logprobs",  # after the temperature, as the trainer's are
        }
        if timeout_minutes:
            seconds = math.ceil(60 * timeout_minutes)
            options |= {"distributed_timeout_seconds": seconds, "cpu_distributed_timeout_seconds": seconds}
        if budget:
            # With linear attention, vLLM won't capture CUDA graphs for more sequences than its cache has states for.
            room = budget.cache_tokens // _STATE_TOKENS if _has_linear_attention(spec) else MAX_SEQUENCES
            options |= {
                # vLLM wants this share free at start-up even though the cache's size is given.
                "gpu_memory_utilization": budget.share,
                "kv_cache_memory_bytes": budget.cache_bytes,
                "max_num_seqs": max(1, min(room, MAX_SEQUENCES)),
                "enable_chunked_prefill": True,
                "enforce_eager": not cuda_graphs,
            }
        merged = spec.load(dtype).state_dict() if spec.adapters else {}
        if merged and read_config(spec.name, spec.revision).tie_word_embeddings != spec.config.tie_word_embeddings:
            raise UserError(
                f"{spec.name}: this adapter changes the output head or the embeddings, which its base ties, so vLLM "
                "can't load it. Save the merged model and name that, or use --engine transformers"
            )
        try:
            self._llm = start_llm(spec, self.context, dtype, **options)
        except (AssertionError, NotImplementedError, ValueError) as error:
            raise UserError(f"{spec.name}: vLLM can't start it; try --engine transformers. {error}") from error
        _ALIVE.append(self._llm)
        if merged:
            self.load_weights(merged.items())

    def prepare(self, image: Picture) -> None:
        if self._head(image)["prompt_token_ids"] != self.spec.image_inputs(image)["input_ids"][0].tolist():
            raise UserError(
                f"{image.path}: vLLM and transformers turn this image into different tokens for "
                f"{self.spec.name}; install the versions that pyproject.toml names, or use --engine transformers"
            )

    def encode(self, prompts: list[Prompt]) -> list[list[int]]:
        return self.spec.encode(prompts, lambda image: self._head(image)["prompt_token_ids"])

    def _head(self, image: Picture) -> dict[str, Any]:
        """vLLM's input for a prompt up to the end of its image. All requests about the image extend this one."""

        def render() -> dict[str, Any]:
            ((ids, _),) = self.spec.encode_parts([Prompt("", image)])  # with one placeholder, which vLLM expands
            prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": self.spec.sized(image.image)}}
            return self._llm.renderer.render_cmpl([prompt])[0]

        return image.cached(("vllm", self.spec.name, self.spec.max_pixels, self.dtype), render)

    def _run(self, jobs: list[tuple[Picture | None, list[int], dict[str, Any]]]) -> list[Any]:
        """The output for each image, tokens and sampling options. `LLM.generate` would drop a rendered image."""
        vllm, engine, outputs = import_vllm(), self._llm.llm_engine, {}
        always = {"detokenize": False, "ignore_eos": True}
        always["output_kind"] = vllm.sampling_params.RequestOutputKind.FINAL_ONLY
        for i, (image, ids, options) in enumerate(jobs):
            head = {"type": "token"} if image is None else self._head(image)
            engine.add_request(str(i), head | {"prompt_token_ids": ids}, vllm.SamplingParams(**always, **options))
        while engine.has_unfinished_requests():
            outputs.update({int(output.request_id): output for output in engine.step()})
        return [outputs[i] for i in range(len(jobs))]

    def _sample(self, requests: list[Request]) -> list[Sample]:
        jobs = []
        for each in requests:
            options = {
                "max_tokens": each.max_new_tokens,
                "temperature": each.temperature,
                "logprobs": 0,
                "stop_token_ids": self.spec.stop_ids,
                "logit_bias": dict.fromkeys(self.spec.banned_ids, _NEVER),
                "structured_outputs": each.schema
                and import_vllm().sampling_params.StructuredOutputsParams(each.schema),
            }
            # One job for each sample: with n > 1, vLLM counts up from the seed, and neighbouring seeds overlap.
            jobs += [(each.picture, each.context, options | {"seed": seed}) for seed in each.seeds]
        samples = [output.outputs[0] for output in self._run(jobs)]
        return [(list(sample.token_ids), _pick(sample.logprobs, sample.token_ids)) for sample in samples]

    def _score(self, requests: list[Request]) -> list[list[float]]:
        one_token = [all(len(tokens) == 1 for tokens in request.candidates) for request in requests]
        jobs: list[tuple[Picture | None, list[int], dict[str, Any]]] = []
        for request, simple in zip(requests, one_token, strict=True):
            if simple:
                ids = sorted({tokens[0] for tokens in request.candidates})
                jobs.append((request.picture, request.context, {"max_tokens": 1, "logprob_token_ids": ids}))
            else:  # prompt log-probs skip the prefix cache, so they are the last resort
                options = {"max_tokens": 1, "prompt_logprobs": 0}
                jobs += [(request.picture, request.context + tokens, options) for tokens in request.candidates]
        outputs = iter(self._run(jobs))
        scores = []
        for request, simple in zip(requests, one_token, strict=True):
            if simple:
                (first,) = next(outputs).outputs[0].logprobs
                scores.append([first[tokens[0]].logprob for tokens in request.candidates])
            else:
                start = len(request.context)
                scores.append([sum(_pick(next(outputs).prompt_logprobs[start:], each)) for each in request.candidates])
        return scores

    def _load(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        renamed = ((self.spec.saved_names.get(name, name), tensor) for name, tensor in weights)  # vLLM knows the files'
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": renamed})
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which holds results of the old weights")
        self._llm.llm_engine.reset_encoder_cache()

    def _weights(self) -> Iterator[Tensor]:
        (model,) = self._llm.apply_model(lambda model: model)
        yield from model.parameters()
        for layer in model.modules():
            # On a CPU, vLLM moves a linear layer's weight into a kernel. The identity matrix reads it back.
            if hasattr(layer, "cpu_linear") and layer.weight.numel() == 0:
                yield layer.cpu_linear(torch.eye(layer.input_size, dtype=self.dtype), layer.weight, None)


def _pick(logprobs: list[dict[int, Any]], tokens: list[int]) -> list[float]:
    return [step[token].logprob for step, token in zip(logprobs, tokens, strict=True)]
