"""Read benchmarks as they are published. The content decides the format; docs/benchmarks.md lists them."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from metrics.benchmarks import caparena, coco, own_rows, visual_genome, vlmevalkit
from metrics.benchmarks.references import Reference, Source, noting, settle
from metrics.benchmarks.tables import find_header, read_table
from runtime.data.images import FIND_IMAGE, IMAGE_FIELDS, check_image, find_file, find_images, in_threads
from runtime.data.rows import Row, is_json_or_parquet, open_text, read_head, read_object, read_rows
from runtime.data.shards import SHARD, find_shards, split_of
from runtime.data.values import parse_text, pick_field
from runtime.errors import UserError, list_problems

UNPACK_COCO = "unpack COCO's images beside annotations/"  # the remedy for a missing image of `read_coco`


def read_benchmarks(
    paths: Sequence[Path],
    unpack_to: Path,
    *,
    image_root: Path | None = None,
    split: str | None = None,
    with_questions: bool = False,
    skip_bad_rows: bool = False,
    every_image: bool = False,
) -> tuple[list[Reference], Counter[str]]:
    """The images of folders and files, and the count of rows left out by reason. Embedded images go to `unpack_to`.

    Each path is a data set named after it, except that COCO's files form one together, and so do Visual Genome's
    and the shards of one split.
    """
    references: dict[tuple[str, str], Reference] = {}
    left_out: Counter[str] = Counter()
    problems = []
    for dataset, files, are_shards in _data_sets(paths, split):
        has_images, own_problems = False, list[str]()
        for file in files:
            prefix = f"{_folder_name(file)}/" if are_shards else ""
            source = Source(
                file, dataset, unpack_to, image_root, split, with_questions, references, left_out, prefix, every_image
            )
            _read(source)
            has_images |= source.has_images
            own_problems += source.problems
        if not has_images and own_problems:
            raise UserError(f"{own_problems[0]}. No other row of {dataset} can be used either")
        if not has_images:
            raise UserError(f"{files[0]}: no usable image in it" + (f" for --split {split}" if split else ""))
        problems += own_problems
    if problems:
        left_out["bad rows"] = settle(problems, skip_bad_rows)
    return list(references.values()), left_out


def _data_sets(paths: Sequence[Path], split: str | None) -> list[tuple[str, list[Path], bool]]:
    """Each one's name and files, and whether those are shards. A shard alone is a file like any other."""
    sets, siblings = [], dict[tuple[Path, str], list[Path]]()
    for path in paths:
        if shards := find_shards(path, split):
            sets.append((_shards_name(shards), shards, True))
        elif SHARD.fullmatch(path.name):
            shards = siblings.setdefault((path.parent.resolve(), split_of(path)), [])
            if path.name not in [each.name for each in shards]:
                shards.append(path)
        else:
            sets.append((path.resolve().name if path.is_dir() else path.stem, [path], False))
    for shards in siblings.values():
        sets.append((_shards_name(shards), sorted(shards), True) if shards[1:] else (shards[0].stem, shards, False))
    if repeated := [name for name, count in Counter(name for name, _, _ in sets).items() if count > 1]:
        raise UserError(f"Two data paths are named {repeated[0]!r}; a data set is known by that name, so rename one")
    return sets


def _shards_name(shards: list[Path]) -> str:
    """As in ChartQA-test, for ChartQA/data/test-00000-of-00002.parquet and the next."""
    common = Path(os.path.commonpath([each.absolute().parent for each in shards]))
    return f"{_folder_name(common / shards[0].name)}-{split_of(shards[0])}"


def _folder_name(shard: Path) -> str:
    names = [name for name in shard.parent.resolve().parts if name not in ("data", split_of(shard))]
    return names[-1]


def _read(source: Source) -> None:
    path = source.path
    if path.is_dir():
        _read_folder(source)
    elif not read_head(path):
        return
    elif not is_json_or_parquet(path):
        columns = find_header(path)[2]
        if "index" in columns and ("image" in columns or "image_path" in columns):
            vlmevalkit.read(source)
        else:
            _read_rows(source, read_table(path))
    elif (content := read_object(path, coco.UNUSED)) is None:
        _read_rows(source, read_rows(path, keep_bad=True))
    elif "annotations" in content or "images" in content:
        coco.read(source, content)
    else:
        caparena.read(source, content)


def _read_rows(source: Source, rows: Iterable[Row]) -> None:
    for row in rows:
        with noting(source.problems, row.place):
            if row.problem:
                raise UserError(row.problem)
            is_genome = row.fields.keys() & visual_genome.FIELDS and pick_field(row.fields, *IMAGE_FIELDS) is None
            (visual_genome if is_genome else own_rows).read_row(source, row)


def _read_folder(source: Source) -> None:
    """A description may lie beside its image, as a.txt does beside a.jpg, or in Hugging Face's metadata file."""
    folder = source.path
    for name in find_images(folder):
        with noting(source.problems, str(folder)):
            text, beside = "", find_file((folder / name).with_suffix(".txt"))
            if beside.is_file():
                with open_text(beside, errors="strict") as file:
                    text = file.read()
            reference = source.reference(parse_text(name, f"the name {name!r}"), str(folder), folder / name)
            if any(map(str.isalpha, text)):  # a detector's labels are numbers alone
                reference.descriptions.append(parse_text(text, str(beside)))
    for metadata in (folder / "metadata.jsonl", folder / "metadata.csv"):
        if metadata.is_file() and "file_name" in read_head(metadata).lower():
            _read(replace(source, path=metadata, image_root=folder))
            break


def read_coco(folder: Path, split: str, *kinds: str) -> list[Reference]:
    """A split of COCO's own folder, with its annotations of these `kinds`: captions or instances."""
    files = [folder / "annotations" / f"{kind}_{split}.json" for kind in kinds]
    return read_benchmarks(files, folder, image_root=folder / split)[0]


def require_images(
    references: Sequence[Reference], remedy: str = "", if_missing: str = FIND_IMAGE, skip_bad: bool = False
) -> list[Reference]:
    """Decode every image, so that a bad one is found before a model is loaded. Returns the good ones.

    `if_missing` is for a command that has no --image-root. With `skip_bad`, one good image is enough.
    """
    distinct = list(dict.fromkeys(references))
    checks = in_threads(lambda each: check_image(each.path, each.embedded)[1], distinct)
    problems = {each: f"{each.place}: {problem}" for each, problem in zip(distinct, checks, strict=True) if problem}
    if problems and (not skip_bad or len(problems) == len(distinct)):
        raise UserError(list_problems(list(problems.values())).replace(FIND_IMAGE, if_missing) + remedy)
    for problem in problems.values():
        print(f"warning: left out {problem}", file=sys.stderr)
    return [each for each in distinct if each not in problems]
