"""A run resumes as it began, whatever has become of the presets and prompts. What the user chose must agree with it."""

import dataclasses
import json
import sys
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from runtime.cluster.launch import is_first_process
from runtime.data.prompts import read_prompts
from runtime.errors import UserError
from runtime.folders import as_recorded, read_record, refuse_changes
from runtime.identity import model_identity
from runtime.migrations import OLD_PROMPTS, OLD_SETTINGS, finished_step
from runtime.run.checkpoints import last_checkpoint
from runtime.settings import RunSettings, flag

RUN_FORMAT = 1

_NOT_TAKEN_OVER = {"out", "check", "plan", "force", "processes", "judge_prompts"}  # the record has the prompts' text
_S = TypeVar("_S", bound=RunSettings)


def begun_config(folder: Path) -> dict[str, Any]:
    """The config.json of the run in `folder`, or nothing if it failed before it had anything to lose."""
    config = read_record(folder / "config.json", format=RUN_FORMAT)
    work = ("metrics.jsonl", "contributions.jsonl", "checkpoints", "final/model*.safetensors")
    return config if any(any(folder.glob(pattern)) for pattern in work) else {}


def recorded_settings(config: dict[str, Any], kind: type[RunSettings]) -> dict[str, Any]:
    return as_recorded(vars(kind()) | OLD_SETTINGS) | config["settings"]


def resumed_settings(s: _S, presets: Mapping[str, RunSettings]) -> _S:
    """For a program, which has chosen all that differs from its preset and all that isn't part of the experiment."""
    usual = presets.get(s.preset, type(s)()).experiment()
    chosen = {name: value for name, value in vars(s).items() if name not in usual or usual[name] != value}
    return held_to_record(taken_over(s, chosen))


def taken_over(s: _S, chosen: Mapping[str, Any]) -> _S:
    """`s` with the values that the run in `s.out` recorded, but for those that are `chosen`."""
    if not (config := begun_config(s.out)):
        return s
    then, now, chosen = recorded_settings(config, type(s)), as_recorded(vars(s)), as_recorded(dict(chosen))
    if chosen.get("preset", then["preset"]) != then["preset"]:  # which chooses every setting
        return s
    kept = {*chosen, *_NOT_TAKEN_OVER}
    if chosen.get("data", then["data"]) != then["data"]:  # it has moved
        kept.add("image_root")
    if "epochs" in chosen or finished_step(s.out, config) == then["steps"]:
        kept.add("steps")  # so a short trial goes on into a whole run
    taken = {name: then[name] for name in now if name not in kept and then[name] != now[name]}
    _announce(s.out, [f"{flag(name)} {json.dumps(value, ensure_ascii=False)}" for name, value in taken.items()])
    hints = typing.get_type_hints(type(s))
    return dataclasses.replace(s, **{name: restored(value, hints[name]) for name, value in taken.items()})


def held_to_record(s: _S) -> _S:
    """Refuse another experiment than the one in `s.out`. What `s` leaves open is as the run settled it."""
    if not (config := begun_config(s.out)):
        return s
    then = recorded_settings(config, type(s))
    s = dataclasses.replace(s, **{name: then[name] for name in ["judge_threshold"] if vars(s)[name] is None})
    now = as_recorded(s.experiment())
    # A model is known by its content. For a run that recorded none, that is what its recorded name holds today.
    models, models_now = config["experiment"].get("models") or identities(then), identities(now)
    free = _NOT_TAKEN_OVER | {name for name in models if models[name] == models_now[name]}
    refuse_changes(s.out, then, {name: value for name, value in now.items() if name not in free})
    refuse_changes(s.out, models, models_now, values=False)
    return s


def identities(settings: dict[str, Any]) -> dict[str, str]:
    return {name: model_identity(settings[name]) for name in ("policy", "completeness_judge", "correctness_judge")}


def refuse_custom_judges(path: Path, config: dict[str, Any]) -> None:
    """The judge models that such a run's settings name never gave its reward."""
    if names := config.get("experiment", {}).get("custom_judges"):
        raise UserError(f"{path}: a program trained this run with its own judges, {names}; run that program again")


def resumed_prompts(folder: Path, file: Path | None, defaults: dict[str, str]) -> dict[str, str]:
    """The prompts that the run in `folder` recorded, which the user's `file` must agree with. A new run reads them."""
    now = read_prompts(file, defaults)
    if not (config := begun_config(folder)):
        return now
    then = defaults | OLD_PROMPTS | config["experiment"]["judge_prompts"]
    refuse_changes(folder, {"judge_prompts": then}, {"judge_prompts": read_prompts(file, then)}, values=False)
    _announce(folder, [f"the prompt '{name}'" for name in now if now[name] != then[name]])
    return then


def resume_hint(folder: Path) -> str:
    if checkpoint := last_checkpoint(folder):
        return f"The same command resumes from {checkpoint}."
    return f"{folder} has no checkpoint yet, so the same command starts from the first step."


def _announce(folder: Path, taken: list[str]) -> None:
    if taken and is_first_process():
        print(f"Taken over from {folder / 'config.json'}: {', '.join(taken)}", file=sys.stderr)


def restored(value: Any, hint: Any) -> Any:
    """A setting's value from JSON or TOML, which have no paths or tuples."""
    if isinstance(value, list):
        return tuple(value)
    return Path(value) if value is not None and Path in (hint, *typing.get_args(hint)) else value
