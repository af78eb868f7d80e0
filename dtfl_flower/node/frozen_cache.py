"""A node's copies of the frozen weights that it could not build itself."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from dtfl_flower.config.cache import cache_dir
from twins.base.arrays import Arrays
from twins.base.errors import InputError
from twins.base.storage import read_arrays, write_arrays

if TYPE_CHECKING:
    from dtfl_flower.tasks.models.frozen import Frozen

LACKING = "this node's frozen weights are not the server's, and it has yet to be sent those"
KIND, FORMAT_VERSION = "frozen weights", 1
MOST_KEPT = 4
"""Sets in the cache. A model that is never built alike twice would leave one for each run."""


class LackingError(InputError):
    pass


def require_held(frozen: "Frozen", checksum: str) -> None:
    if checksum and not holds(frozen, checksum):
        raise LackingError(LACKING)


def holds(frozen: "Frozen", checksum: str) -> bool:
    """Take them from the cache if the model's own differ. A damaged file counts as none."""
    if frozen.checksum == checksum:
        return True
    try:
        arrays, _ = read_arrays(path := _path(checksum), KIND, FORMAT_VERSION)
    except InputError:
        return False
    try:
        frozen.adopt(arrays)
    except ValueError as error:
        raise InputError(f"model: this node cannot use the server's weights, as {error}") from None
    with suppress(OSError):
        path.touch()  # Those in use are the last to go.
    return frozen.checksum == checksum


def _path(checksum: str) -> Path:
    # The server's text is never a path.
    return cache_dir() / "frozen" / f"{hashlib.sha256(checksum.encode()).hexdigest()}.safetensors"


def keep(checksum: str, arrays: Arrays) -> None:
    """On disk, since a node may start a new process for each message."""
    try:
        write_arrays(path := _path(checksum), KIND, FORMAT_VERSION, arrays)
    except OSError as error:
        raise InputError(
            f"this node cannot keep the model's frozen weights ({error.strerror}); "
            "set DTFL_CACHE_DIR to a folder that it can write to"
        ) from None
    with suppress(OSError):  # Another node on this machine may be doing the same.
        others = set(path.parent.glob("[!.]*.safetensors")) - {path}
        for old in sorted(others, key=lambda each: -each.stat().st_mtime)[MOST_KEPT - 1 :]:
            old.unlink()
