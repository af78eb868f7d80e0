"""The scratch folder of one try at a cell."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dtfl_flower.launch.superlink import stop_flower

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
"""A sum's rounding depends on how many threads share it, so every cell gets exactly one."""


@dataclass(frozen=True)
class Attempt:
    """A scratch folder."""

    folder: Path

    @property
    def run_folder(self) -> Path:
        return self.folder / "run"

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def flower_home(self) -> Path:
        return self.folder / "flower"

    def note(self, text: str) -> None:
        """A full disk must not hide the error that is being noted."""
        with (
            suppress(OSError),
            self.log.open("a", encoding="utf-8", errors="backslashreplace") as log,
        ):
            log.write(text)

    def discard(self) -> None:
        if self.flower_home.exists():
            stop_flower(self.flower_home)
        shutil.rmtree(self.folder, ignore_errors=True)
