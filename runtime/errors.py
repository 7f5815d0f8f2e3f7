"""The one kind of error that is shown without a traceback."""


class UserError(Exception):
    """A problem that the user can fix. The message gives the place, the cause and the remedy."""
