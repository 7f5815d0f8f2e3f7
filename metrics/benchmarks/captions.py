"""Read captions, and find the reference that each one is about."""

import filecmp
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from metrics.benchmarks.references import Reference, composed, settle
from runtime.data.images import IMAGE_FIELDS, find_file
from runtime.data.rows import Row, noting, read_object, read_rows
from runtime.data.values import parse_text, pick_field
from runtime.errors import UserError

CAPTIONING = ("prompt", "max_pixels", "max_new_tokens", "temperature")  # the settings that a caption records
OWN_TEMPERATURE = "the endpoint's own"  # recorded where it refused the one that was asked for

_RUN_KEYS = {"revision", "experiment", "settings", "model"}  # another program's field "run" means something else


@dataclass(frozen=True)
class Caption:
    image: str  # as the file wrote it
    text: str
    sample: str = "0"  # tells several captions of one image apart
    model: str = ""
    truncated: bool | None = None
    folder: Path = Path()  # where a relative `image` starts
    place: str = ""
    captioning: dict[str, Any] = field(default_factory=dict, hash=False)  # those of `CAPTIONING` that its row has
    run: dict[str, Any] = field(default_factory=dict, hash=False)  # how its model was trained; only a first row says


@dataclass(frozen=True)
class Case:
    """A caption with what is known about its image."""

    caption: Caption
    reference: Reference


def read_captions(paths: Sequence[Path], bad_rows: list[str] | None = None) -> list[Caption]:
    """Ours, COCO's results (`image_id`), or CapArena's map from file name to caption.

    A bad row is an error, unless there is a list of `bad_rows` for its problem to go to.
    """
    captions = []
    for path in paths:
        if (content := read_object(path)) is None:
            rows = read_rows(path)
        else:
            rows = (Row(f"{path}: {name[:200]!r}", {"image": name, "caption": text}) for name, text in content.items())
        found, problems = [], list[str]()
        for row in rows:
            with noting(problems, row.place):
                found.append(_caption(row, path.parent))
        if not found and problems:
            raise UserError(f"{problems[0]}. No other row of {path} is a caption either")
        if not found:
            raise UserError(f'{path}: no captions in it; write a line {{"image": ..., "caption": ...}} for each')
        settle(problems, bad_rows)
        captions += found
    return captions


def match_captions(
    captions: Sequence[Caption],
    references: Sequence[Reference],
    skip_unmatched: bool = False,
    bad_rows: list[str] | None = None,
) -> tuple[list[Case], int]:
    """The cases in the references' order, and the count of captions skipped.

    A caption names its image by path, or else by a name or file name that only one image has. A name doesn't match
    where the caption's own path leads to a different image.
    """
    by_path, by_name, by_file_name = (defaultdict[str, set[str]](set) for _ in range(3))
    for reference in references:
        image = _real(reference.path)
        by_path[image].add(image)
        for name in {reference.name, *reference.aliases}:
            by_name[composed(name)].add(image)
            by_file_name[_file_name(name)].add(image)

    matched: dict[str, dict[str, Caption]] = defaultdict(dict)
    problems, skipped = [], 0
    for caption in captions:
        name = caption.image.replace("\\", "/")
        path = _real(caption.folder / name)
        # The shards of different data sets are named alike, so there the folder must agree too.
        by_last_part = by_name if "/" in name and ".parquet#" in name else by_file_name
        namesakes = by_name.get(composed(caption.image)) or by_last_part.get(_file_name(name)) or set()
        images = by_path.get(path) or {image for image in namesakes if not _differ(path, image)}
        shown = f"{caption.place}: {caption.image[:200]!r}"
        if len(images) > 1:
            problems.append(f"{shown} could be any of {len(images)} images; give its file's path from the captions")
        elif not images and skip_unmatched:
            skipped += 1
        elif not images:
            cause = "differs from the image of that name in" if namesakes else "isn't an image of"
            problems.append(f"{shown} {cause} --data; correct it, or leave it out with --skip-unmatched")
        elif (first := matched[min(images)].setdefault(caption.sample, caption)) is not caption:
            if first.text == caption.text and first.image != caption.image:
                continue  # two rows of a table that hold the same image
            problems.append(f'{shown} has a caption already, at {first.place}; keep one, or give each its own "sample"')
    settle(problems, bad_rows)
    return [
        Case(caption, reference)
        for reference in references
        for caption in matched.get(_real(reference.path), {}).values()
    ], skipped


def captioning_of(captions: Sequence[Caption]) -> dict[str, Any]:
    """The value of each recorded setting, or a list of its values if the captions differ in it."""
    record = {}
    for name in CAPTIONING:
        found = {each.captioning[name] for each in captions if name in each.captioning}
        if values := sorted(found, key=lambda value: (isinstance(value, str), value)):
            record[name] = values if len(values) > 1 else values[0]
    return record


def run_of_captions(captions: Sequence[Caption]) -> dict[str, Any]:
    """The record of the one run that trained their model, if they have it."""
    records = [each.run for each in captions if each.run]
    is_one = len({each.model for each in captions}) == 1 and all(each == records[0] for each in records)
    return records[0] if records and is_one else {}


def _real(path: Path) -> str:
    return str(path) if "\0" in str(path) else os.path.realpath(find_file(path))


def _differ(one: str, other: str) -> bool:
    """False unless both files can be read."""
    try:
        return os.path.isfile(one) and not filecmp.cmp(one, other, shallow=False)
    except OSError:
        return False


def _file_name(name: str) -> str:
    return composed(name).replace("\\", "/").rpartition("/")[2]


def _caption(row: Row, folder: Path) -> Caption:
    fields = row.fields
    image = parse_text(pick_field(fields, *IMAGE_FIELDS, "image_id"), '"image"')
    text, run = fields.get("caption"), fields.get("run")
    if not isinstance(text, str):
        raise UserError('"caption" is missing or isn\'t text; write it as a string, which may be empty')
    return Caption(
        image,
        parse_text(text, '"caption"') if text.strip() else "",
        parse_text(fields.get("sample") or 0, '"sample"'),
        parse_text(fields["model"], '"model"') if fields.get("model") else "",
        fields["truncated"] if isinstance(fields.get("truncated"), bool) else None,
        folder,
        row.place,
        _captioning(fields.get("captioning") or {}),
        run if isinstance(run, dict) and run.keys() >= _RUN_KEYS else {},
    )


def _captioning(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise UserError(f'"captioning" must be an object, with any of {", ".join(CAPTIONING)}')
    known = {name: record[name] for name in CAPTIONING if record.get(name) is not None}
    for name, value in known.items():
        is_number = isinstance(value, int | float) and 0 <= value < math.inf
        if not (isinstance(value, str) if name == "prompt" else is_number or value == OWN_TEMPERATURE):
            raise UserError(f'"{name}" in "captioning" must be {"text" if name == "prompt" else "a number"}')
    return known
