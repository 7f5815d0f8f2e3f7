"""Put questions to several models, one loaded at a time, and never pay twice for a reply.

Each reply is saved under a hash of all that it depends on. A command that is run again therefore goes on where it
stopped, and one whose captions, images, prompts or weights have changed asks anew for just what has changed.
"""

import functools
import hashlib
import json
import os
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from runtime.chat.asks import Ask, ChatSettings, Reply
from runtime.chat.endpoint import REFUSED, split_endpoint, without_reasoning
from runtime.chat.journal import Journal
from runtime.chat.keys import refuse_shared_key
from runtime.chat.workers import Workers, engine_for
from runtime.data.images import read_image_bytes
from runtime.errors import UserError
from runtime.folders import locked
from runtime.identity import model_identity
from runtime.progress import Advance, progress, scaled


class ChatModels:
    """Use it as a context manager. `journal` is the JSON Lines file that keeps the replies."""

    def __init__(self, settings: ChatSettings, journal: Path) -> None:
        self._settings, self._path, self._journal = settings, journal, Journal(journal)
        self._workers: Workers | None = None
        self._working: set[str] = set()  # models that have replied, so that a refusal is about its prompt
        self._endpoints: set[str] = set()
        self._unsaved = Counter[str]()  # by problem
        self._image_hash = functools.cache(lambda path: hashlib.sha256(read_image_bytes(path)).hexdigest())
        self._identity = functools.cache(lambda model, listing: model_identity(model))

    def __enter__(self) -> "ChatModels":
        with ExitStack() as lock:
            lock.enter_context(locked(self._path.with_name(f".{self._path.name}.lock"), self._path))
            self._journal.load()
            self._lock = lock.pop_all()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.unload(failed=failure is not None)
        self._lock.close()
        for problem, count in self._unsaved.items():
            print(f"warning: a rerun asks again for {count:,} of the replies, since {problem}", file=sys.stderr)

    def ask(self, model: str, asks: list[Ask], label: str | Advance = "Asking") -> list[Reply]:
        """A reply to each ask. Keep asks about one image together, so that it is read once.

        `label` names a progress bar, or advances the caller's own.
        """
        if split_endpoint(model):
            self._endpoints.add(model)
            refuse_shared_key(self._settings, self._endpoints)
        keys, replies = self._look_up(model, asks)
        pending = {key: ask for key, ask in zip(keys, asks, strict=True) if key not in replies}
        total = len(replies) + len(pending)
        if callable(label):
            label(len(replies) / total if total else 1)
        if pending and callable(label):
            replies |= self._run(model, pending, scaled(label, len(pending) / total))
        elif pending:
            with progress(str(label), total, "replies", len(replies)) as advance:
                replies |= self._run(model, pending, advance)

        unsaved = [reply.problem for reply in replies.values() if not reply.final]
        if len(unsaved) < total:
            self._working.add(model)
        if unsaved and model not in self._working:
            has_schema = unsaved[0].startswith(REFUSED) and any(ask.schema or ask.choices for ask in asks)
            remedy = f". If it takes no JSON schema, use {self._settings.FLAG_PREFIX}no-constrain" * has_schema
            raise UserError(f"{model} answered nothing: {unsaved[0]}{remedy}")
        self._unsaved.update(problem.partition(" (")[0] for problem in unsaved)
        return [replies[key] for key in keys]

    def unload(self, failed: bool = False) -> None:
        """Free the GPUs. Asking another model does so too."""
        if self._workers:
            self._workers.close(failed)
        self._workers = None

    def _look_up(self, model: str, asks: list[Ask]) -> tuple[list[str], dict[str, Reply]]:
        """Each ask's key, and the saved replies by key."""
        s, listing = self._settings, _listing(model)
        identity, engine = self._identity(model, str(listing)), engine_for(model, s)
        setup = [engine, s.max_pixels, s.context, s.constrain]
        keys, replies, old_keys = [], {}, {}
        for ask in asks:
            keys.append(key := self._key([[identity], *setup], ask))
            reply = self._journal.get(key)
            if listing and not reply and (reply := self._journal.get(old := self._key([listing, *setup], ask))):
                old_keys[key] = old
            if reply and (engine != "endpoint" or without_reasoning(reply.text)):  # older logs hold empty replies
                replies[key] = reply
        self._journal.save({key: replies[key] for key in old_keys}, old_keys)
        return keys, replies

    def _run(self, model: str, pending: dict[str, Ask], advance: Advance) -> dict[str, Reply]:
        """Save the final replies as they come."""
        if not (self._workers and self._workers.name == model):
            self.unload()
            self._workers = Workers(model, self._settings)
        keys, replies = list(pending), dict[str, Reply]()
        for batch in self._workers.run(list(pending.values())):
            self._journal.save({keys[i]: reply for i, reply in batch if reply.final})
            replies |= {keys[i]: reply for i, reply in batch}
            advance(len(batch) / len(keys))
        return replies

    def _key(self, setup: list[Any], ask: Ask) -> str:
        fields = vars(ask) | {"image": ask.image and self._image_hash(ask.image)}
        return hashlib.sha256(json.dumps([setup, fields]).encode()).hexdigest()[:32]


def _listing(model: str) -> list[Any]:
    """A folder's files with their sizes and times, and its path. In older logs this stands for the model."""
    if split_endpoint(model) or not os.path.isdir(model):
        return []
    files = sorted(path for path in Path(model).iterdir() if path.is_file())
    return [[path.name, path.stat().st_size, path.stat().st_mtime_ns] for path in files] + [str(Path(model).resolve())]
