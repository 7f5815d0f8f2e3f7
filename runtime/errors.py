"""The one kind of error that is shown without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A problem that the user can fix. The message gives the place, the cause and the remedy."""


@contextmanager
def user_errors() -> Iterator[None]:
    """End the program with just a message on a `UserError` or Ctrl-C."""
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
