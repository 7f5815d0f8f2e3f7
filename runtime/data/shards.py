"""The Parquet files that make up one data set, as Hugging Face or Spark writes them."""

import glob
import re
from collections import Counter
from pathlib import Path

from runtime.data.images import IMAGE_FIELDS, find_files, is_image
from runtime.errors import UserError, warn

SHARD = re.compile(r"(.+-\d+-of-\d+(-\w+)?|\d+|part-\d+-.+)\.parquet")
_NUMBERED = re.compile(r"-(\d+)-of-(\d{1,6})\b")


def find_shards(path: Path, split: str | None = None) -> list[Path]:
    """The Parquet files of a folder, or of a pattern such as data/train-*. A file or a folder of images has none."""
    if path.is_dir():
        found = find_files(path)
    elif "*" in str(path) and not path.exists():
        found = [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]
    else:
        return []
    files = [file for file in found if file.suffix == ".parquet" and file.stem != "metadata"]
    if images := sum(map(is_image, found)):
        if not (files := list(filter(_holds_the_rows, files))):
            return []
        warn(f"{path} is read as its Parquet rows. Its {images:,} image files count only where a row names them")

    files = [file for file in files if named_split(file) == split] or files
    splits = sorted({split_of(file) for file in files})
    folders = sorted({file.parent for file in files})
    if len(splits) > 1 or (len(folders) > 1 and path.is_dir()):
        parts = ", ".join(splits if len(splits) > 1 else [folder.name for folder in folders])
        pattern = files[0].with_name(re.sub(r"(\d+(-.*)?)?\.parquet$", "*", files[0].name))
        raise UserError(f"{path} holds several splits or subsets ({parts}); name one, in quotes, as in '{pattern}'")
    for folder in folders:
        require_whole([file for file in files if file.parent == folder])
    return files


def require_whole(shards: list[Path]) -> None:
    """Refuse the shards of one split if their names show that one is missing, or is there twice."""
    if numbered := [match for shard in shards if (match := _NUMBERED.search(shard.name))]:
        numbers, total = [match[1] for match in numbered], max(int(match[2]) for match in numbered)
        first = int(max(map(int, numbers)) >= total and 0 not in map(int, numbers))  # some programs count from 1
        before, after = f"{split_of(shards[0])}-", f"-of-{total:0{len(numbered[0][2])}}"
        last = first + total - 1
    else:
        numbers, before, after = [shard.stem for shard in shards if shard.stem.isdecimal()], "", ".parquet"
        if not any(number.startswith("0") or number == "1" for number in numbers):  # years, say, are no series
            return
        first, last = min(1, *map(int, numbers)), max(map(int, numbers))
    counts = Counter(map(int, numbers))
    for number in range(first, last + 1):
        if counts[number] != 1:
            name = f"{before}{number:0{len(numbers[0])}}{after}"
            fault = f"is there {counts[number]} times; keep one" if counts[number] else "is missing; get it again"
            raise UserError(f"{shards[0].parent}: the shard {name} {fault}")


def split_of(file: Path) -> str:
    """What a file's name shares with its fellow shards: "train" for train-00000-of-00004 or train/0000, or "part"."""
    name = re.sub(r"(^|[-_.])\d+(-of-\d+.*)?$|(?<=^part)-\d+-.*", "", file.stem)
    return name or file.absolute().parent.name


def named_split(file: Path) -> str:
    """The split that a file's name gives or, if that says nothing, its folder's."""
    return file.absolute().parent.name if (name := split_of(file)) in ("part", "data", "metadata") else name


def _holds_the_rows(file: Path) -> bool:
    """Whether a file that lies among images is the data set, and not just a table about them."""
    import pyarrow.parquet

    try:
        schema = pyarrow.parquet.read_schema(file)
    except (pyarrow.ArrowException, OSError):
        return True  # so that reading it names the damage
    columns = [str(each.type) for each in schema if each.name in (*IMAGE_FIELDS, "image_1")]
    return any("binary" in kind or SHARD.fullmatch(file.name) for kind in columns)
