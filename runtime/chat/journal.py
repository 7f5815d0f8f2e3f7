"""The log of replies: a JSON Lines file with each reply under its key."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from runtime.chat.asks import Reply
from runtime.chat.store import Store
from runtime.errors import UserError
from runtime.files import append_lines, writing

JOURNAL_FORMAT = 1

_FIELDS = ("text", "value", "truncated", "problem")
_LINE_START = b'{"format": 1, "key": "'


class Journal:
    """The replies in the file at `path`, which only one command may have open."""

    def __init__(self, path: Path) -> None:
        """Read the file, and drop a last line that a kill cut short."""
        self._path, self._index, size = path, Store(), 0
        for line, end in read_journal(self._path):
            self._remember(line)
            size = end
        if self._path.exists() and size < self._path.stat().st_size:
            with writing(self._path):
                os.truncate(self._path, size)

    def get(self, key: str) -> Reply | None:
        saved = self._index.get(key)
        return Reply(**json.loads(saved)) if saved else None

    def save(self, replies: dict[str, Reply], old_keys: dict[str, str] | None = None) -> None:
        """A reply that has one of `old_keys` is no longer found under it."""
        lines = []
        for key, reply in replies.items():
            line = {"format": JOURNAL_FORMAT, "key": key} | {name: getattr(reply, name) for name in _FIELDS}
            line |= {"own_temperature": True} if reply.own_temperature else {}
            lines.append(line | {"replaces": old_keys[key]} if old_keys else line)
        if lines:
            append_lines(self._path, lines)
        for line in lines:
            self._remember(line)

    def _remember(self, line: dict[str, Any]) -> None:
        fields = {name: line[name] for name in (*_FIELDS, "own_temperature") if name in line}
        self._index.put(line["key"], json.dumps(fields).encode())
        if "replaces" in line:
            self._index.put(line["replaces"], b"")


def read_journal(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line, with the place where it ends. A file that is something else is refused."""
    if not path.exists():
        return
    size = 0
    with writing(path), path.open("rb") as file:
        for number, text in enumerate(tqdm(file, "Reading replies", delay=2, mininterval=2, leave=False), 1):
            size += len(text)
            is_cut = not text.endswith(b"\n") and _LINE_START.startswith(text[: len(_LINE_START)].rstrip(b"\0"))
            if is_cut or not text.strip():
                continue
            try:
                line = json.loads(text)
                is_reply = line["format"] == JOURNAL_FORMAT and line.keys() >= {"key", *_FIELDS}
            except (KeyError, TypeError, ValueError):
                is_reply = False
            if not is_reply:
                raise UserError(
                    f"{path}:{number}: this isn't a saved reply that this version reads. If the line is damaged, "
                    "repair or delete it. If the file is something else, move it or use another --out"
                )
            yield line, size
