"""Settings for where and how a run executes, and the way from a command line to a settings object."""

import dataclasses
import math
import os
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import tyro

from runtime.errors import UserError, warn

_S = TypeVar("_S")


def _pairs(words: list[str]) -> dict[str, float]:
    if len(words) % 2:
        raise ValueError("give a name and a weight for each term")
    return dict(zip(words[::2], map(float, words[1::2]), strict=True))


# tyro would make a flag for each key of a default that has any.
Weights = Annotated[
    dict[str, float],
    tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="[NAME WEIGHT ...]",
        instance_from_str=_pairs,
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda weights: [str(word) for pair in weights.items() for word in pair],
    ),
]


class Checked:
    """Settings that refuse a number by its flag. Each `__post_init__` calls the next."""

    def __post_init__(self) -> None:
        pass

    def _require(self, rule: str, holds: Callable[[float], bool], *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not (math.isfinite(value) and holds(value)):
                raise UserError(f"{flag(name)} must be {rule}, not {value}")

    def _at_least(self, least: float, *names: str) -> None:
        self._require(f"at least {least}", lambda x: x >= least, *names)


@dataclass(frozen=True)
class RunSettings(Checked):
    """None of these alters the experiment, so all may change when a run resumes."""

    # The data
    data: Path | None = None  # training file (docs/data.md); without it, the built-in example runs
    val_data: Path | None = None  # held-out file, scored before training, at intervals and at the end
    out: Path = Path("runs/paper")  # run folder; the same command resumes in it
    preset: str = "paper"  # the defaults that other flags override
    config: tuple[Path, ...] = ()  # TOML files of settings, or a run's config.json to repeat it; flags override them
    check: bool = False  # only validate the data and print its counts; loads no model
    plan: str | None = None  # only plan the memory of such cards: 8x80 (GB)
    image_root: Path | None = None  # folder that image paths are relative to, if not the data file's
    skip_bad_rows: bool = False  # leave out and count the rows that have problems

    # The run
    epochs: int = 20  # passes over the data
    steps: int | None = None  # steps to train for, in place of --epochs
    save_every: int = 10  # steps between checkpoints
    keep_checkpoints: int = 2  # older ones are deleted
    export_every: int = 0  # steps between models written to exports/; 0 for none
    val_every: int = 20  # steps between scores of --val-data
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()  # where metrics go, besides metrics.jsonl
    force: bool = False  # go on past the memory plan, logprob_gap or probe

    # The hardware
    engine: Literal["vllm", "transformers"] | None = None  # by default vLLM on GPUs and transformers elsewhere
    processes: int | None = None  # ranks to start; by default one for each visible GPU
    micro_batch_tokens: int = 6400  # in one pass, enough for a whole group; changes memory, never the gradient
    activation_checkpointing: bool = False  # recompute each layer in the backward pass, to save memory
    packing: bool = True  # read an image once for all its captions; without, each takes the plain forward pass
    cuda_graphs: bool = True  # let vLLM compile; without, it starts sooner and decodes more slowly
    timeout_minutes: float = 120  # how long a rank waits for the others, so longer than the slowest rollout

    def __post_init__(self) -> None:
        self._at_least(1, "epochs", "steps", "save_every", "keep_checkpoints", "val_every")
        self._at_least(1, "processes", "micro_batch_tokens")
        self._at_least(0, "export_every")
        self._require("above 0", lambda x: x > 0, "timeout_minutes")

    @property
    def validates(self) -> bool:
        """The built-in example is scored on itself. A plan is for a real run, though it needs no data."""
        return bool(self.val_data) or (self.data is None and self.plan is None)

    def experiment(self) -> dict[str, Any]:
        """The settings that a subclass adds, which a resumed run must keep."""
        free = {field.name for field in dataclasses.fields(RunSettings)}
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in free}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def typed_flags(words: list[str] | None = None) -> list[tuple[str, list[str]]]:
    """Each flag of the command line, or of `words`, as its setting's name and the words that follow it."""
    flags: list[tuple[str, list[str]]] = []
    for word in sys.argv[1:] if words is None else words:
        if word.startswith("--"):
            name, *value = word[2:].split("=", 1)
            flags.append((name.replace("-", "_"), value))
        elif flags:
            flags[-1][1].append(word)
    return flags


def cli(target: Callable[..., _S], words: list[str] | None = None, **options: Any) -> _S:
    """`tyro.cli`, but `~` is the home folder even where the shell left it, and a list's flag may be repeated."""
    for stream in (sys.stdout, sys.stderr):  # captions may hold any character, and a terminal may not
        getattr(stream, "reconfigure", dict)(errors="backslashreplace")
    args = []
    for word in sys.argv[1:] if words is None else words:
        name, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        args.append(name + equals + os.path.expanduser(value))
    flags = typed_flags(args)
    for name, hint in typing.get_type_hints(target).items():
        parts = [values for each, values in flags if each == name]
        if len(parts) > 1 and typing.get_origin(hint) in (tuple, dict):  # tyro keeps only the last
            args += [flag(name), *(value for values in parts for value in values)]
        elif any(values != parts[-1] for values in parts):
            warn(f"{flag(name)} is given {len(parts)} times, and only the last counts")
    return tyro.cli(target, args=args, **options)


def typed_preset(words: list[str] | None = None) -> str | None:
    return next(iter(dict(typed_flags(words)).get("preset", ())), None)


def parse_flags(defaults_for: Callable[[str | None, bool], _S], description: str) -> _S:
    """Read the command line over the defaults that `defaults_for(preset, has_data)` gives."""
    defaults = defaults_for(typed_preset(), any(name in ("data", "help") for name, _ in typed_flags()))
    parsed: Any = cli(type(defaults), default=defaults, description=description)
    if "weights" not in vars(parsed):
        return parsed
    return dataclasses.replace(parsed, weights=vars(defaults)["weights"] | parsed.weights)  # the preset's terms stay
