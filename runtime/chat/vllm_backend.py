"""Any model that vLLM runs, alone in its process, on one GPU or shared by several."""

from multiprocessing.util import Finalize
from typing import Any

import torch

from runtime.chat.asks import TOO_LONG, Ask, ChatSettings, Reply
from runtime.chat.local import LocalBackend
from runtime.engine.vllm_engine import VllmEngine, import_vllm, render, run_requests, start_llm
from runtime.errors import UserError

_HEADROOM = 0.08  # of a card, for what vLLM allocates outside its share. Its own default leaves as much of an empty one


class VllmBackend(LocalBackend):
    def __init__(self, name: str, settings: ChatSettings) -> None:
        super().__init__(name, settings)
        sizes: dict[str, Any] = {"kv_cache_memory_bytes": 2**30}
        if torch.cuda.is_available():  # vLLM takes a share of the whole card, and refuses to start unless it is free
            cards = map(torch.cuda.mem_get_info, range(settings.tensor_parallel))
            share = min(free / total for free, total in cards) - _HEADROOM
            sizes = {"max_num_seqs": 256, "gpu_memory_utilization": max(share, 0.01)}
        json_style = {"backend": "xgrammar", "disable_any_whitespace": True}
        options = {"tensor_parallel_size": settings.tensor_parallel, "structured_outputs_config": json_style}
        try:
            self._llm = start_llm(self._spec, self._context, self._dtype, **options, **sizes)
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{name}: vLLM can't start it: {error}\n"
                "If it doesn't fit, end other programs on the GPUs, raise --tensor-parallel or lower --context"
            ) from error
        # Or the exiting process ends vLLM's workers first, and vLLM reports that they died.
        Finalize(None, self._llm.llm_engine.engine_core.shutdown, exitpriority=1)
        if self._spec.packs:
            self._engine = VllmEngine(self._spec, self._context, self._dtype, llm=self._llm)

    def _write(self, asks: list[Ask]) -> list[Reply]:
        requests = {}
        for i, ask in enumerate(asks):
            prompt = self._prompt(ask)
            ((head, rest),) = self._spec.encode_parts([prompt], may_think=False)
            if len(head + rest) < self._context:  # or vLLM refuses to render it
                rendered = render(self._llm, head + rest, prompt.picture)
                if len(rendered["prompt_token_ids"]) + ask.max_new_tokens <= self._context:
                    requests[i] = rendered, self._sampling(ask)
        replies = [TOO_LONG] * len(asks)
        for i, output in zip(requests, run_requests(self._llm, list(requests.values())), strict=True):
            (sample,) = output.outputs
            replies[i] = Reply(self._spec.decode(sample.token_ids), truncated=sample.finish_reason == "length")
        return replies

    def _sampling(self, ask: Ask) -> dict[str, Any]:
        options: dict[str, Any] = {"max_tokens": ask.max_new_tokens, "temperature": ask.temperature, "seed": ask.seed}
        options["logit_bias"] = dict.fromkeys(self._spec.banned_ids, -100.0) or None
        if ask.schema and self._settings.constrain:
            options["structured_outputs"] = import_vllm().sampling_params.StructuredOutputsParams(ask.schema)
        return options
