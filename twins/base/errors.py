"""The error that reaches users as a message rather than a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """A key, value or file that cannot be used; the message names it."""


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Whatever a user's code raises is bad input. `what` begins with the key that names it."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{what} failed ({error!r})") from error
