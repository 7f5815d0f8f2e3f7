"""The sampler's start on disk: in the run's folder as it is measured, and then in the user's cache for later runs."""

import hashlib
import inspect
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from runtime.data import Dataset
from runtime.errors import UserError
from runtime.files import append_lines, read_lines, recover_log, user_cache, write_lines
from runtime.migrations import REVISION, sampler_holds

# With the judge and its prompts, these decide what it answers when it is shown the images.
_SETTINGS = ("sampler_tries", "max_pixels", "judge_context", "precision", "engine", "cuda_graphs")


class SavedStart:
    """For the first rank alone. A result is a pair of an example's index and its contributions."""

    def __init__(self, folder: Path, config: dict[str, Any], dataset: Dataset, measured_by: list[Any]) -> None:
        """`measured_by` are things whose modules measure it, so that a fork of them doesn't get the original's."""
        self._log, self._config = folder / "contributions.jsonl", config
        self._shared = None
        if config["settings"]["sampler_start"] == "image":  # the other start depends on the policy and the seed
            self._shared = user_cache() / "sampler-starts" / f"{_key(config, dataset, measured_by)}.jsonl"

    def load(self) -> list[Any]:
        """As much as has been measured."""
        lines = recover_log(self._log)
        if not all(
            sampler_holds(line, np.concatenate([c for _, c in line["results"]]), self._config) for line in lines
        ):
            write_lines(self._log, lines := [])
        if not lines and self._shared and self._shared.exists():
            print(f"The sampler's start is taken from {self._shared}", flush=True)
            write_lines(self._log, lines := read_lines(self._shared))
        return [result for line in lines for result in line["results"]]

    def add(self, results: list[Any]) -> None:
        append_lines(self._log, [{"revision": REVISION, "results": results}])

    def share(self) -> None:
        """Once it is whole."""
        lines = read_lines(self._log)
        if self._shared and not self._shared.exists() and all("revision" in line for line in lines):
            with suppress(UserError):  # without a cache, the next run is only slower
                write_lines(self._shared, lines)


def _key(config: dict[str, Any], dataset: Dataset, measured_by: list[Any]) -> str:
    s, experiment = config["settings"], config["experiment"]
    judge = experiment["models"]["completeness_judge"], experiment["commits"].get(s["completeness_judge"])
    prompts = [experiment["judge_prompts"][name] for name in ("look", "look_reply")]
    code = [Path(inspect.getfile(each)).read_text("utf-8") for each in measured_by]
    images = [dataset.hashes[example.image] for example in dataset.examples]
    parts = [judge, prompts, code, [s[name] for name in _SETTINGS], dataset.digest, images]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
