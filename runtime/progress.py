"""Progress bars, which only the first rank shows."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

_T = TypeVar("_T")


def progress(items: Iterable[Any] | None, label: str, **options: Any) -> tqdm:
    """A bar within another goes when it ends, and a log file gets few redraws."""
    usual = {"leave": None, "mininterval": 0.1 if sys.stderr.isatty() else 5}
    return tqdm(items, label, disable=os.environ.get("RANK", "0") != "0", **(usual | options))


@contextmanager
def waiting(label: str) -> Iterator[None]:
    """For work that can't be counted."""
    with progress(None, label, bar_format="{desc}...", leave=False):
        yield


def in_parts(label: str, images: Sequence[_T], size: int) -> Iterator[Sequence[_T]]:
    """So many images at a time, under one bar."""
    with progress(None, label, total=len(images), unit=" images") as bar:
        for start in range(0, len(images), size):
            yield (part := images[start : start + size])
            bar.update(len(part))
