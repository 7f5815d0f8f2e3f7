"""Read training runs, pool those that differ only in their seed, and name each pool by its settings."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.errors import UserError
from runtime.files import read_json, read_lines
from runtime.migrations import OLD_PROMPTS, OLD_SETTINGS, RUN_FORMAT

SKIPPED = "skipped {:,} of its updates, whose gradient wasn't finite, so it has trained less than its steps say"

_LONGEST_VALUE = 36  # characters of a setting in a name
_MODELS = ("policy", "completeness_judge", "correctness_judge")


@dataclass(frozen=True)
class TrainingRun:
    folder: Path
    seed: int
    settings: dict[str, Any]  # that define the experiment, but for the seed; a dict's entries are "weights.NAME"
    contents: dict[str, str]  # what the settings that name a file or a model stood for
    logs: dict[str, dict[int, dict[str, Any]]]  # "metrics" and "validation", each by step


@dataclass(frozen=True)
class Arm:
    """Runs of one experiment, each with its own seed."""

    name: str
    runs: list[TrainingRun]

    def steps(self, log: str, key: str) -> list[int]:
        """The steps at which every run has this figure."""
        own = [{step for step, line in run.logs[log].items() if line.get(key) is not None} for run in self.runs]
        return sorted(set.intersection(*own))

    def values(self, log: str, key: str, step: int) -> dict[int, float]:
        """By seed."""
        return {run.seed: run.logs[log][step][key] for run in self.runs}


def is_run(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def run_of(model: str) -> Path | None:
    """The run folder that holds this model, as its final/, best/ or adapter/, or in its exports/ or checkpoints/."""
    folder = Path(os.path.realpath(model))
    if folder.parent.name in ("exports", "checkpoints"):
        folder = folder.parent
    is_export = folder.name in ("final", "best", "adapter", "exports", "checkpoints")
    return folder.parent if is_export and os.path.isdir(model) and is_run(folder.parent) else None


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json") if is_run(folder) else None
    if not isinstance(config, dict) or not all(isinstance(config.get(key), dict) for key in ("settings", "experiment")):
        raise UserError(f"{folder} isn't a training run: it has no config.json of grpo.py. Give the run's --out folder")
    if config.get("format") != RUN_FORMAT:
        raise UserError(f"{folder / 'config.json'} is a later release's: its format isn't {RUN_FORMAT}")
    return config


def training_of(model: str) -> dict[str, Any]:
    """For a model in a run's folder: what `run_from_config` needs of the run's record, and which model it is."""
    if not (folder := run_of(model)):
        return {}
    config = read_config(folder)
    flags = {name: config["settings"][name] for name in ("data", "val_data", "steps", "epochs", *_MODELS)}
    record = {"revision": _revision(config), "experiment": config["experiment"], "settings": flags}
    return record | {"model": Path(os.path.realpath(model)).name, "skipped_updates": skipped_updates(folder)}


def skipped_updates(folder: Path) -> int:
    return sum(line.get("skipped_updates") or 0 for line in _by_step(folder / "metrics.jsonl").values())


def read_run(folder: Path) -> TrainingRun:
    run = run_from_config(folder, read_config(folder))
    run.logs.update({name: _by_step(folder / f"{name}.jsonl") for name in ("metrics", "validation")})
    if not run.logs["metrics"]:
        raise UserError(f"{folder} has no step in metrics.jsonl yet, so there is nothing to compare")
    return run


def run_from_config(folder: Path, config: dict[str, Any]) -> TrainingRun:
    experiment, flags = OLD_SETTINGS | config["experiment"], config["settings"]
    experiment["judge_prompts"] = OLD_PROMPTS | experiment.get("judge_prompts", {})
    contents = experiment.pop("models", {}) | {name: experiment.get(name) for name in ("data", "val_data")}
    experiment |= {name: flags[name] for name in ("data", "val_data", "steps")}
    experiment["epochs"] = None if flags["steps"] else flags["epochs"]
    experiment.pop("subset_seed", None)  # it is 0, or in an older run follows the seed
    commits = experiment.pop("commits", {})

    settings: dict[str, Any] = {"revision": _revision(config)}
    for name in _MODELS:
        if commit := commits.get(flags[name]):
            settings[f"{name}.commit"] = commit
    for name, value in experiment.items():
        if isinstance(value, dict):
            settings |= {f"{name}.{key}": each for key, each in value.items() if each != 0}  # a weight of 0 is none
        else:
            settings[name] = value
    return TrainingRun(folder, settings.pop("seed"), settings, contents, {})


def _revision(config: dict[str, Any]) -> int:
    """Of the corrections that its first step was taken under."""
    return config.get("began_under", config.get("revision", 0))


def _by_step(log: Path) -> dict[int, dict[str, Any]]:
    lines = read_lines(log)
    if not all(isinstance(line, dict) and "step" in line for line in lines):
        raise UserError(f"{log} has a line without a step, so it isn't a log of grpo.py")
    return {line["step"]: line for line in lines}


def differences(runs: Sequence[TrainingRun]) -> dict[str, list[str]]:
    """Each setting in which the runs differ, with its value in each run as short text.

    Files and models are compared by their content, where every run has recorded it.
    """
    differing = {}
    for name in sorted({name for run in runs for name in run.settings}):
        values = [run.settings.get(name) for run in runs]
        if name.endswith(".commit") and (None in values or name.partition(".")[0] in differing):
            continue  # an older run didn't record it, or the models differ anyway
        contents: list[Any] = [run.contents[name] for run in runs if name in run.contents]
        keys = contents if len(contents) == len(runs) else values
        if any(key != keys[0] for key in keys):
            texts = [_text(values[keys.index(key)]) for key in keys]
            if len(set(texts)) < len({keys.index(key) for key in keys}):  # one path held two contents
                texts = [f"{text}#{_digest(key)}" for text, key in zip(texts, keys, strict=True)]
            differing[name] = texts
    return differing


def pool_seeds(runs: Sequence[TrainingRun]) -> list[Arm]:
    """The arms, in the order of their first runs."""
    differing, pools = differences(runs), defaultdict[str, list[TrainingRun]](list)
    for i, run in enumerate(runs):
        pools[", ".join(f"{name}={values[i]}" for name, values in differing.items())].append(run)

    arms = []
    for name, pool in pools.items():
        if not _repeats_a_seed(pool):
            arms.append(Arm(name or "all runs", pool))
            continue
        # One experiment with one seed gives one run, so the code has changed, and only the folders tell how.
        by_folder = defaultdict[str, list[TrainingRun]](list)
        for run in pool:
            by_folder[re.sub(rf"[-_/]?(?:seed|s)?[-_]?{run.seed}$", "", str(run.folder))].append(run)
        for folder, own in by_folder.items():
            if _repeats_a_seed(own):
                raise UserError(f"The runs in {folder} repeat a seed with the same settings; give each run once")
            arms.append(Arm(f"{name} ({folder})" if name else folder, own))
    return arms


def _repeats_a_seed(runs: list[TrainingRun]) -> bool:
    return len({run.seed for run in runs}) < len(runs)


def _text(value: Any) -> str:
    text = "none" if value is None else " ".join(value.split()) if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _LONGEST_VALUE else "…" + text[-_LONGEST_VALUE:]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:6]
