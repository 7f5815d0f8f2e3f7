"""What a metric says about one caption: a line of items.jsonl."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from metrics.benchmarks.captions import Case
from runtime.chat.asks import Reply

LENGTH = "length"  # the score that every caption has, whatever the metric: its count of words

_CJK = "\u3040-\u30ff\u3400-\u9fff"
_ASCII_MARKS = re.sub(r"[\w\s]", "", bytes(range(128)).decode()).encode()
_WORD = re.compile(f"[{_CJK}]|[^\\W{_CJK}][^\\s{_CJK}]*")


@dataclass(frozen=True)
class Item:
    """A score over many items is the sum of its numerators over the sum of its denominators.

    So a pooled score has (hits, tries) here, a mean over captions has (value, 1), and what went unparsed has (0, 0).
    """

    dataset: str
    image: str
    ratios: dict[str, tuple[float, float]]
    caption: str | None = None
    sample: str = "0"
    truncated: bool | None = None
    doubted: list[str] = field(default_factory=list)  # what the caption says and the metric rejects
    missed: list[str] = field(default_factory=list)  # what the caption should have said
    replies: int = 0  # asked of models for this item
    unparsed: list[str] = field(default_factory=list)  # the problem of each reply that couldn't be used
    pairs: list[tuple[float, float]] = field(default_factory=list)  # a judge's scores of a true and a false caption
    details: dict[str, Any] = field(default_factory=dict)
    parts: int = 0  # its questions or the like, of which an unparsed reply loses one; by default its replies


def scored(case: Case, ratios: Mapping[str, tuple[float, float]], replies: Sequence[Reply] = (), **fields: Any) -> Item:
    caption = case.caption
    return Item(
        case.reference.dataset,
        case.reference.name,
        {**ratios, LENGTH: (count_words(caption.text), 1)},
        caption.text,
        caption.sample,
        caption.truncated,
        replies=len(replies),
        unparsed=[reply.problem for reply in replies if reply.problem],
        **fields,
    )


def weighted(item: Item, weight: float) -> Item:
    ratios = {name: (weight * top, weight * bottom) for name, (top, bottom) in item.ratios.items()}
    return dataclasses.replace(item, ratios=ratios)


def share(values: Sequence[float | None]) -> tuple[float, float]:
    """The sum and the count of the values that are known."""
    known = [value for value in values if value is not None]
    return float(sum(known)), len(known)


def as_one(ratio: tuple[float, float]) -> tuple[float, float]:
    """The same ratio with the weight of one caption, or with none if it is undefined."""
    return (ratio[0] / ratio[1], 1) if ratio[1] else (0, 0)


def count_words(text: str) -> int:
    """Words, unlike tokens, compare across models. A Chinese or Japanese character counts as one."""
    if text.isascii():  # the same count, several times sooner
        return len(text.encode().translate(None, _ASCII_MARKS).decode().split())
    return len(_WORD.findall(text))


def first_words(text: str, count: int) -> str:
    """The text up to where the word after these begins."""
    following = next(itertools.islice(_WORD.finditer(text), count, None), None)
    return text[: following.start()].rstrip() if following else text
