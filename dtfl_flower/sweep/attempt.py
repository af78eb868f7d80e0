"""One try at a cell, in whichever process runs it."""

import shutil
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dtfl_flower.config import Config, Values, make_config
from dtfl_flower.console import plain_console
from dtfl_flower.superlink import stop_flower
from twins.errors import InputError
from twins.storage import WriteError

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


def run_attempt(values: Values, attempt: Attempt, cores: int = 1) -> str:
    """Run a cell. Return why it failed, or "" if it finished."""
    try:
        config = make_config(values)
        if config.engine == "flower":
            from dtfl_flower.sweep.flower_cells import run_through_flower

            run_through_flower(config, attempt, cores)
        else:
            _run_batched(config, attempt)
    except (Exception, SystemExit) as error:
        attempt.note(traceback.format_exc())
        plain = isinstance(error, InputError | WriteError)
        return str(error) if plain else f"{type(error).__name__}: {error}"
    return ""


def _run_batched(config: Config, attempt: Attempt) -> None:
    import torch

    from dtfl_flower.runner import run_config

    torch.set_num_threads(1)
    run_config(
        config,
        console=plain_console(quiet=True),
        out=attempt.run_folder,
        report=False,
        checkpoints=False,
    )
