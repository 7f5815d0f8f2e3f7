"""A study's folder, which one command at a time may use, and only for the experiment that began in it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runtime.errors import UserError, refuse_changes
from runtime.files import locked, read_json, write_text

STUDY_FORMAT = 1


@contextmanager
def claimed(out: Path, study: str, experiment: dict[str, Any], begun: bool = True) -> Iterator[None]:
    """Record the `experiment`, or refuse to go on with another. One that hasn't `begun` has nothing to lose."""
    path = out / "study.json"
    record = json.loads(json.dumps({"format": STUDY_FORMAT, "study": study} | experiment, default=str))
    if not path.exists() and out.is_dir() and any(not each.name.startswith(".") for each in out.iterdir()):
        raise UserError(f"{out} holds other files; give --out a folder of its own")
    with locked(out / ".lock", out):
        old = read_json(path) if path.exists() else record
        if not isinstance(old, dict) or (old.get("format"), old.get("study")) != (STUDY_FORMAT, study):
            raise UserError(f"{path} is of another study, or of a later format; use another --out")
        changes = [f"{key}: was {old[key]}, now {new}" for key, new in record.items() if old.get(key, new) != new]
        refuse_changes(out, changes if begun else [])
        write_text(path, json.dumps(record, indent=2) + "\n")
        yield
