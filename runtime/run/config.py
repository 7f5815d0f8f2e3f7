"""A run's settings: flags, over --config files, over the run's own record, over a preset.

So a run resumes as it began, whatever has become of the presets, and what the user chose must agree with its record.
"""

import dataclasses
import difflib
import json
import os
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import typeguard

from runtime.cluster.placement import default_precision
from runtime.data.rows import read_toml
from runtime.errors import UserError, warn
from runtime.folders import refuse_changes
from runtime.migrations import OLD_SETTINGS, RUN_FORMAT, finished_step
from runtime.run.record import announce, begun_config, identities, refuse_custom_judges
from runtime.settings import RunSettings, cli, flag, typed_flags, typed_preset

_NOT_TAKEN_OVER = {"out", "check", "plan", "force", "processes", "judge_prompts"}  # the record has the prompts' text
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
    shown = defaults_for(typed_preset(words), True)
    parsed = cli(type(shown), words, default=shown, description=description)
    names = {name.removeprefix("no_") for name, _ in typed_flags(words)} - {"config"}
    layers = [read_config(path, type(parsed)) for path in parsed.config]
    layers.append({name: value for name, value in vars(parsed).items() if name in names})
    chosen = {name: value for layer in layers for name, value in layer.items()}
    if len(presets := {layer["preset"] for layer in layers if "preset" in layer}) > 1:
        raise UserError(f"--config and --preset name the presets {' and '.join(sorted(presets))}; keep to one")

    is_plan = chosen.get("plan") is not None
    if is_plan and chosen.get("check"):
        raise UserError("--plan reads no data, so give --check a command of its own")
    s = defaults_for(chosen.get("preset"), is_plan or chosen.get("data") is not None)
    s = dataclasses.replace(s, out=chosen.get("out", s.out))
    if is_plan or chosen.get("check"):  # these are about a stored run only if it is named
        resumes &= "out" in chosen
    elif resumes and "out" not in chosen and any(path.suffix.lower() == ".json" for path in parsed.config):
        raise UserError("--config names a record that isn't in its run's folder, so add --out")
    record = begun_config(s.out) if resumes else {}
    if resumes and not record and (is_plan or chosen.get("check")) and "data" not in chosen:
        warn(f"{s.out} holds no run, so this is about {'the preset' if is_plan else 'the built-in example'}")
    s = _taken_over(s, record, {name: value for name, value in chosen.items() if name != "weights"})
    for layer in layers:
        s = _overridden(s, layer)
    return _held_to(record, s), set(chosen)


def resumed_settings(s: _S, presets: Mapping[str, RunSettings]) -> _S:
    """For a program, which has chosen all that differs from its preset and all that isn't part of the experiment."""
    record, usual = begun_config(s.out), presets.get(s.preset, type(s)()).experiment()
    chosen = {name: value for name, value in vars(s).items() if name not in usual or usual[name] != value}
    if not record:  # a new run records its device's default by name, and so keeps it on another machine
        s = _overridden(s, {"precision": vars(s)["precision"] or default_precision()})
    return _held_to(record, _taken_over(s, record, chosen))


def _taken_over(s: _S, record: dict[str, Any], chosen: dict[str, Any]) -> _S:
    """`s` with the recorded value of each setting that isn't `chosen`."""
    then = _recorded(record, type(s))
    if not record or chosen.get("preset", then["preset"]) != then["preset"]:  # another preset chooses every setting
        return s
    kept = {*chosen, *_NOT_TAKEN_OVER}
    if chosen.get("data", then["data"]) != then["data"]:  # it has moved
        kept.add("image_root")
    if "epochs" in chosen or finished_step(s.out, record) == then["steps"]:
        kept.add("steps")  # so a short trial goes on into a whole run
    taken = {name: then[name] for name, value in vars(s).items() if name not in kept and then[name] != value}
    announce(s.out, [f"{flag(name)} {json.dumps(taken[name], ensure_ascii=False, default=str)}" for name in taken])
    return dataclasses.replace(s, **taken)


def _held_to(record: dict[str, Any], s: _S) -> _S:
    """Refuse another experiment than the recorded one."""
    if not record:
        return s
    then = _recorded(record, type(s))
    s = _overridden(s, {"precision": vars(s)["precision"] or then["precision"]})  # None leaves the choice open
    # A model is known by its content. For a run that recorded none, that is what its recorded name holds today.
    models, models_now = record["experiment"].get("models") or identities(then), identities(vars(s))
    free = _NOT_TAKEN_OVER | {name for name in models if models[name] == models_now[name]}
    refuse_changes(s.out, then, {name: value for name, value in s.experiment().items() if name not in free})
    refuse_changes(s.out, models, models_now, values=False)
    return s


def _overridden(s: _S, values: dict[str, Any]) -> _S:
    old, implied = vars(s), dict[str, Any]()
    if "epochs" in values:  # or an earlier number of steps would override it
        implied["steps"] = None
    if any(values.get(name, old[name]) != old[name] for name in ("correctness_judge", "correctness_style")):
        implied["judge_threshold"] = 0.5  # it belonged to the other judge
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
        values[name], every_item = _restored(value, hints[name]), typeguard.CollectionCheckStrategy.ALL_ITEMS
        try:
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
    is_record = isinstance(config, dict) and isinstance(config.get("settings"), dict)
    if not is_record or config.get("format") != RUN_FORMAT:
        raise UserError(f"{path} isn't the config.json of a run that this release can read; write your own in TOML")
    refuse_custom_judges(path, config)
    values = _recorded(config, kind) | {"judge_prompts": path, "force": False, "out": path.parent}
    if not (path.name == "config.json" and begun_config(path.parent)):
        del values["out"]
    del values["config"]
    return values


def _recorded(record: dict[str, Any], kind: type[RunSettings]) -> dict[str, Any]:
    hints, values = typing.get_type_hints(kind), vars(kind()) | OLD_SETTINGS | record.get("settings", {})
    return {name: _restored(value, hints.get(name)) for name, value in values.items()}


def _restored(value: Any, hint: Any) -> Any:
    """A setting's value from JSON or TOML, which have no paths or tuples."""
    if isinstance(value, str) and Path in (hint, *typing.get_args(hint)):
        return Path(value)
    return tuple(value) if isinstance(value, list) else value
