"""The training and validation examples that a run's settings name."""

import sys
from dataclasses import replace
from pathlib import Path

from runtime.data import Dataset, Example, load_dataset
from runtime.example import EXAMPLE_FILE, example_photos
from runtime.seeds import random_stream
from runtime.settings import RunSettings


def load_splits(settings: RunSettings, unpack_to: Path | None) -> tuple[Dataset, list[Example]]:
    """Check both files whole. The built-in example has nothing to hold out, so it is scored on itself."""

    def load(path: Path) -> Dataset:
        dataset = load_dataset(
            path, skip_bad_rows=settings.skip_bad_rows, image_root=settings.image_root, unpack_to=unpack_to
        )
        if dataset.skipped:
            print(*dataset.skipped, f"{path}: bad rows skipped: {len(dataset.skipped):,}", sep="\n", file=sys.stderr)
        return dataset

    training = load(settings.data) if settings.data else load_dataset(EXAMPLE_FILE, image_root=example_photos())
    if settings.val_data:
        return training, load(settings.val_data).examples
    return training, [] if settings.data else training.examples


def subset(dataset: Dataset, limit: int | None, seed: int) -> Dataset:
    """A seeded choice of `limit` examples, in their order. With one seed, a smaller subset lies within a larger."""
    chosen = random_stream(seed, "subset").permutation(len(dataset.examples))[:limit]
    return replace(dataset, examples=[dataset.examples[i] for i in sorted(chosen)])
