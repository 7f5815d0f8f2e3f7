"""The engine that runs anywhere: transformers, reading each image and each shared prefix once if it packs."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from runtime.engine import packing, plain
from runtime.engine.base import Engine, Request, Sample
from runtime.engine.cpu import prepacked
from runtime.engine.features import image_inputs
from runtime.engine.models import ModelSpec, computing_in
from runtime.engine.packing import Batch, Continuation, Row
from runtime.errors import UserError
from runtime.seeds import random_stream

CACHE_TOKENS = 2**15  # the key-value cache of the sequences that are decoded together
_ROW_TOKENS = 512  # attention is dense, so short rows are cheaper


class TransformersEngine(Engine):
    def __init__(
        self, spec: ModelSpec, context: int, model: Any, reuse_features: bool = True, dtype: torch.dtype | None = None
    ) -> None:
        """`reuse_features` must be false if someone else trains `model`'s vision tower. It computes in `dtype`."""
        super().__init__(spec, context, dtype or model.dtype)
        self.model, self._reuse_features = model, reuse_features

    @torch.no_grad()
    def _sample(self, requests: list[Request]) -> list[Sample]:
        def kind(request: Request) -> Hashable:
            is_plain = request.schema or not self.spec.packs
            shape = plain.shape(self.spec, request.picture) if is_plain else None
            return request.max_new_tokens, request.temperature, bool(request.schema), shape

        def cost(request: Request) -> int:
            return len(request.seeds) * (len(request.context) + request.max_new_tokens)

        samples = defaultdict(list)
        for batch in packing.side_by_side(requests, cost, CACHE_TOKENS, kind):
            first, owners = batch[0], [request for request in batch for _ in request.seeds]
            with computing_in(self.dtype, self.model):
                if self.spec.packs and not first.schema:
                    drawn = self._decode(batch, first.max_new_tokens, first.temperature)
                else:
                    with prepacked(self.model, len(owners), self.dtype):
                        drawn = plain.sample(self.spec, self.model, batch)
            for request, sample in zip(owners, drawn, strict=True):
                samples[request].append(sample)
        return [sample for request in requests for sample in samples[request]]

    def _decode(self, requests: list[Request], max_new_tokens: int, temperature: float) -> list[Sample]:
        """Read each prompt once, give each of its samples a copy of the cache, and decode them all together.

        transformers' `generate` would read the image again for each sample of a group.
        """
        from runtime.engine.cache import RoomyLayer

        spec, model = self.spec, self.model
        prompts = Batch([Row(each.picture, each.context, list(range(len(each.context)))) for each in requests])
        images = image_inputs(spec, model, [each.picture for each in requests], self._reuse_features)
        inputs = packing.padded_inputs(spec, model, prompts)
        output = model.base_model(**inputs, **images, use_cache=True)

        source = torch.tensor([i for i, each in enumerate(requests) for _ in each.seeds], device=model.device)
        lengths = torch.tensor([len(each.context) for each in requests], device=model.device)[source]
        cache, hidden = output.past_key_values, output.last_hidden_state[source, lengths - 1]
        cache.layers = [RoomyLayer(layer, source, max_new_tokens, self.dtype) for layer in cache.layers]
        positions = inputs["position_ids"][..., source, lengths - 1, None]
        width = inputs["input_ids"].shape[1]
        place = torch.arange(width + max_new_tokens, device=model.device)
        visible = (place < lengths[:, None]) | (place >= width)
        padded = not visible.all()
        draws = [random_stream(seed).random(max_new_tokens).tolist() for each in requests for seed in each.seeds]
        samples: list[Sample] = [([], []) for _ in draws]
        live = list(range(len(samples)))

        with torch.inference_mode(), prepacked(model, len(samples), self.dtype):
            for step in range(max_new_tokens):
                logits = packing.next_logits(spec, model, hidden)
                tokens, logprobs = plain.draw(logits, [draws[i][step] for i in live], temperature)
                for i, token, logprob in zip(live, tokens.tolist(), logprobs.tolist(), strict=True):
                    samples[i][0].append(token)
                    samples[i][1].append(logprob)
                keep = [j for j, i in enumerate(live) if samples[i][0][-1] not in spec.stop_ids]
                if not keep or step + 1 == max_new_tokens:
                    break
                if len(keep) < len(live):  # the last rows fill the gaps, so that the others stay where they are
                    last = [j for j in keep if j >= len(keep)]
                    keep = [j if j in keep else last.pop() for j in range(len(keep))]
                    gaps = [j for j, old in enumerate(keep) if old != j]
                    moves = torch.tensor([gaps, [keep[j] for j in gaps]], dtype=torch.long, device=model.device)
                    for layer in cache.layers:
                        layer.shrink(len(keep), *moves)
                    live, tokens, visible = [live[j] for j in keep], tokens[keep], visible[keep]
                    positions = positions[..., keep, :]
                hidden = model.base_model(
                    input_ids=tokens[:, None],
                    position_ids=positions + step + 1,
                    attention_mask=visible[:, None, None, : width + step + 1] if padded else None,  # faster without
                    past_key_values=cache,
                    use_cache=True,
                ).last_hidden_state[:, 0]
        return samples

    @torch.no_grad()
    def _score(self, requests: list[Request]) -> list[list[float]]:
        if self.spec.config.is_encoder_decoder:
            raise UserError(f"{self.spec.name} is an encoder-decoder, which can't judge; name a chat model")
        if not self.spec.packs:
            with computing_in(self.dtype, self.model):
                return plain.score(self.spec, self.model, requests)
        items = [Continuation(each.picture, each.context, tokens) for each in requests for tokens in each.candidates]
        budget = max([_ROW_TOKENS, *(2 * len(item.context) for item in items)])
        totals: dict[int, float] = {}
        with computing_in(self.dtype, self.model):
            for batch in packing.pack(items, budget):
                logprobs = packing.packed_forward(self.spec, self.model, batch, _logprobs, self._reuse_features).cpu()
                parts = logprobs.split([len(items[member].tokens) for member in batch.members])
                totals.update(zip(batch.members, (part.sum().item() for part in parts), strict=True))
        ordered = (totals[i] for i in range(len(items)))
        return [[next(ordered) for _ in request.candidates] for request in requests]

    def _load(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        self._reuse_features = False
        own = self.model.state_dict()
        for name, tensor in weights:
            own[name].copy_(tensor)

    def _weights(self) -> Iterator[Tensor]:
        return iter(set(self.model.state_dict(keep_vars=True).values()))  # a tied head counts once


def _logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits, tokens, reduction="none")
