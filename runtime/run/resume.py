"""A run resumes as it began, whatever has become of the presets and prompts. Only what the user chose is compared."""

import dataclasses
import json
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from runtime.cluster.launch import is_first_process
from runtime.data.prompts import read_prompts
from runtime.errors import UserError
from runtime.files import read_lines
from runtime.folders import as_recorded, read_record, refuse_changes
from runtime.identity import model_identity
from runtime.run.checkpoints import checkpoint_step, last_checkpoint
from runtime.settings import RunSettings, flag

RUN_FORMAT = 1

_NOT_TAKEN_OVER = {"out", "check", "plan", "force", "processes", "judge_prompts"}  # the record has the prompts' text
_S = TypeVar("_S", bound=RunSettings)


def begun_config(folder: Path) -> dict[str, Any]:
    """The config.json of the run in `folder`, or nothing if it failed before it had anything to lose."""
    config = read_record(folder / "config.json", format=RUN_FORMAT)
    begun = any((folder / name).exists() for name in ("metrics.jsonl", "contributions.jsonl", "checkpoints", "final"))
    return config if begun else {}


def changed_from(presets: Mapping[str, Any], s: Any) -> set[str]:
    """What a program has chosen: all that differs from its preset, and all that isn't part of the experiment."""
    preset = vars(presets.get(s.preset, type(s)()))
    return {name for name, value in vars(s).items() if name not in s.experiment() or preset.get(name) != value}


def resumed_settings(s: _S, chosen: Collection[str]) -> _S:
    """`s` with the recorded value of each setting that wasn't `chosen`. A chosen change of experiment is refused."""
    if not (config := begun_config(s.out)):
        return s
    _refuse_to_restart(s.out, config)
    # A setting that the run lacks was added since. Its default in the class is what the code did before.
    then = as_recorded(vars(type(s)())) | config["settings"]
    now, kept = as_recorded(vars(s)), {*chosen, *_NOT_TAKEN_OVER}
    if "preset" in chosen and then["preset"] != now["preset"]:
        kept |= now.keys()
    if "data" in chosen and then["data"] != now["data"]:  # it has moved
        kept.add("image_root")
    if "epochs" in chosen or checkpoint_step(last_checkpoint(s.out)) == then["steps"]:
        kept.add("steps")  # so a short trial goes on into a whole run
    if now["judge_threshold"] is None:  # the judge's own, which the record holds as a number
        kept.discard("judge_threshold")
    # A model is known by its content. For a run that recorded none, that is what its recorded name holds today.
    models = config["experiment"].get("models") or identities(then)
    models_now = identities(then | {name: now[name] for name in kept & now.keys()})
    compared = kept - _NOT_TAKEN_OVER - {name for name in models if models[name] == models_now[name]}
    refuse_changes(s.out, then, {name: now[name] for name in s.experiment() if name in compared})
    refuse_changes(s.out, models, models_now, values=False)

    taken = {name: then[name] for name in now if name not in kept and then[name] != now[name]}
    _announce(s.out, [f"{flag(name)} {json.dumps(value, ensure_ascii=False)}" for name, value in taken.items()])
    hints = typing.get_type_hints(type(s))
    return dataclasses.replace(s, **{name: restored(value, hints[name]) for name, value in taken.items()})


def identities(settings: dict[str, Any]) -> dict[str, str]:
    return {name: model_identity(settings[name]) for name in ("policy", "completeness_judge", "correctness_judge")}


def refuse_custom_judges(path: Path, config: dict[str, Any]) -> None:
    """The judge models that such a run's settings name never gave its reward."""
    if names := config.get("experiment", {}).get("custom_judges"):
        raise UserError(f"{path}: a program trained this run with its own judges, {names}; run that program again")


def _refuse_to_restart(folder: Path, config: dict[str, Any]) -> None:
    """Without a checkpoint a run starts again, which is right only if it was stopped before its first."""
    steps = len(read_lines(folder / "metrics.jsonl"))
    if not last_checkpoint(folder) and (steps > config["settings"]["save_every"] or (folder / "final").exists()):
        raise UserError(
            f"{folder} holds a run that took {steps:,} steps, but its checkpoints are gone, and starting again would "
            "overwrite its logs and models. Restore checkpoints/ to resume it, or use another --out. To train a "
            "finished model further, give its final/ folder as --policy with another --out."
        )


def resumed_prompts(folder: Path, file: Path | None, defaults: dict[str, str]) -> dict[str, str]:
    """The prompts that the run in `folder` recorded, which the user's `file` must agree with. A new run reads them."""
    now = read_prompts(file, defaults)
    if not (config := begun_config(folder)):
        return now
    then = defaults | config["experiment"]["judge_prompts"]
    refuse_changes(folder, {"judge_prompts": then}, {"judge_prompts": read_prompts(file, then)}, values=False)
    _announce(folder, [f"the prompt '{name}'" for name in now if now[name] != then[name]])
    return then


def resume_hint(folder: Path) -> str:
    if checkpoint := last_checkpoint(folder):
        return f"The same command resumes from {checkpoint}."
    return f"{folder} has no checkpoint yet, so the same command starts from the first step."


def _announce(folder: Path, taken: list[str]) -> None:
    if taken and is_first_process():
        print(f"Taken over from {folder / 'config.json'}: {', '.join(taken)}", flush=True)


def restored(value: Any, hint: Any) -> Any:
    """A setting's value from JSON or TOML, which have no paths or tuples."""
    if value is not None and Path in (hint, *typing.get_args(hint)):
        return Path(value)
    return tuple(value) if isinstance(value, list) else value
