"""Read benchmarks as they are published. The content decides the format; docs/evaluation.md lists them."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from metrics.benchmarks import annotations, rows
from metrics.benchmarks.references import Reference, Source, Wanted, settle
from runtime.data.images import FIND_IMAGE, NO_IMAGE_ROOT, check_image, in_threads
from runtime.data.rows import find_header, read_object
from runtime.data.shards import SHARD, find_shards, require_whole, split_of
from runtime.errors import UserError, list_problems, warn

UNPACK_COCO = "unpack COCO's images beside annotations/"  # the remedy for a missing image of `read_coco`


def read_benchmarks(
    paths: Sequence[Path],
    unpack_to: Path,
    *,
    image_root: Path | None = None,
    split: str | None = None,
    wanted: Wanted = "descriptions",
    skip_bad_rows: bool = False,
) -> tuple[list[Reference], Counter[str]]:
    """The images of folders and files, and the count of rows left out by reason. Embedded images go to `unpack_to`.

    Each path is a data set named after it, except that COCO's files form one together, and so do Visual Genome's
    and the shards of one split.
    """
    references: dict[tuple[str, str], Reference] = {}
    left_out: Counter[str] = Counter()
    problems, kept = [], set()
    for dataset, files, are_shards in _data_sets(paths, split):
        source = Source(dataset, unpack_to, image_root, split, wanted, references)
        for file in files:
            source.path, source.prefix = file, f"{_folder_name(file)}/" if are_shards else ""
            _read(source)
        _check_outcome(source)
        problems += source.problems
        kept |= source.kept
        left_out += source.left_out
    settle(problems, [] if skip_bad_rows else None)
    return [each for each in references.values() if each in kept], left_out + Counter({"bad rows": len(problems)})


def _read(source: Source) -> None:
    if source.path.is_dir():
        rows.read_folder(source)
    elif header := find_header(source.path):
        _, source.separator, columns = header
        (rows.read_indexed if "index" in columns else rows.read_plain)(source)
    elif (content := read_object(source.path, annotations.UNUSED)) is None:
        rows.read_plain(source)
    elif "annotations" in content or "images" in content:
        annotations.read_coco_file(source, content)
    else:
        annotations.read_caparena(source, content)


def _check_outcome(source: Source) -> None:
    """Refuse a data set that gave no image, and say which flags did nothing to it."""
    if not source.kept and source.problems:
        raise UserError(f"{source.problems[0]}. No other row of {source.dataset} can be used either")
    if source.split and source.split not in source.splits:
        if not source.kept:
            others = f", only {', '.join(sorted(source.splits)[:10])}" if source.splits else ""
            raise UserError(f"{source.path} has no split {source.split!r}{others}; correct or drop --split")
        warn(f"--split has no effect on {source.path}, whose format has no splits")
    if not source.kept:
        reasons = "".join(f"; it has {reason}" for reason in source.left_out)
        raise UserError(f"{source.path}: no usable image in it{reasons}")
    if source.image_root and not source.uses_root:
        warn(NO_IMAGE_ROOT.format(source.path))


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
        if len(shards) > 1:  # as a shell gives them for a pattern without quotes
            require_whole(shards)
        sets.append((_shards_name(shards), sorted(shards), True) if shards[1:] else (shards[0].stem, shards, False))
    if repeated := [name for name, count in Counter(name for name, _, _ in sets).items() if count > 1]:
        raise UserError(f"Two data paths are named {repeated[0]!r}; a data set is known by that name, so rename one")
    return sets


def _shards_name(shards: list[Path]) -> str:
    """As in ChartQA-test, for ChartQA/data/test-00000-of-00002.parquet and the next."""
    common = Path(os.path.commonpath([each.absolute().parent for each in shards]))
    return f"{_folder_name(common / shards[0].name)}-{split_of(shards[0])}".removesuffix("-part")


def _folder_name(shard: Path) -> str:
    names = [name for name in shard.parent.resolve().parts if name not in ("data", split_of(shard))]
    return names[-1]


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
        warn(f"left out {problem}")
    return [each for each in distinct if each not in problems]
