"""Deal each batch out to the ranks, and prepare the next batch's images while this one is in use."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from runtime.cluster.ranks import Cluster
from runtime.data import Example
from runtime.data.images import Picture, load_picture
from runtime.engine import Engine
from runtime.progress import progress
from runtime.seeds import random_stream

_KEPT_IMAGES = 64  # a small data set is prepared once for all epochs


@dataclass(frozen=True)
class LoadedExample:
    index: int  # in the data set
    position: int  # in the batch of all ranks
    example: Example
    picture: Picture


@dataclass(frozen=True)
class Schedule:
    """Which examples each step takes. It follows from the seed, so a step's number is the position in the data."""

    examples: int
    per_step: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.per_step)

    def epoch(self, step: int) -> int:
        """Steps count from 1 and epochs from 0."""
        return (step - 1) // self.steps_per_epoch

    def batch(self, step: int) -> list[int]:
        """An epoch takes every example once, so its last batch may be smaller."""
        order = random_stream(self.seed, "order", self.epoch(step)).permutation(self.examples)
        start = (step - 1) % self.steps_per_epoch * self.per_step
        return order[start : start + self.per_step].tolist()


class Loader:
    def __init__(self, cluster: Cluster, max_pixels: int, sweep_size: int = 10) -> None:
        self._cluster, self._sweep_size = cluster, max(sweep_size, 8)
        self.picture = functools.lru_cache(_KEPT_IMAGES)(functools.partial(load_picture, max_pixels=max_pixels))

    def stream(
        self, examples: Sequence[Example], batches: Iterable[Sequence[int]], engines: Sequence[Engine]
    ) -> Iterator[list[LoadedExample]]:
        """This rank's share of each batch, which may be empty, with its images ready for `engines`."""

        def load(batch: Sequence[int]) -> list[LoadedExample]:
            mine = list(enumerate(batch))[self._cluster.rank :: self._cluster.size]
            items = [
                LoadedExample(index, at, examples[index], self.picture(examples[index].image)) for at, index in mine
            ]
            for item in items:
                for engine in engines:
                    engine.prepare(item.picture)
            return items

        # A second team of torch's threads would slow the first.
        with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as background:
            futures = (background.submit(load, batch) for batch in batches)
            current = next(futures, None)
            while current:
                following = next(futures, None)
                yield current.result()
                current = following

    def sweep(
        self, examples: Sequence[Example], engines: Sequence[Engine], start: int = 0, label: str = ""
    ) -> Iterator[list[LoadedExample]]:
        """The same for all examples from `start`, in their order, under a progress bar."""
        indices = range(len(examples))
        batches = [indices[first : first + self._sweep_size] for first in indices[start :: self._sweep_size]]
        yield from progress(self.stream(examples, batches, engines), label, total=len(batches), unit=" batches")
