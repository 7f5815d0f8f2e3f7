"""Any model, through transformers' own forward pass and `generate`. Nothing is shared between two sequences."""

import copy
import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from runtime.data.images import Picture
from runtime.engine.base import Request, Sample
from runtime.engine.models import ModelSpec
from runtime.engine.packing import side_by_side, without_placeholders
from runtime.errors import UserError, import_extra
from runtime.seeds import random_stream

_BEAMS = 5  # of an encoder-decoder: what CAPTURE gives the FACTUAL parser
_SCORED_TOKENS = 2048  # in one pass, unless one sequence has more
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # no endless blanks


def model_inputs(
    spec: ModelSpec, model: Any, rows: Sequence[tuple[Picture | None, list[int]]], padding_side: str = "right"
) -> dict[str, Tensor]:
    """What the model's processor would give for these images with these tokens. The images must be of one `shape`."""
    columns = defaultdict(list)
    for picture, ids in rows:
        inputs = dict(spec.image_inputs(picture)) if picture else {}
        inputs |= {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids))}
        for key, tensor in inputs.items():
            if key.endswith("token_type_ids"):  # these mark the image, and all that follows it is text
                tensor = torch.nn.functional.pad(tensor, (0, len(ids) - tensor.shape[1]))
            columns[key].append(tensor)
    batch = {}
    for key, tensors in columns.items():
        if _is_per_token(key):
            filler = spec.stop_ids[0] if key == "input_ids" else 0
            batch[key] = pad_sequence([each[0].long() for each in tensors], True, filler, padding_side)
        else:
            batch[key] = torch.cat(tensors).to(model.dtype if tensors[0].is_floating_point() else None)
    return {key: tensor.to(model.device) for key, tensor in batch.items()}


def shape(spec: ModelSpec, picture: Picture | None) -> Hashable:
    """Images that agree in this, such as in their number of tiles, can go through the model together."""
    inputs = spec.image_inputs(picture) if picture else {}
    return tuple(tensor.shape[1:] for key, tensor in inputs.items() if not _is_per_token(key))


def _is_per_token(key: str) -> bool:
    return key in ("input_ids", "attention_mask") or key.endswith("token_type_ids")


def score(spec: ModelSpec, model: Any, requests: list[Request]) -> list[list[float]]:
    """The total log-prob of each request's candidates. Those that differ only in their last token share a row."""
    rows = defaultdict(list)  # to the requests and candidates that each holds
    for i, request in enumerate(requests):
        for j, tokens in enumerate(request.candidates):
            rows[request.picture, (*request.context, *tokens[:-1])].append((i, j))
    totals = [[0.0] * len(request.candidates) for request in requests]
    longest_first = sorted(rows, key=lambda row: -len(row[1]))
    for batch in side_by_side(longest_first, lambda row: len(row[1]), _SCORED_TOKENS, lambda row: shape(spec, row[0])):
        width = len(batch[0][1])
        kept = width + 1 - min(len(requests[i].context) for row in batch for i, _ in rows[row])
        inputs = model_inputs(spec, model, [(picture, list(ids)) for picture, ids in batch])
        logits = model(**inputs, use_cache=False, logits_to_keep=kept).logits[:, -kept:]
        for row, own in zip(batch, logits, strict=True):
            logprobs = without_placeholders(spec, own.float()).log_softmax(-1).cpu()
            for i, j in rows[row]:
                first, tokens = len(requests[i].context) - 1 - (width - kept), requests[i].candidates[j]
                totals[i][j] = sum(logprobs[place, token].item() for place, token in enumerate(tokens, first))
    return totals


def sample(spec: ModelSpec, model: Any, requests: list[Request]) -> list[Sample]:
    """For requests that agree in their images' `shape`, their limit and their temperature."""
    from transformers import GenerationConfig

    first, seq2seq = requests[0], spec.config.is_encoder_decoder
    rows = [(each.picture, each.context) for each in requests for _ in each.seeds]
    inputs = model_inputs(spec, model, rows, "right" if seq2seq else "left")
    searches = seq2seq and not (first.schema or first.temperature)
    steering = _Steering(spec, requests)
    model = copy.copy(model)  # so that its own top-k and repetition penalty are ignored here, and still exported
    model.generation_config = GenerationConfig(
        eos_token_id=spec.stop_ids,
        pad_token_id=spec.stop_ids[0],
        decoder_start_token_id=model.generation_config.decoder_start_token_id,
        max_new_tokens=first.max_new_tokens,
        num_beams=_BEAMS if searches else 1,
        use_cache=True,
    )
    output = model.generate(**inputs, logits_processor=None if searches else [steering])
    samples = []
    for row, tokens in enumerate(output[:, 1 if seq2seq else inputs["input_ids"].shape[1] :].tolist()):
        end = next((i + 1 for i, token in enumerate(tokens) if token in spec.stop_ids), None)
        samples.append((tokens[:end], [step[row] for step in steering.logprobs[:end]]))
    return samples


def draw(logits: Tensor, uniforms: list[float], temperature: float) -> tuple[Tensor, Tensor]:
    """Invert each row's distribution at its own uniform number, so that a sample doesn't depend on its neighbours."""
    logprobs = (logits / (temperature or 1)).log_softmax(-1)
    if temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        targets = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, targets, right=True).clamp(max=logits.shape[1] - 1)  # NaN finds none
    return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]


class _Steering:
    """Draws each row's token, within its schema if it has one, and leaves greedy decoding no other to take."""

    def __init__(self, spec: ModelSpec, requests: list[Request]) -> None:
        self._spec, self._temperature = spec, requests[0].temperature
        self._streams = [random_stream(seed) for each in requests for seed in each.seeds]
        self._matchers = [each.schema and _matcher(spec, each.schema) for each in requests for _ in each.seeds]
        self.logprobs: list[list[float]] = []  # by step and row

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        logits = without_placeholders(self._spec, scores)
        live = {row: matcher for row, matcher in enumerate(self._matchers) if matcher}
        for row, matcher in live.items():
            allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
            logits[row].masked_fill_(allowed[: logits.shape[1]].to(logits.device) == 0, -torch.inf)
        tokens, logprobs = draw(logits, [stream.random() for stream in self._streams], self._temperature)
        self.logprobs.append(logprobs.tolist())
        for row, matcher in live.items():
            if not matcher.is_stopped():
                matcher.consume_token(int(tokens[row]))
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0)


def _matcher(spec: ModelSpec, schema: dict[str, Any]) -> Any:
    matcher = import_extra("llguidance").LLMatcher
    return matcher(_grammar_tokenizer(spec), matcher.grammar_from_json_schema(schema, _JSON_STYLE), log_level=0)


@functools.lru_cache(1)
def _grammar_tokenizer(spec: ModelSpec) -> Any:
    size = max(len(spec.tokenizer), spec.text_config.vocab_size)
    try:
        return import_extra("llguidance.hf").from_tokenizer(spec.tokenizer, size, spec.stop_ids)
    except ValueError as error:
        raise UserError(f"{spec.name}: can't constrain its replies ({error}); use --no-constrain") from error
