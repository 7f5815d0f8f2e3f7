"""Writes that survive a kill or a full disk: a half-written file or folder never bears its name."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from runtime.errors import UserError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{path}: can't write: {error}. What was saved before is intact; "
            "make room or fix the folder, then run the same command again"
        ) from error


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """A hidden path beside `path`, at which nothing is left afterwards."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _delete(scratch)
            yield scratch
    finally:
        _delete(scratch)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path. The file made there then takes `path`'s place, and so does a folder, if that is free."""
    with scratch_for(path) as scratch:
        yield scratch
        move(scratch, path)


def move(scratch: Path, path: Path) -> None:
    """Rename a file or a folder, once it is safely on disk."""
    for each in [*scratch.rglob("*"), scratch]:
        _flush(each)
    path.parent.mkdir(exist_ok=True)
    scratch.replace(path)
    _flush(path.parent)


def remove_folder(path: Path) -> None:
    """It is renamed first, so that a half-deleted one is never taken for a whole one."""
    with scratch_for(path) as doomed:
        path.rename(doomed)


def remove_leftovers(folder: Path) -> None:
    """Delete what a killed process was writing or deleting in `folder`."""
    for path in folder.glob(".*.partial"):
        _delete(path)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def user_cache() -> Path:
    """For what only saves time, and may be deleted."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cccaption")


def path_from(file: Path, image: Path) -> str:
    """The way to `image` from the folder of `file`, as data files give it. A linked image keeps its own name."""
    return Path(os.path.relpath(image.parent.resolve() / image.name, file.parent.resolve())).as_posix()


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: can't read it: {error}; restore the file, or use another --out") from error


def append_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(as_lines(rows))
        file.flush()
        os.fsync(file.fileno())


def write_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    write_text(path, as_lines(rows))


def as_lines(rows: list[dict[str, Any]]) -> str:
    """JSON has no NaN or infinity, so such a figure is written as null."""
    lines = []
    for row in rows:
        unwritable = [key for key, value in row.items() if isinstance(value, float) and not math.isfinite(value)]
        lines.append(json.dumps(row | dict.fromkeys(unwritable), ensure_ascii=False) + "\n")
    return "".join(lines)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The rows of a log written here. A last line that was cut short is left out."""
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise UserError(f"{path}:{number}: this line is damaged ({error}); repair or delete it") from error
    return rows


def recover_log(path: Path, keep: Callable[[dict[str, Any]], bool] = lambda line: True) -> list[dict[str, Any]]:
    """Ready a log for more lines: drop a last one that a kill cut short, and those not to `keep`. Returns the rest."""
    lines = read_lines(path)
    kept = list(filter(keep, lines))
    if path.exists() and (len(kept) < len(lines) or not path.read_bytes().endswith(b"\n")):
        write_lines(path, kept)
    return kept


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()
