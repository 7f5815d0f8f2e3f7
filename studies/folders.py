"""A study's folder, with the record of its experiment."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runtime.files import write_json
from runtime.folders import as_recorded, claimed, read_record, refuse_changes
from runtime.identity import DIGEST, aligned, with_digests

STUDY_FORMAT = 1


@contextmanager
def study_folder(out: Path, study: str, experiment: dict[str, Any], begun: bool = True) -> Iterator[None]:
    """Record the `experiment`, or refuse to go on with another. One that hasn't `begun` has nothing to lose."""
    head, experiment = {"format": STUDY_FORMAT, "study": study}, as_recorded(with_digests(experiment))
    with claimed(out, "study.json"):
        then = read_record(out / "study.json", **head)
        if begun:
            now = aligned(experiment, then)
            refuse_changes(out, _digests(then), _digests(now), values=False)
            refuse_changes(out, then, now)
            experiment = now | experiment  # a model's folder may be gone, and its digest stays
        write_json(out / "study.json", head | experiment)
        yield


def _digests(record: dict[str, Any]) -> dict[str, str]:
    return {key.removesuffix(DIGEST): value for key, value in record.items() if key.endswith(DIGEST)}
