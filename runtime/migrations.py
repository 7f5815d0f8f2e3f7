"""All that is done to read what earlier releases stored. tests/release holds their files.

A stored run resumes with its own settings and with today's corrections. Its config.json, its checkpoints and the lines
of its sampler's start name the `revision` of the corrections that they were written under, and those of the first two
releases name none.
"""

import json
import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from runtime.files import file_digest
from runtime.folders import read_record
from runtime.manifest import Manifest

RUN_FORMAT = 1
REVISION = 1
UNKNOWN_ROW = "unknown"  # in place of the digest of a row that was written without one

# What the code did before each of these existed, for a record that lacks it. A new setting of the experiment goes here.
OLD_PROMPTS = {"letter_reply": "Option", "look_reply": "Option", "score_reply": "", "yesno_reply": ""}
OLD_SETTINGS: dict[str, Any] = {
    "lora_rank": 0,
    "weights": {},
    "normalise_terms": False,
    "sub_captions": "sentences",
    "judge_threshold": 0.5,
    "error_cost": None,
}


def finished_step(folder: Path, config: dict[str, Any]) -> int:
    """The step that the run's final/ was last written at, or 0. Earlier releases left only the files' times."""
    if "revision" in config:
        return config.get("finished", 0)
    saved, exported = sorted(folder.glob("checkpoints/step-*/state.json")), folder / "final" / "config.json"
    if saved and exported.exists() and exported.stat().st_mtime >= saved[-1].stat().st_mtime:
        return int(saved[-1].parent.name.removeprefix("step-"))
    return 0


def takes_splits(config: dict[str, Any]) -> bool:
    """Runs used to take every row of a file that mixes splits, and such a run keeps its rows."""
    return not config or "by_split" in config


def read_otherwise(config: dict[str, Any], paths: dict[str, Any], digests: dict[str, str], rows: int) -> list[str]:
    """The names of a stored run's data files whose `digests` may differ because today's readers are better.

    The old readers are gone, so this tells an edit from that only by another of the `paths`, or count of `rows`.
    """
    if not config or "revision" in config:
        return []
    settings, counts = config["settings"], config["data"]
    names = [name for name in digests if config["experiment"].get(name, digests[name]) != digests[name]]
    if not settings["limit"] and counts["images"] + counts["skipped"] != rows:
        return []
    return [name for name in names if settings[name] == paths[name]]


def upgraded_run(config: dict[str, Any], rows_merge: bool, reread: list[str]) -> tuple[dict[str, Any], list[str]]:
    """A begun run's config.json as it would be written today, and what to tell the user.

    `rows_merge` says that its data has several rows about one image, each of which used to count as an image.
    `reread` is from `read_otherwise`.
    """
    if "revision" in config:
        return config, []
    settings = OLD_SETTINGS | config["settings"]
    notes = [f"Captions are now cut into {settings['sub_captions']} by corrected rules"]
    if rows_merge:
        notes.append("Rows about one image are now merged. The run keeps its images and its number of steps")
    for name in reread:
        notes.append(f"{settings[name]} is read otherwise today, or was edited. The run goes on with what it holds now")
    experiment = config["experiment"] | {"subset_seed": settings["seed"] if settings["limit"] else 0}
    marks = {"revision": REVISION, "began_under": 0, "counts_rows": rows_merge, "reread": "data" in reread}
    return config | marks | {"experiment": experiment}, notes


def sampler_holds(stored: dict[str, Any], contributions: Any, config: dict[str, Any]) -> bool:
    """Whether the contributions that came with `stored`, a checkpoint's state or a line of the start, can be used.

    Earlier ones followed the queries as they were read then, and took in whatever a judge gave.
    """
    has_other_queries = config.get("counts_rows") or config.get("reread")
    return "revision" in stored or (not has_other_queries and bool(np.isfinite(contributions).all()))


def set_old_validations_aside(folder: Path) -> list[str]:
    """For a run whose validation data is read otherwise now, so that its scores aren't compared with those to come."""
    if not (folder / "validation.jsonl").exists():
        return []
    kept = (folder / "validation.jsonl").rename(folder / "validation-before-upgrade.jsonl")
    return [f"Its earlier validations used other images or queries. They are kept in {kept}"]


def adopt_built_files(manifest: Manifest) -> None:
    """The builder's work folder used to hold the digests of its training files in written.json."""
    folder = manifest.path.parent
    if not manifest.path.exists() and (written := read_record(folder / "written.json", format=1).get("files")):
        manifest.adopt([folder / "summary.json", folder / "report.html"])
        for digest, name in written.items():
            manifest.record({folder / name: digest})


def adopt_built_rows(
    manifest: Manifest, files: dict[Path, dict[str, str]], find_photos: Callable[[], dict[str, Path]]
) -> None:
    """Training files used to have no digests of their rows, which `files` gives as they are now, by photo.

    In a file that was edited since, any row may be the edited one. The summary tells how many rows were deleted, and
    those are taken to be of the photos that have lain longest in the folder without a row.
    """
    if not (old := [path for path in files if not manifest.rows(path)]):
        return
    edited = [path for path in old if not manifest.is_ours(path)]
    rows = files | {path: dict.fromkeys(files[path], UNKNOWN_ROW) for path in edited}
    summary_file = manifest.path.with_name("summary.json")
    if edited and (summary := read_record(summary_file, format=1)):
        names, present = {path.name for path in files}, {photo for own in files.values() for photo in own}
        left_out = {each["image"] for each in summary["left_out"]}  # a row of one of these is the user's own
        written = sum(count for name, count in summary["files"].items() if Path(name).name in names)
        lost = written - len(present - left_out)
        came = {photo: path.lstat().st_ctime_ns for photo, path in find_photos().items()}
        built: float = summary_file.stat().st_ctime_ns
        if any(came.get(photo, 0) > built for photo in present):  # the folders were copied since
            built = math.inf
        absent = came.keys() - present - left_out
        oldest = sorted((photo for photo in absent if came[photo] <= built), key=lambda photo: came[photo])
        rows[edited[0]] |= dict.fromkeys(oldest[: max(lost, 0)], UNKNOWN_ROW)
    manifest.record({path: file_digest(path) for path in old}, rows)


def adopt_captions(manifest: Manifest, path: Path, replies: Iterable[str]) -> None:
    """A captions file with no manifest is ours if it holds saved `replies`, and nothing that a user added."""
    keys = {"image", "caption", "truncated", "model", "format", "sample", "captioning", "run"}
    if not manifest.path.exists() and path.is_file():
        with suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
            rows, saved = map(json.loads, path.read_bytes().splitlines()), set(replies)
            if all(row.keys() <= keys and row["caption"] in saved for row in rows):
                manifest.adopt([path])


def older_reply_setups(model: str, setup: list[Any], on_gpu: bool) -> list[list[Any]]:
    """What earlier releases put in the key of a local model's reply, where today's `setup` stands; the latest first.

    They left out the precision, which was bf16 with a GPU and otherwise fp32. The first knew a folder by its listing.
    """
    identity, *running, precision = setup
    if precision != ("bf16" if on_gpu else "fp32"):
        return []
    if not os.path.isdir(model):
        return [[identity, *running]]
    files = sorted(path for path in Path(model).iterdir() if path.is_file())
    listing = [[path.name, path.stat().st_size, path.stat().st_mtime_ns] for path in files]
    return [[identity, *running], [[*listing, str(Path(model).resolve())], *running]]
