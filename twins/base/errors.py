"""The error that reaches users as a message rather than a traceback."""


class InputError(Exception):
    """A key, value or file that cannot be used; the message names it."""
