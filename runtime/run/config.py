"""A run's settings from the command line: flags, over those of a --config file, over a preset."""

import argparse
import dataclasses
import difflib
import json
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import typeguard

from runtime.data.rows import read_toml
from runtime.errors import UserError
from runtime.run.help import print_help
from runtime.run.resume import RUN_FORMAT, refuse_custom_judges, restored
from runtime.settings import RunSettings, over_weights, parse_flags

_S = TypeVar("_S", bound=RunSettings)


def read_command_line(
    defaults_for: Callable[[str | None, bool], _S], description: str, words: list[str] | None = None
) -> tuple[_S, set[str]]:
    """The settings, and the names of those that the user chose. `defaults_for(preset, has_data)` gives the rest."""
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage="%(prog)s [--help] [FLAGS]")
    first.add_argument("--config", type=Path)
    first.add_argument("-h", "--help", action="store_true")
    known, flags = first.parse_known_args(words)
    from_file = read_config(known.config, type(defaults_for(None, True))) if known.config else {}

    def defaults(preset: str | None, has_data: bool) -> _S:
        base = defaults_for(preset or from_file.get("preset"), has_data or bool(from_file.get("data")) or known.help)
        if preset and from_file.get("preset", preset) != preset:
            raise UserError(f"{known.config} builds on the {from_file['preset']} preset, so leave out --preset")
        try:
            is_whole = known.config and known.config.suffix.lower() == ".json"  # a run's record lists all its weights
            return dataclasses.replace(base, **from_file | ({} if is_whole else over_weights(base, from_file)))
        except UserError as error:
            raise UserError(f"{known.config}: {error}") from error

    s: Any = parse_flags(defaults, description, flags)
    if known.help:
        print_help(s, description)
    typed = {word[2:].partition("=")[0].replace("-", "_").removeprefix("no_") for word in flags if word[:2] == "--"}
    if "epochs" in typed and "steps" not in typed:  # or the file's steps would override the flag
        s = dataclasses.replace(s, steps=None)
    judge = {name: getattr(s, name) for name in ("correctness_judge", "correctness_style") if name in typed}
    if any(from_file.get(name, value) != value for name, value in judge.items()) and "judge_threshold" not in typed:
        s = dataclasses.replace(s, judge_threshold=None)  # the file's belongs to the file's judge
    return s, typed | from_file.keys()


def read_config(path: Path, settings: type) -> dict[str, Any]:
    """The values of a TOML file, or all those of a run's config.json, with the prompts that the run recorded."""
    if path.suffix.lower() == ".json":
        try:
            record = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"--config {path}: can't read it: {error}") from error
        recorded = record.get("settings") if isinstance(record, dict) else None
        if not isinstance(recorded, dict) or record.get("format") != RUN_FORMAT:
            raise UserError(f"{path} isn't the config.json of a run that this release can read; write your own in TOML")
        refuse_custom_judges(path, record)
        values = vars(settings()) | recorded | {"judge_prompts": path, "force": False}
    else:
        values = {key.replace("-", "_"): value for key, value in read_toml(path).items()}

    hints = typing.get_type_hints(settings)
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
            kind = getattr(hints[name], "__name__", "") if isinstance(hints[name], type) else str(hints[name])
            raise UserError(f"{path}: '{name}' can't be {value!r}; it takes {kind.replace('typing.', '')}") from error
    return values
