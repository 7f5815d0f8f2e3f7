"""A run's settings from the command line: flags, over --config files, over the run's own record, over a preset."""

import dataclasses
import difflib
import json
import os
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import typeguard

from runtime.data.rows import read_toml
from runtime.errors import UserError
from runtime.run.resume import (
    RUN_FORMAT,
    begun_config,
    held_to_record,
    recorded_settings,
    refuse_custom_judges,
    restored,
    taken_over,
)
from runtime.settings import RunSettings, parse_flags, typed_flags

_S = TypeVar("_S", bound=RunSettings)


def read_command_line(
    defaults_for: Callable[[str | None, bool], _S],
    description: str,
    words: list[str] | None = None,
    resumes: bool = False,
) -> tuple[_S, set[str]]:
    """The settings, and the names of those that the user chose. `defaults_for(preset, has_data)` gives the preset.

    A study names its runs' folders later, so only a command that `resumes` looks for a record.
    """
    parsed = parse_flags(lambda preset, _: defaults_for(preset, True), description, words)
    names = {name.removeprefix("no_") for name, _ in typed_flags(words)} - {"config"}
    layers = [read_config(path, type(parsed)) for path in parsed.config]
    layers.append({name: value for name, value in vars(parsed).items() if name in names})
    chosen = {name: value for layer in layers for name, value in layer.items()}
    if len(presets := {layer["preset"] for layer in layers if "preset" in layer}) > 1:
        raise UserError(f"--config and --preset name the presets {' and '.join(sorted(presets))}; keep to one")

    s = defaults_for(chosen.get("preset"), bool(chosen.get("data") or chosen.get("plan")))
    s = dataclasses.replace(s, out=chosen.get("out", s.out))
    if chosen.get("check") or chosen.get("plan"):  # these are about a stored run only if it is named
        resumes &= "out" in chosen
    elif resumes and "out" not in chosen and any(path.suffix.lower() == ".json" for path in parsed.config):
        raise UserError("--config names a record that isn't in its run's folder, so add --out")
    if resumes:
        s = taken_over(s, {name: value for name, value in chosen.items() if name != "weights"})
    for layer in layers:
        s = _overridden(s, layer)
    return held_to_record(s) if resumes else s, set(chosen)


def _overridden(s: _S, values: dict[str, Any]) -> _S:
    old, implied = vars(s), dict[str, Any]()
    if "epochs" in values:  # or an earlier number of steps would override it
        implied["steps"] = None
    if any(values.get(name, old[name]) != old[name] for name in ("correctness_judge", "correctness_style")):
        implied["judge_threshold"] = None  # it belonged to the other judge
    # A weight replaces that of its own term alone, unless it comes with a whole experiment.
    if "weights" in values and not values.keys() >= s.experiment().keys():
        values = values | {"weights": old["weights"] | values["weights"]}
    return dataclasses.replace(s, **implied | values)


def read_config(path: Path, kind: type[RunSettings]) -> dict[str, Any]:
    """The values of a TOML file, or all those of a run's config.json."""
    if path.suffix.lower() == ".json":
        values = _repeated_run(path, kind)
    else:
        values = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
        values |= {name: os.path.expanduser(value) for name, value in values.items() if isinstance(value, str)}

    hints = typing.get_type_hints(kind)
    del hints["config"]
    for name, value in values.items():
        if name not in hints:
            (nearest,) = difflib.get_close_matches(name, hints, n=1, cutoff=0)
            raise UserError(f"{path}: '{name}' isn't a setting; the nearest is '{nearest}'")
        try:
            values[name] = restored(value, hints[name])
            every_item = typeguard.CollectionCheckStrategy.ALL_ITEMS
            typeguard.check_type(values[name], hints[name], collection_check_strategy=every_item)
            if isinstance(value, bool) and hints[name] is not bool:  # Python takes it for a number
                raise TypeError
        except (TypeError, typeguard.TypeCheckError) as error:
            wanted = hints[name].__name__ if isinstance(hints[name], type) else str(hints[name]).replace("typing.", "")
            raise UserError(f"{path}: '{name}' can't be {value!r}; it takes {wanted}") from error
    try:
        kind(**values)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    return values


def _repeated_run(path: Path, kind: type[RunSettings]) -> dict[str, Any]:
    """With the prompts that the run recorded, and the folder in which it lies today."""
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"--config {path}: can't read it: {error}") from error
    if not (
        isinstance(config, dict) and isinstance(config.get("settings"), dict) and config.get("format") == RUN_FORMAT
    ):
        raise UserError(f"{path} isn't the config.json of a run that this release can read; write your own in TOML")
    refuse_custom_judges(path, config)
    values = recorded_settings(config, kind) | {"judge_prompts": path, "force": False, "out": path.parent}
    if not (path.name == "config.json" and begun_config(path.parent)):
        del values["out"]
    del values["config"]
    return values
