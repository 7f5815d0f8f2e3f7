"""Any model that vLLM runs, alone in its process, on one GPU or shared by several."""

from multiprocessing.util import Finalize
from typing import Any

import torch

from runtime.chat import TOO_LONG, Ask, ChatSettings, Reply
from runtime.chat_local import LocalBackend
from runtime.engine import Engine
from runtime.errors import UserError
from runtime.models import ModelSpec
from runtime.vllm_engine import VllmEngine, import_vllm

_ON_CPU = {
    "gpu_memory_utilization": 0.05,
    "kv_cache_memory_bytes": 2**30,
    "max_num_seqs": 16,
    "enforce_eager": True,
    "enable_chunked_prefill": False,  # a seeded request that is split crashes vLLM there
}


class VllmBackend(LocalBackend):
    def __init__(self, name: str, settings: ChatSettings) -> None:
        super().__init__(name, settings)
        self._vllm = import_vllm()
        options: dict[str, Any] = _ON_CPU | {"max_num_batched_tokens": max(1024, self._context)}
        if torch.cuda.is_available():
            options = {"max_num_seqs": 256}
        if self._sees:
            options |= {
                "limit_mm_per_prompt": {"image": 1, "video": 0},
                "mm_processor_kwargs": self._image_options,
                "mm_processor_cache_gb": 0,  # as `VllmEngine` expects
            }
        try:
            self._llm = self._vllm.LLM(
                name,
                dtype=self._dtype,
                max_model_len=self._context,
                tensor_parallel_size=settings.tensor_parallel,
                load_format="safetensors",
                enable_prefix_caching=True,
                generation_config="vllm",  # not the model's top-k or repetition penalty
                structured_outputs_config={"backend": "xgrammar", "disable_any_whitespace": True},
                seed=0,
                **options,
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{name}: vLLM can't start it: {error}\nIf it doesn't fit, raise --tensor-parallel or lower --context"
            ) from error
        # Or the exiting process ends vLLM's workers first, and vLLM reports that they died.
        Finalize(None, self._llm.llm_engine.engine_core.shutdown, exitpriority=1)

    def _training_engine(self, spec: ModelSpec) -> Engine:
        return _SharedEngine(spec, self._context, self._dtype, self._llm)

    def _write(self, asks: list[Ask]) -> list[Reply]:
        engine, replies = self._llm.llm_engine, [TOO_LONG] * len(asks)
        for i, ask in enumerate(asks):
            # Image placeholders go in unexpanded, since vLLM would expand them again.
            ids = self._tokenizer.encode(self._render(ask), add_special_tokens=False)
            if len(ids) >= self._context:
                continue
            images = {"multi_modal_data": {"image": self._picture(ask.image).image}} if ask.image else {}
            (prompt,) = self._llm.renderer.render_cmpl([{"prompt_token_ids": ids} | images])
            if len(prompt["prompt_token_ids"]) + ask.max_new_tokens <= self._context:
                engine.add_request(str(i), prompt, self._sampling(ask))  # `LLM.generate` would silently drop its image
        while engine.has_unfinished_requests():
            for output in engine.step():
                (sample,) = output.outputs
                truncated = sample.finish_reason == "length"
                replies[int(output.request_id)] = Reply(self._decode(sample.token_ids), truncated=truncated)
        return replies

    def _sampling(self, ask: Ask) -> Any:
        constrained = ask.schema and self._settings.constrain
        return self._vllm.SamplingParams(
            max_tokens=ask.max_new_tokens,
            temperature=ask.temperature,
            seed=ask.seed,
            detokenize=False,
            output_kind=self._vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
            logit_bias=dict.fromkeys(self._banned_ids, -100.0) or None,
            structured_outputs=self._vllm.sampling_params.StructuredOutputsParams(ask.schema) if constrained else None,
        )


class _SharedEngine(VllmEngine):
    def __init__(self, spec: ModelSpec, context: int, dtype: torch.dtype, llm: Any) -> None:
        Engine.__init__(self, spec, context, dtype)
        self._vllm, self._llm = import_vllm(), llm
