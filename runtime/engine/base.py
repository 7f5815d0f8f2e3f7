"""What an engine does: generate text, weigh candidate continuations, and take new weights."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runtime.data.images import Picture
from runtime.engine.models import ModelSpec, Prompt
from runtime.engine.packing import Continuation, common_prefix_length
from runtime.errors import UserError
from runtime.seeds import derive_seed

Sample = tuple[list[int], list[float]]  # tokens, and the log-prob of each


@dataclass(frozen=True)
class Completion(Continuation):
    """A sampled reply. `tokens` include the end token, if the reply reached one."""

    text: str
    logprobs: list[float]  # the engine's own, for each token, at the sampling temperature
    truncated: bool


@dataclass(frozen=True, eq=False)
class Request:
    """A tokenised prompt with its branches: a seed for each sample, or the tokens of each candidate."""

    picture: Picture | None
    context: list[int]
    seeds: Sequence[int] = ()
    max_new_tokens: int = 0
    temperature: float = 1.0
    schema: dict[str, Any] | None = None  # of the JSON that a sample is held to
    candidates: Sequence[list[int]] = ()


class Engine(ABC):
    def __init__(self, spec: ModelSpec, context: int, dtype: torch.dtype) -> None:
        self.spec, self.dtype = spec, dtype
        self.context = min(context, spec.context)

    def prepare(self, image: Picture) -> None:
        """Do an image's CPU work ahead of its use. Another thread may call this while the engine is busy."""
        self.spec.image_inputs(image)

    def encode(self, prompts: list[Prompt]) -> list[list[int]]:
        return self.spec.encode(prompts)

    def generate(
        self, prompts: list[Prompt], seeds: list[int], n: int, max_new_tokens: int, temperature: float = 1.0
    ) -> list[list[Completion]]:
        """`n` replies to each prompt, from the whole distribution, whatever the model's own settings say."""
        requests = [
            Request(prompt.picture, context, [derive_seed(seed, i) for i in range(n)], max_new_tokens, temperature)
            for prompt, context, seed in zip(prompts, self.encode(prompts), seeds, strict=True)
        ]
        if (longest := max((len(request.context) for request in requests), default=0)) + max_new_tokens > self.context:
            raise UserError(
                f"{self.spec.name}: a prompt of {longest} tokens and {max_new_tokens} new ones exceed its context of "
                f"{self.context}; lower --max-new-tokens or --max-pixels"
            )
        return self.complete(requests)

    def complete(self, requests: list[Request]) -> list[list[Completion]]:
        """A reply for each seed of each request, which must fit the context."""
        samples = iter(self._sample(requests))
        groups: list[list[Completion]] = [[] for _ in requests]
        for request, group in zip(requests, groups, strict=True):
            for tokens, logprobs in itertools.islice(samples, len(request.seeds)):
                self._require_finite(logprobs)
                text, truncated = self.spec.decode(tokens), tokens[-1] not in self.spec.stop_ids
                group.append(Completion(request.picture, request.context, tokens, text, logprobs, truncated))
        return groups

    def choose(self, prompts: list[Prompt], candidates: Sequence[Sequence[str]]) -> list[list[float] | None]:
        """For each prompt, the probability of each candidate continuation, given that one of them follows.

        A prompt that doesn't fit the context gives None.
        """
        requests = {}
        for i, (prompt, context) in enumerate(zip(prompts, self.encode(prompts), strict=True)):
            options = self.spec.encode_text([self.spec.gap_after(prompt) + text for text in candidates[i]])
            # Tokens that all candidates begin with cancel out, and without them most candidates are one token.
            shared = common_prefix_length([option[:-1] for option in options])
            if len(context) + max(map(len, options)) < self.context:
                rests = [option[shared:] for option in options]
                requests[i] = Request(prompt.picture, context + options[0][:shared], candidates=rests)
        logprobs = dict(zip(requests, self._score(list(requests.values())), strict=True))
        self._require_finite(itertools.chain(*logprobs.values()))
        return [torch.tensor(logprobs[i]).softmax(0).tolist() if i in logprobs else None for i in range(len(prompts))]

    def _require_finite(self, logprobs: Iterable[float]) -> None:
        """From NaN an engine still picks a token, so its captions and verdicts would look like any others."""
        if not all(map(math.isfinite, logprobs)):
            raise UserError(
                f"{self.spec.name}: its engine, {type(self).__name__}, gave a log-prob that isn't a finite number. "
                "Its weights are damaged or have diverged, or a kernel is faulty; try the other --engine"
            )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Take a whole state dict, under transformers' names, and verify that the engine holds it afterwards.

        At a small learning rate, stale weights would hide in the log-probs' rounding noise for many steps.
        """
        sent = []

        def tally() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if not (name == "lm_head.weight" and self.spec.config.tie_word_embeddings):
                    sent.append(_checksum(tensor.to(self.dtype)))
                yield name, tensor

        self._load(tally())
        held = [_checksum(tensor.to(self.dtype)) for tensor in self._weights()]
        if torch.stack(sent).sum(0).tolist() != torch.stack(held).sum(0).tolist():
            raise UserError(
                f"{self.spec.name}: after a sync, the engine's weights differ from the trainer's, so it would sample "
                "from another policy than the one being trained. Install the versions of vLLM and transformers that "
                "pyproject.toml names, or use --engine transformers. The last checkpoint is unaffected."
            )

    @abstractmethod
    def _sample(self, requests: list[Request]) -> list[Sample]:
        """The tokens and their log-probs for every seed of every request, in order."""

    @abstractmethod
    def _score(self, requests: list[Request]) -> list[list[float]]:
        """The total log-prob of each request's candidates."""

    @abstractmethod
    def _load(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        """Take the weights, and forget whatever was computed from the old ones."""

    @abstractmethod
    def _weights(self) -> Iterator[Tensor]:
        """Each weight that the engine computes with, once, in any layout."""


def _checksum(tensor: Tensor) -> Tensor:
    """Exact sums over the values' bit patterns, which fusing, transposing and zero padding leave unchanged."""
    total = torch.zeros(2, dtype=torch.long, device=tensor.device)
    for part in tensor.detach().flatten().split(2**24):
        # Adding zero turns -0.0 into 0.0.
        bits = (part + 0).view(torch.int16 if part.element_size() == 2 else torch.int32).long()
        total += torch.stack([bits.sum(), bits.square().sum()])
    return total
