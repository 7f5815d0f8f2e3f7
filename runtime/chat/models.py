"""Put questions to several models, one loaded at a time, and never pay twice for a reply.

Each reply is saved under a hash of all that it depends on. A command that is run again therefore goes on where it
stopped, and one whose captions, images, prompts or weights have changed asks anew for just what has changed.
"""

import dataclasses
import functools
import hashlib
import json
import os
import random
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from runtime.chat.asks import Ask, Reply, parse_reply
from runtime.chat.endpoint import NO_REPLY, REFUSED, RESUMES, split_endpoint, without_reasoning
from runtime.chat.journal import Journal
from runtime.chat.settings import ChatSettings
from runtime.chat.weights import needs_export, precision_for, thinks_by_default
from runtime.chat.workers import Workers, engine_for
from runtime.data.images import read_image_bytes
from runtime.errors import UserError, warn
from runtime.folders import locked
from runtime.gpus import visible_gpus
from runtime.identity import model_identity
from runtime.migrations import older_reply_setups
from runtime.progress import progress

_FAILURES_IN_A_ROW = 20  # after so many, see whether the model works at all


class ChatModels:
    """Use it as a context manager. `journal` is the JSON Lines file that keeps the replies.

    It ends with an error if a server failed to give some reply, so write what there is before leaving it.
    """

    def __init__(self, settings: ChatSettings, journal: Path) -> None:
        self._settings, self._path = settings, journal
        self._workers: dict[str, Workers] = {}  # of the one model that is loaded
        # A checkpoint's export. Its place is fixed, so that what a kill leaves behind goes with the next run.
        self._scratch, self._export = journal.with_name(f".{journal.name}.export"), ExitStack()
        self._answered: dict[str, Ask] = {}  # by model, one that it has answered
        self._endpoints: set[str] = set()
        self._asked, self._unsaved = Counter[str](), defaultdict[str, list[str]](list)  # by model
        self._image_hash = functools.cache(lambda path: hashlib.sha256(read_image_bytes(path)).hexdigest())
        self._describe = functools.cache(lambda model, state: (model_identity(model), precision_for(model)))
        self._thought = functools.cache(thinks_by_default)

    def __enter__(self) -> "ChatModels":
        with ExitStack() as lock:
            lock.enter_context(locked(self._path.with_name(f".{self._path.name}.lock"), self._path))
            self._journal = Journal(self._path)
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._lock = lock.pop_all()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.unload(failed=failure is not None)
        self._lock.close()
        kinds = defaultdict[str, list[str]](list)
        for problems in self._unsaved.values():
            for problem in problems:
                kinds[problem.partition(" (")[0]].append(problem)
        for problems in kinds.values():
            warn(f"a rerun asks again for {len(problems):,} of the replies, since {problems[0]}")
        if failure is None and (lost := kinds.get(NO_REPLY)):
            raise UserError(
                f"The job isn't finished: {len(lost):,} of the replies never came, since {lost[0]}. {RESUMES}"
            )

    def missing_shares(self) -> dict[str, float]:
        """By model, the share of its replies that a rerun would ask for again."""
        return {model: len(problems) / self._asked[model] for model, problems in self._unsaved.items() if problems}

    def ask(self, model: str, asks: list[Ask], label: str = "Asking") -> list[Reply]:
        """A reply to each ask. Keep asks about one image together, so that it is read once."""
        if split_endpoint(model):
            self._endpoints.add(model)
            self._settings.refuse_shared_key(self._endpoints)
        keys, replies = self._look_up(model, asks)
        pending = {key: ask for key, ask in zip(keys, asks, strict=True) if key not in replies}
        if replies:
            self._answered.setdefault(model, asks[keys.index(next(iter(replies)))])
        self._asked[model] += (total := len(replies) + len(pending))
        if pending:
            with progress(None, label, initial=len(replies), total=total, unit=" replies") as bar:
                replies |= self._run(model, pending, bar.update)
        return [replies[key] for key in keys]

    def unload(self, failed: bool = False) -> None:
        """Free the GPUs. Asking another model does so too."""
        with self._export:
            if self._workers:
                self._workers.popitem()[1].close(failed)

    def _look_up(self, model: str, asks: list[Ask]) -> tuple[list[str], dict[str, Reply]]:
        """Each ask's key, and the saved replies by key."""
        s, (identity, precision) = self._settings, self._describe(model, _state(model))
        setup = [[identity], engine_for(model, s), s.max_pixels, s.context, s.constrain]
        older = []
        if precision:  # an endpoint has none that we know
            setup.append(precision)
            older = older_reply_setups(model, setup, bool(visible_gpus()))
        keys, replies, old_keys = [], {}, {}
        for ask in asks:
            keys.append(key := self._key(setup, ask))
            reply = self._journal.get(key)
            for each in older:
                found = None if reply else self._journal.get(old := self._key(each, ask))
                if found and not (ask.chat and self._thought(model)):
                    reply, old_keys[key] = found, old
            if reply and not precision and (reply.problem or reply.text != without_reasoning(reply.text)):
                reply = dataclasses.replace(reply, text=without_reasoning(reply.text), problem="")
                reply = parse_reply(ask, reply)  # by today's rules, which may be wider than when it was saved
            if reply and (precision or reply.text):  # older logs hold endpoints' empty replies
                replies[key] = reply
        self._journal.save({key: replies[key] for key in old_keys}, old_keys)
        return keys, replies

    def _run(self, model: str, pending: dict[str, Ask], advance: Callable[[int], object]) -> dict[str, Reply]:
        """Save the final replies as they come."""
        if model not in self._workers:
            self.unload()
            self._workers[model] = Workers(self._whole(model), self._settings)
        keys, replies, failures, in_a_row = list(pending), dict[str, Reply](), [], 0
        for batch in self._workers[model].run(list(pending.values())):
            self._journal.save({keys[i]: reply for i, reply in batch if reply.final})
            for i, reply in batch:
                replies[keys[i]], in_a_row = reply, 0 if reply.final else in_a_row + 1
                if reply.final:
                    self._answered[model] = pending[keys[i]]
                else:
                    failures.append((pending[keys[i]], reply.problem))
            advance(len(batch))
            if in_a_row == _FAILURES_IN_A_ROW:  # neighbours are about one image, so any other ask is a fairer trial
                self._require_working(model, self._answered.get(model) or pending[random.choice(keys)])
        if model not in self._answered:
            raise self._failure(model, *failures[0])
        if any(problem.startswith(REFUSED) for _, problem in failures):
            self._require_working(model, self._answered[model])
        self._unsaved[model] += [problem for _, problem in failures]
        return replies

    def _require_working(self, model: str, trial: Ask) -> None:
        """A failure is about its own prompt only if the model still answers another."""
        (reply,) = self._workers[model].answer([trial])
        if reply.problem.startswith((REFUSED, NO_REPLY)):
            raise self._failure(model, trial, reply.problem)

    def _failure(self, model: str, ask: Ask, problem: str) -> UserError:
        if model in self._answered:
            return UserError(f"{model} has stopped answering: {problem}. {RESUMES}")
        has_schema = self._settings.constrain and problem.startswith(REFUSED) and (ask.schema or ask.choices)
        remedy = f". If it takes no JSON schema, use {self._settings.FLAG_PREFIX}no-constrain" if has_schema else ""
        return UserError(f"{model} answered nothing: {problem}{remedy}")

    def _whole(self, model: str) -> str:
        """The name to load it by."""
        if not needs_export(model):
            return model
        from runtime.chat.exporting import exported  # loads torch

        return self._export.enter_context(exported(model, self._scratch))

    def _key(self, setup: list[Any], ask: Ask) -> str:
        fields = vars(ask) | {"image": ask.image and self._image_hash(ask.image)}
        return hashlib.sha256(json.dumps([setup, fields]).encode()).hexdigest()[:32]


def _state(model: str) -> str:
    """This changes when a model's folder does."""
    files = sorted(path for path in Path(model).iterdir() if path.is_file()) if os.path.isdir(model) else []
    return str([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])
