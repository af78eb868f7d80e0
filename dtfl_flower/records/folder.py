"""Makes a run's folder, and reads a finished one."""

import itertools
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from dtfl_flower.config.schema import Config, Values, make_config, read_stored
from dtfl_flower.records.rows import FORMAT_VERSION
from dtfl_flower.records.tables import from_text
from twins.base.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from dtfl_flower.records.run_data import RunData

TEXT_COLUMNS = ("device", "note")


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists, and a run never overwrites another's files")


def claim_folder(config: Config, named: Path | None) -> Path:
    """Return an empty folder. Creating its config.toml is what claims it against other runs."""
    if named:
        require_unused(named)
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9-]+', '-', config.strategy)}"
    for attempt in itertools.count(1):
        folder = named or Path(config.out_dir, stem if attempt == 1 else f"{stem}-{attempt}")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            (folder / "config.toml").touch(exist_ok=False)
            break
        except FileExistsError:
            if named:
                require_unused(named)
    return folder.resolve()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep a second process from resuming a run that is still going."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.toml").touch()
    lock = FileLock(folder / "checkpoint" / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"{folder} is in use by a run that is still going") from None
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Run:
    """A run's folder. Tables are read when first used."""

    folder: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", Path(self.folder).expanduser())

    def model(self, width: float = 1.0) -> "nn.Module":
        """Return a new copy of the final model, in eval mode, with `width` of each hidden layer."""
        from dtfl_flower.records.export import export_model

        weights, awake = self.folder / "model.safetensors", self.summary.get("model_width", 1.0)
        return export_model(make_config(self.config), self.data, weights, width, awake)

    def predict(self, examples: Any) -> "pd.DataFrame":
        """Apply the model to examples in the source's form, or to those in a file or folder."""
        from dtfl_flower.records.prediction import predict

        return predict(self.model(), self.data, examples)

    @cached_property
    def data(self) -> "RunData":
        """The run's classes, preparation and examples."""
        from dtfl_flower.records.run_data import RunData

        summary = self.summary if (self.folder / "summary.json").exists() else {}
        return RunData(self.folder, make_config(self.config), summary.get("data_fingerprint"))

    @cached_property
    def config(self) -> Values:
        """Every setting by dotted key. Paths are absolute."""
        return read_stored(self.folder / "config.toml")

    @cached_property
    def summary(self) -> dict[str, Any]:
        path = self.folder / "summary.json"
        try:
            summary: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
            newer = summary["format_version"] > FORMAT_VERSION
        except FileNotFoundError as error:
            raise InputError(f"{self.folder} has no summary.json: not a finished run") from error
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path}: not a run's summary ({error!r})") from error
        if newer:
            raise InputError(f"{path}: written by a newer dtfl-flower; upgrade to open it")
        return summary

    @cached_property
    def rounds(self) -> "pd.DataFrame":
        return self._table("rounds.csv")

    @cached_property
    def clients(self) -> "pd.DataFrame":
        return self._table("clients.csv")

    @cached_property
    def candidates(self) -> "pd.DataFrame":
        return self._table("candidates.csv")

    @cached_property
    def telemetry(self) -> "pd.DataFrame":
        """What real nodes reported; a simulated run has none."""
        return self._table("telemetry.csv")

    @cached_property
    def exchanges(self) -> "pd.DataFrame":
        """How long each message to a real node took."""
        return self._table("exchanges.csv")

    @cached_property
    def evaluations(self) -> "pd.DataFrame":
        """Each node's part in each round's accuracy, where the nodes hold the data."""
        return self._table("evaluations.csv")

    @cached_property
    def devices(self) -> "pd.DataFrame":
        """The final model's metric on each device's own held-out examples."""
        return self._table("devices.csv")

    @cached_property
    def hierarchy(self) -> "pd.DataFrame":
        """Each device's edge, frequency and queue, under a strategy that has edges."""
        return self._table("hierarchy.csv")

    @cached_property
    def edges(self) -> "pd.DataFrame":
        """Where the edges stand, in a simulated hierarchy."""
        return self._table("edges.csv")

    @cached_property
    def payments(self) -> "pd.DataFrame":
        """The ledger, under an incentive scheme."""
        return self._table("payments.csv")

    @cached_property
    def twins(self) -> "pd.DataFrame":
        """What the twins believed at the end, under `twin` and `twin-paper`."""
        return self._table("twins.csv")

    def _table(self, name: str) -> "pd.DataFrame":
        import pandas as pd

        try:
            table = pd.read_csv(
                self.folder / name,
                dtype=dict.fromkeys(TEXT_COLUMNS, str),
                keep_default_na=False,  # A device may be called NA.
                na_values=[""],
            )
        except (OSError, ValueError) as error:
            raise InputError(f"{self.folder / name}: unreadable ({error})") from error
        for column in table.columns.intersection(list(TEXT_COLUMNS)):
            table[column] = table[column].fillna("").map(from_text)
        return table
