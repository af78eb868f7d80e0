"""The error of a file whose cells are private."""

from twins.base.errors import InputError


class DataError(InputError):
    """Its message may quote the file. Its `cause` never does, so a node may send that."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause or message
