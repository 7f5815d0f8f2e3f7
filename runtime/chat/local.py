"""A model on this machine. The trainer's engines run it, so it weighs choices exactly as it would as a judge there."""

import functools
from multiprocessing.util import Finalize
from typing import Any

import torch

from runtime.chat.asks import TOO_LONG, Ask, Backend, Reply
from runtime.chat.settings import ChatSettings
from runtime.chat.weights import precision_for
from runtime.data.images import load_picture
from runtime.engine.base import Engine, Request
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.transformers_engine import TransformersEngine
from runtime.engine.vllm_engine import VllmEngine, start_llm
from runtime.errors import UserError

_KEPT_IMAGES = 32
_HEADROOM = 0.08  # of a card, for what vLLM allocates outside its share. Its own default leaves as much of an empty one


class LocalBackend(Backend):
    def __init__(self, name: str, engine: str, settings: ChatSettings) -> None:
        self._spec = spec = ModelSpec(name, settings.max_pixels)
        if not spec.config.is_encoder_decoder:
            spec.template(spec.sees)  # refuses a model that has none, before its weights load
        dtype = torch.bfloat16 if precision_for(name) == "bf16" else torch.float32
        self.engine = (_start_vllm if engine == "vllm" else _start_transformers)(spec, dtype, settings)
        self._constrain = settings.constrain
        kept = max(_KEPT_IMAGES, settings.batch_size or 0)  # or a batch's images are prepared twice
        self._picture = functools.lru_cache(kept)(functools.partial(load_picture, max_pixels=settings.max_pixels))

    def _choose(self, asks: list[Ask]) -> list[Reply]:
        if self._spec.config.is_encoder_decoder:
            return super()._choose(asks)
        results = self.engine.choose(list(map(self._prompt, asks)), [ask.choices for ask in asks])
        return [TOO_LONG if probabilities is None else Reply(value=probabilities) for probabilities in results]

    def _write(self, asks: list[Ask]) -> list[Reply]:
        prompts, requests = list(map(self._prompt, asks)), {}
        for i, (ask, context) in enumerate(zip(asks, self.engine.encode(prompts), strict=True)):
            if len(context) + ask.max_new_tokens <= self.engine.context:
                schema = ask.schema if self._constrain else None
                requests[i] = Request(
                    prompts[i].picture, context, [ask.seed], ask.max_new_tokens, ask.temperature, schema
                )
        replies = [TOO_LONG] * len(asks)
        for i, (completion,) in zip(requests, self.engine.complete(list(requests.values())), strict=True):
            replies[i] = Reply(completion.text, truncated=completion.truncated)
        return replies

    def _prompt(self, ask: Ask) -> Prompt:
        if ask.image and not self._spec.sees:
            raise UserError(f"{self._spec.name} can't see images; name a vision-language model")
        return Prompt(ask.text, self._picture(ask.image) if ask.image else None, ask.reply, ask.chat)


def _start_transformers(spec: ModelSpec, dtype: torch.dtype, settings: ChatSettings) -> Engine:
    """With several visible GPUs, the layers are spread over them."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a kernel for each new length
    model = spec.load(dtype, device_map="auto" if torch.cuda.is_available() else None)
    return TransformersEngine(spec, settings.context, model)


def _start_vllm(spec: ModelSpec, dtype: torch.dtype, settings: ChatSettings) -> Engine:
    """Alone in its process, on one GPU or shared by several."""
    sizes: dict[str, Any] = {"kv_cache_memory_bytes": 2**30}
    if torch.cuda.is_available():  # vLLM takes a share of the whole card, and refuses to start unless it is free
        cards = map(torch.cuda.mem_get_info, range(settings.tensor_parallel))
        share = min(free / total for free, total in cards) - _HEADROOM
        sizes = {"max_num_seqs": 256, "gpu_memory_utilization": max(share, 0.01)}
    json_style = {"backend": "xgrammar", "disable_any_whitespace": True}
    options = {"tensor_parallel_size": settings.tensor_parallel, "structured_outputs_config": json_style}
    try:
        llm = start_llm(spec, min(settings.context, spec.context), dtype, **options, **sizes)
    except (AssertionError, OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"{spec.name}: vLLM can't start it: {error}\n"
            "If it doesn't fit, end other programs on the GPUs, raise --tensor-parallel or lower --context"
        ) from error
    # Or the exiting process ends vLLM's workers first, and vLLM reports that they died.
    Finalize(None, llm.llm_engine.engine_core.shutdown, exitpriority=1)
    return VllmEngine(spec, settings.context, dtype, llm=llm)
