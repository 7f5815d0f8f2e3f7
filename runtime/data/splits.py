"""The examples that a run's settings name, or else the built-in ones."""

import importlib.util
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from runtime.data.copies import Fingerprint, Gallery, take_fingerprint
from runtime.data.dataset import Dataset, Example, load_dataset
from runtime.data.images import in_threads
from runtime.errors import UserError, warn
from runtime.files import read_lines
from runtime.progress import waiting
from runtime.seeds import random_stream
from runtime.settings import RunSettings

# Six photos that scikit-image ships, with model-labelled queries and captions.
EXAMPLE_FILE = Path(__file__).parent.with_name("example.jsonl")


@waiting("Checking the data and its images")
def load_splits(
    settings: RunSettings, unpack_to: Path | None, is_resumed: bool = False, by_split: bool = True
) -> tuple[Dataset, Dataset | None]:
    """Check both files whole. The built-in example has nothing to hold out, so it is scored on itself.

    A run that `is_resumed` with its validation data goes on even if no image of it is held out.
    Without `by_split`, a file that mixes splits is taken whole.
    """
    if settings.val_data and not unpack_to:  # looking for copies takes files
        with tempfile.TemporaryDirectory(prefix="cccaption-") as scratch:
            return load_splits(settings, Path(scratch), is_resumed, by_split)
    options: dict[str, Any] = {"skip_bad_rows": settings.skip_bad_rows, "image_root": settings.image_root}
    loaded: dict[str, Dataset] = {}
    problems = []
    for split, path in {"train": settings.data, "validation": settings.val_data}.items():
        if not path:
            continue
        try:
            loaded[split] = load_dataset(path, unpack_to=unpack_to, split=split if by_split else None, **options)
        except UserError as error:
            problems.append(str(error))
            continue
        if skipped := loaded[split].skipped:
            print(*skipped, f"{path}: bad rows skipped: {len(skipped):,}", sep="\n", file=sys.stderr)
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))
    if settings.image_root and not loaded:
        warn("--image-root has no effect on the built-in example")
    training = loaded["train"] if settings.data else load_dataset(EXAMPLE_FILE, image_root=example_photos())
    if not settings.val_data:
        return training, None if settings.data else training
    return training, _held_out(loaded["validation"], training, settings.val_data, is_resumed)


def _held_out(validation: Dataset, training: Dataset, path: Path, is_resumed: bool) -> Dataset:
    """Without the training images and their copies, even resized or recompressed ones."""

    def fingerprints(dataset: Dataset) -> list[Fingerprint]:
        return list(in_threads(lambda each: take_fingerprint(each.name, each.image), dataset.examples))

    originals = in_threads(Gallery(fingerprints(training)).original_of, fingerprints(validation))
    kept = [i for i, original in enumerate(originals) if original is None]
    left_out = len(validation.examples) - len(kept)
    if not kept and not is_resumed:
        raise UserError(f"--val-data {path}: all its images are in the training data too; give other images, or none")
    if left_out:
        outcome = "and are left out of validation" if kept else "so the run goes on without validation"
        count = f"{left_out:,} of its {len(validation.examples):,} images"
        print(f"{path}: {count} are in the training data too, {outcome}", file=sys.stderr)
    return replace(validation.only(kept), left_out=left_out)


def subset(dataset: Dataset, limit: int | None, seed: int = 0, of_rows: bool = False) -> Dataset:
    """A seeded choice of `limit` examples, or of the examples of so many rows. A smaller one lies within a larger."""
    pool = dataset.rows if of_rows else range(len(dataset.examples))
    chosen = [pool[i] for i in random_stream(seed, "subset").permutation(len(pool))[:limit]]
    return dataset.only(set(chosen))


def example_photos() -> Path:
    """The folder of the photos, which stay in their own package."""
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise UserError("The example's photos come with scikit-image: pip install scikit-image")
    return Path(package.origin).parent / "data"


def captioned_examples() -> list[tuple[Example, str]]:
    """Each example with a true caption, which answers its first four queries."""
    examples = load_dataset(EXAMPLE_FILE, image_root=example_photos()).examples
    return [(example, line["caption"]) for example, line in zip(examples, read_lines(EXAMPLE_FILE), strict=True)]
