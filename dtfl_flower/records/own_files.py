"""Replaces whole files in a folder that users also write to, and destroys nothing of theirs."""

import hashlib
import itertools
import logging
from collections.abc import Iterable
from pathlib import Path

from twins.base.storage import replacing, writing

RUN_LEDGER = Path("checkpoint", "written.txt")


class OwnFiles:
    """The `ledger` lists the name and digest of each file that was written here."""

    def __init__(self, folder: Path, ledger: Path = RUN_LEDGER) -> None:
        self._folder, self._ledger = folder, folder / ledger

    def write(self, name: str, content: bytes) -> None:
        # Listed first, so that a kill leaves nothing of ours that looks like the user's.
        self.claim(name, content)
        self.make_way([name])
        with replacing(self._folder / name) as scratch:
            scratch.write_bytes(content)

    def remove(self, name: str) -> None:
        self.make_way([name])
        (self._folder / name).unlink(missing_ok=True)

    def claim(self, name: str, content: bytes) -> None:
        if (entry := _entry(name, content)) not in self._entries():
            with writing(self._ledger):
                self._ledger.parent.mkdir(exist_ok=True)
                with self._ledger.open("ab") as file:
                    file.write(b"\n" + entry)

    def was_edited(self, name: str) -> bool:
        listed = any(entry.startswith(f"{name} ".encode()) for entry in self._entries())
        return listed and self._is_foreign(name)

    def make_way(self, names: Iterable[str]) -> None:
        """Rename those that are not known to be as they were written."""
        for name in filter(self._is_foreign, names):
            (self._folder / name).rename(place_to_keep(self._folder / name))

    def _is_foreign(self, name: str) -> bool:
        path = self._folder / name
        return path.is_dir() or (
            path.exists() and _entry(name, path.read_bytes()) not in self._entries()
        )

    def _entries(self) -> list[bytes]:
        return self._ledger.read_bytes().splitlines() if self._ledger.exists() else []


def place_to_keep(path: Path) -> Path:
    """Return an unused name beside `path`, and tell the user of it."""
    marks = itertools.chain(["kept"], (f"kept-{number}" for number in itertools.count(2)))
    places = (path.with_name(f"{path.stem}.{mark}{path.suffix}") for mark in marks)
    place = next(each for each in places if not each.exists())
    logging.getLogger("dtfl").warning(
        "%s may hold changes of yours, so it is kept as %s.", path.name, place.name
    )
    return place


def _entry(name: str, content: bytes) -> bytes:
    return f"{name} {hashlib.sha256(content).hexdigest()}".encode()
