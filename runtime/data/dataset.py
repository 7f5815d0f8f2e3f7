"""Load a training set, checking every row and image. docs/data.md gives the formats."""

import hashlib
import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from runtime.data.images import NO_IMAGE_ROOT, check_image, find_file, in_threads, parse_image, row_images, unpack_image
from runtime.data.queries import LETTERS, Query, parse_query, row_queries
from runtime.data.rows import Row, noting, read_rows
from runtime.data.shards import find_shards
from runtime.errors import UserError, warn

_ROWS_AT_ONCE = 64  # bounds the embedded images that are in memory
_HELD_OUT = {"validation": r"(val(id|idation)?|dev|eval(uation)?)(?![a-z])", "test": "test"}  # how such names begin


@dataclass(frozen=True)
class Example:
    """An image and the queries about it."""

    name: str  # the image as the file wrote it, or "row 7" for an embedded one
    image: Path  # absolute
    queries: tuple[Query, ...]


@dataclass(frozen=True)
class Dataset:
    """The images of a data file, in order. Rows whose images have the same bytes make one example."""

    examples: list[Example]
    skipped: list[str]  # a message for each skipped row
    digest: str  # of the parsed queries and the images' bytes, so paths and formatting don't change it
    hashes: dict[Path, str] = field(default_factory=dict, repr=False, compare=False)  # of each image's bytes
    rows: list[int] = field(default_factory=list, repr=False, compare=False)  # for each usable row, its example
    left_out: int = 0  # of validation data, the images that are in the training data too

    def only(self, kept: Collection[int]) -> "Dataset":
        """With just the examples of these indices."""
        places = {index: place for place, index in enumerate(sorted(kept))}
        rows = [places[index] for index in self.rows if index in places]
        return replace(self, examples=[self.examples[index] for index in places], rows=rows)

    def summary(self) -> dict[str, Any]:
        """Counts of images, queries, right answers by letter, and skipped rows."""
        answers = Counter(query.answer for example in self.examples for query in example.queries)
        widest = max((len(query.options) for example in self.examples for query in example.queries), default=0)
        return {
            "images": len(self.examples),
            "queries": answers.total(),
            "answers": {letter: answers[index] for index, letter in enumerate(LETTERS[: max(4, widest)])},
            "skipped": len(self.skipped),
        }


def load_dataset(
    path: Path,
    *,
    skip_bad_rows: bool = False,
    image_root: Path | None = None,
    unpack_to: Path | None = None,
    split: str | None = "train",
) -> Dataset:
    """Read and check a data file or a folder of shards, raising one UserError that lists every problem.

    Image paths start at `image_root`, by default the file's folder. Embedded images are written under `unpack_to`.
    Without it they are only checked, and their `Example.image` names no file.
    Of rows that name several splits, those of `split` are taken: "train" or "validation". None takes all.
    """
    examples: list[Example] = []
    skipped: list[str] = []
    places: dict[str, int] = {}  # of the examples, by their images' hashes
    example_of_row, digest, uses_root = [], hashlib.sha256(), False
    rows = _checked_rows(_parsed_rows(Path(path), image_root, split), unpack_to)
    for row, sha256 in tqdm(rows, "Checking data", unit=" rows", leave=False, disable=None):
        if row.problems:
            skipped.append("\n".join(row.problems))
            continue
        uses_root |= isinstance(row.source, Path) and not Path(row.name).is_absolute()
        example_of_row.append(place := places.setdefault(sha256, len(examples)))
        if place == len(examples):
            image = Path(unpack_to or image_root or Path(path).parent).absolute() / row.key
            examples.append(Example(row.name, image, tuple(row.queries)))
        else:
            joined = dict.fromkeys([*examples[place].queries, *row.queries])
            examples[place] = replace(examples[place], queries=tuple(joined))
        queries = [(query.question, query.options, query.answer) for query in row.queries]
        digest.update(json.dumps([sha256, queries]).encode())

    if not examples:
        first = skipped[0].replace("\n", ". ") if skipped else "Add a row for each image"
        raise UserError(f"{path}: no usable row of training data (docs/data.md). {first}")
    if skipped and not skip_bad_rows:
        count = f"{len(skipped):,} of {len(skipped) + len(example_of_row):,} rows can't be used"
        raise UserError("\n".join([*skipped, f"{count}. Fix them, or leave them out with --skip-bad-rows"]))
    if image_root and not uses_root:
        warn(NO_IMAGE_ROOT.format(path))
    hashes = {examples[place].image: sha256 for sha256, place in places.items()}
    return Dataset(examples, skipped, digest.hexdigest(), hashes, example_of_row)


def is_verbatim(path: Path) -> bool:
    """Whether a file that loads leaves nothing to interpret: each text is read as it stands, on a line of its own."""
    for file in find_shards(path) or [path]:
        for fields in (each for row in read_rows(file) for each in row_queries(row.fields)):
            query, given = parse_query(fields), fields.get("options") or []
            texts = re.sub(r"\n *(- )?[A-J][).] ", "\n", str(fields["question"])).strip().split("\n")
            texts += filter(None, given.values() if isinstance(given, dict) else given)
            if texts != [query.question, *query.options] or fields["answer"] != LETTERS[query.answer]:
                return False
    return True


@dataclass
class _ParsedRow:
    place: str
    name: str = ""
    source: Path | bytes = b""
    key: Path | str = ""  # a file's absolute path, or an embedded image's hash
    queries: list[Query] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def _checked_rows(rows: Iterator[_ParsedRow], unpack_to: Path | None) -> Iterator[tuple[_ParsedRow, str]]:
    """Each row with the hash of its image. Each distinct image is decoded once, several at a time."""

    def check(source: Path | bytes) -> tuple[str, str | None]:
        sha256, problem = check_image(source, embedded=isinstance(source, bytes))
        if isinstance(source, bytes) and unpack_to and not problem:
            unpack_image(source, Path(unpack_to))
        return sha256, problem

    known: dict[Path | str, tuple[str, str | None]] = {"": ("", None)}  # by key; "" is a row with no image
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        new = {row.key: row.source for row in batch if row.key not in known}
        known.update(zip(new, in_threads(check, new.values()), strict=True))
        for row in batch:
            sha256, problem = known[row.key]
            if problem:
                row.problems.append(f"{row.place}: {problem}")
            yield row, sha256


def _parsed_rows(path: Path, image_root: Path | None, split: str | None) -> Iterator[_ParsedRow]:
    shards = find_shards(path)
    if path.is_dir() and not shards:
        raise UserError(f"{path}: this folder has no Parquet shards; cccaption.py writes the queries for images")
    counts = Counter[str | None]()
    for file in shards or [path]:
        root = Path(image_root or file.parent).absolute()
        for row in read_rows(file):
            counts[own := split and _split_of(row)] += 1
            if own in (split, None):
                yield _parse_row(row, root, file.name + ":" if len(shards) > 1 else "")
    others = [name for name in ("validation", "test", "train") if counts[name] and name != split]
    if others and not counts[split] and not counts[None]:  # such as test rows for validation
        yield from _parsed_rows(path, image_root, others[0])
    elif others:
        left_out = ", ".join(f"{counts[name]:,} of {name}" for name in others)
        print(f"{path}: its {split} rows are taken. Rows of other splits are left out: {left_out}", file=sys.stderr)


def _split_of(row: Row) -> str | None:
    """Any name that isn't a held-out split's, such as "restval" or "human", counts as "train"."""
    with suppress(UserError):  # a broken row is reported where it is parsed
        if name := str(row.fields.get("split") or "").strip().lower():
            return next((split for split, start in _HELD_OUT.items() if re.match(start, name)), "train")
    return None


def _parse_row(row: Row, root: Path, shard: str) -> _ParsedRow:
    parsed = _ParsedRow(row.place)
    with noting(parsed.problems, row.place):
        if not (queries := row_queries(row.fields)):
            raise UserError('no queries; give "queries" (or "qas", "qa_list") as a list of at least one')
        for number, fields in enumerate(queries, 1):
            with noting(parsed.problems, f"{row.place}: query {number}"):
                parsed.queries.append(parse_query(fields))
        if isinstance(image := parse_image(row_images(row.fields)), bytes):
            parsed.name, parsed.source = shard + row.place.rpartition(":")[2], image
            parsed.key = hashlib.sha256(image).hexdigest()
        else:
            parsed.name = image
            parsed.source = parsed.key = find_file(root / image.replace("\\", "/"))
    return parsed
