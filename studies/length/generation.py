"""Greedy captions, unconstrained and constrained.

The paper doesn't say how it constrains length. Here a caption stops after the last sentence that fits a budget of
words, and each model gets the budget that brings its mean length closest to one target. Decoding is greedy, so that is
a prefix of its unconstrained caption, and needs no second pass.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from grpo import Settings
from metrics.benchmarks.captions import Caption
from metrics.items import count_words
from runtime.chat import ChatSettings
from runtime.chat.asks import TOO_LONG, Ask
from runtime.chat.models import ChatModels
from runtime.data.sentences import sentences_as_written
from runtime.errors import UserError
from studies.length.corpus import LONG, SYNTHETIC

PROMPT = Settings.prompt
VIEWS = CONSTRAINED, UNCONSTRAINED = "constrained", "unconstrained"

_TARGET = 0.9  # of the shorter long model's mean length, as the paper's 33 is of 37
_RUNNING = ChatSettings(engine="transformers", batch_size=64)


def write_captions(model: str, images: Sequence[Path], max_new_tokens: int, folder: Path) -> list[Caption]:
    """The replies are kept in `folder`, so a second call replays them."""
    with ChatModels(_RUNNING, folder / "replies.jsonl") as models:
        replies = models.ask(model, [Ask(PROMPT, each, max_new_tokens=max_new_tokens) for each in images], "Captioning")
    if problem := next((reply.problem for reply in replies if reply.problem), None):
        remedy = "; lower --max-new-tokens" * (problem == TOO_LONG.problem)
        raise UserError(f"{model} wrote no caption, since {problem}{remedy}")
    return [
        Caption(str(each), reply.text, model=model, truncated=reply.truncated)
        for each, reply in zip(images, replies, strict=True)
    ]


def constrain(captions: dict[str, list[Caption]]) -> dict[str, list[Caption]]:
    """Each source's captions, cut so that the two long models' mean lengths are about equal."""
    target = _TARGET * min(fmean(count_words(each.text) for each in captions[source]) for source in (LONG, SYNTHETIC))
    return {source: _cut_to_mean(own, target) for source, own in captions.items()}


def _cut_to_mean(captions: list[Caption], target: float) -> list[Caption]:
    """A first sentence always stays. Of budgets that do equally well, the largest is taken."""
    sentences = [sentences_as_written(each.text) or [""] for each in captions]
    ends = [list(itertools.accumulate(map(count_words, own))) for own in sentences]

    def kept(budget: int) -> list[int]:
        return [max(1, sum(end <= budget for end in own)) for own in ends]

    def miss(budget: int) -> float:
        return abs(fmean(own[n - 1] for own, n in zip(ends, kept(budget), strict=True)) - target)

    budget = min(sorted({0, *itertools.chain(*ends)}, reverse=True), key=miss)
    return [
        caption if n == len(own) else dataclasses.replace(caption, text=" ".join(own[:n]), truncated=False)
        for caption, own, n in zip(captions, sentences, kept(budget), strict=True)
    ]
