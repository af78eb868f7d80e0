"""A real node's states of a client algorithm. On disk, they outlast the node's process.

The node cannot know whether its update will be used. So it files each new state under its round,
and the next order says which to go on from."""

import hashlib
import shutil
import time
from contextlib import suppress

from dtfl_flower.config.cache import cache_dir
from strategies.protocol.parcels import Versions
from twins.base.arrays import Arrays
from twins.base.errors import InputError
from twins.base.storage import read_arrays, write_arrays

KIND, FORMAT_VERSION = "client state", 1
KEPT_S = 30 * 86_400.0
"""How long the states of another run stay, once it has stopped writing them."""


class StateStore:
    def __init__(self, versions: Versions) -> None:
        self._versions = versions
        name = hashlib.sha256(versions.owner.encode()).hexdigest()[:32]  # Never the server's text.
        self._folder = cache_dir() / "client-states" / name

    def read(self) -> Arrays | None:
        """Return None if it is lost or damaged."""
        if not (used := self._versions.used):
            return {}
        try:
            return read_arrays(self._folder / f"{used}.safetensors", KIND, FORMAT_VERSION)[0]
        except InputError:
            return None

    def write(self, server_round: int, state: Arrays) -> None:
        try:
            write_arrays(self._folder / f"{server_round}.safetensors", KIND, FORMAT_VERSION, state)
        except OSError as error:
            raise InputError(
                f"client: this node cannot keep its state ({error.strerror}); "
                "set DTFL_CACHE_DIR to a folder that it can write to"
            ) from None
        needed = self._versions.used, self._versions.saved
        with suppress(OSError):  # Another node on this machine may be tidying too.
            for path in self._folder.iterdir():
                number = int(path.stem) if path.stem.isdecimal() else -1
                if number < server_round and number not in needed:
                    path.unlink()
            for folder in () if self._versions.used else self._folder.parent.iterdir():
                if folder.stat().st_mtime < time.time() - KEPT_S:
                    shutil.rmtree(folder)
