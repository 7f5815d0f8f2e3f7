"""The one kind of error that is shown without a traceback."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LISTED_PROBLEMS = 10


class UserError(Exception):
    """A problem that the user can fix. The message gives the place, the cause and the remedy."""


@contextmanager
def user_errors() -> Iterator[None]:
    """End the program with just a message on a `UserError`, and with none on Ctrl-C or a closed pipe."""
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: Out of memory. {error}")
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)


def warn(message: str) -> None:
    """Once for a job, whose every rank may call this."""
    if os.environ.get("RANK", "0") == "0":
        print(f"warning: {message}", file=sys.stderr, flush=True)


def refuse_unless_forced(problem: str, force: bool) -> None:
    """For a limit that is our own guess."""
    if not force:
        raise UserError(f"{problem} To go on all the same, add --force.")
    warn(f"{problem} Going on, because of --force.")


def import_extra(module: str) -> Any:
    """A package that training doesn't need."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"This needs the package {error.name}: pip install '.[eval,queries]'") from None


def list_problems(problems: list[str]) -> str:
    rest = len(problems) - _LISTED_PROBLEMS
    return "\n".join(problems[:_LISTED_PROBLEMS] + [f"... and {rest:,} more"] * (rest > 0))
