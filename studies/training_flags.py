"""The command line of a study that takes its own flags, then --, then any of grpo.py's."""

import sys
from typing import TypeVar

import grpo
from runtime.errors import UserError
from runtime.run.config import read_command_line
from runtime.settings import cli, flag

_Study = TypeVar("_Study")


def read_study(study: type[_Study]) -> tuple[_Study, list[str]]:
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    return cli(study, words=words[:end]), words[end + 1 :]


def with_flags(s: grpo.Settings, flags: list[str], fixed: str, why: str) -> tuple[grpo.Settings, set[str]]:
    """`s` with the flags, and the names that they set. `fixed` lists the settings that the study would ignore."""
    changed, chosen = read_command_line(lambda *_: s, "The flags of grpo.py, with this study's defaults.", flags)
    refuse_flags(chosen, fixed, why, ". Its own flags, such as --seeds and --out, go before the --")
    return changed, chosen


def refuse_flags(chosen: set[str], fixed: str, why: str, advice: str = "") -> None:
    if refused := [flag(name) for name in fixed.split() if name in chosen]:
        raise UserError(f"{why}, so it takes no {refused[0]}{advice}")
