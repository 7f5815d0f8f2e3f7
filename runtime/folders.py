"""A folder serves one command at a time, and only the experiment that began in it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from runtime.errors import UserError
from runtime.files import read_json, writing
from runtime.settings import flag


@contextmanager
def locked(lock: Path, subject: Path) -> Iterator[None]:
    """Keep other commands away from `subject`."""
    guard = filelock.FileLock(lock)
    with writing(subject):
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            guard.acquire(timeout=3)  # the ranks of a killed run need a moment to go
        except filelock.Timeout:
            raise UserError(f"{subject} is in use by another run; wait for it, or use another --out") from None
    try:
        yield
    finally:
        guard.release()


@contextmanager
def claimed(folder: Path, record: str, outputs: Sequence[str] = ("[!.]*",)) -> Iterator[None]:
    """Lock the folder. Without its `record` it is someone else's, and must hold none of the patterns in `outputs`."""
    taken = [path.relative_to(folder) for pattern in outputs for path in folder.glob(pattern)]
    if taken and not (folder / record).exists():
        raise UserError(f"{folder} holds {taken[0]} but no {record} of this command; give --out a folder of its own")
    with locked(folder / ".lock", folder):
        yield


def read_record(path: Path, **expected: Any) -> dict[str, Any]:
    """What a folder says of its experiment, or nothing if it is new. `expected` gives its format and its kind."""
    if not path.exists():
        return {}
    record = read_json(path)
    for key, value in expected.items():
        if not isinstance(record, dict) or record.get(key) != value:
            raise UserError(
                f"{path} is another command's, or a later release's: its {key} isn't {value}. Use another --out"
            )
    return record


def as_recorded(values: dict[str, Any]) -> dict[str, Any]:
    """As JSON gives them back, with paths as text and tuples as lists."""
    return json.loads(json.dumps(values, default=str))


def refuse_changes(folder: Path, then: dict[str, Any], now: dict[str, Any], values: bool = True) -> None:
    """Refuse any of `now` that was otherwise `then`. Without `values`, they stand for the content of files."""
    changes = ""
    for name, value in now.items():
        if then.get(name, value) != value:
            changes += f"  {flag(name)}: " + (f"was {then[name]}, now {value}\n" if values else "its content differs\n")
    if changes:
        raise UserError(
            f"{folder} holds a different experiment:\n{changes}Restore these to resume it, or use another --out."
        )
