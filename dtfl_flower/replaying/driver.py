"""Simulates a real run again, on a fleet fitted to its records."""

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from dtfl_flower import api
from dtfl_flower.config.schema import Config, Values, flatten
from dtfl_flower.console import plain_console
from dtfl_flower.data.stored_task import has_begun
from dtfl_flower.records.config_file import write_config
from dtfl_flower.records.folder import Run, claim_folder, require_unused
from dtfl_flower.replaying.comparison import compare, comparison_lines
from dtfl_flower.replaying.fit import DIGITS, FittedFleet, fit_fleet
from dtfl_flower.replaying.settings import needs_stand_in, replay_values, require_changeable
from dtfl_flower.replaying.stand_in import write_stand_in
from twins.base.errors import InputError
from twins.base.storage import replacing

FLEET = "fleet.csv"
STAND_IN_NOTE = (
    "The nodes held their own data, so the replay trains on as many random examples. Its times "
    "are predictions, but its metrics, and whatever a strategy decides by losses, mean nothing."
)


@dataclass(frozen=True)
class Replay:
    run: Run
    """The simulated run, with the fitted fleet in its folder."""
    times: pd.DataFrame
    """`observed` and `predicted`, with a row for each measure."""
    notes: list[str]
    """What the records could not determine."""

    def __str__(self) -> str:
        notes = ["", "Not determined by the records:", *(f"- {note}" for note in self.notes)]
        return "\n".join([comparison_lines(self.times), *(notes if self.notes else ())])


def replay(
    source: Run | str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    report: bool = True,
) -> Replay:
    """Fit a fleet to a run on real nodes, and simulate that run with `overrides` laid over it."""
    real = source if isinstance(source, Run) else Run(Path(source))
    overrides, named = flatten(overrides or {}), None if out is None else Path(out)
    require_changeable(overrides)
    if named:
        require_unused(named)
    fitted = fit_fleet(real)
    stands_in, values = needs_stand_in(real, overrides), replay_values(real, fitted, overrides)
    config = api.load_config(values)
    if config.num_clients > len(fitted.examples):
        raise InputError(f"num-clients: the real run had only {len(fitted.examples):,} devices")
    was_there, folder = bool(named and named.exists()), claim_folder(config, named)
    try:
        values["fleet"] = _write_fleet(fitted, folder / FLEET, "latency-s" in overrides)
        if stands_in:
            values["dataset"] = str(write_stand_in(folder, real.data.schema, fitted.examples))
        config = api.load_config(values)
        _require_growth_possible(config)
        write_config(config, folder / "config.toml")
        run = api.run(out=folder, resume=True, quiet=quiet, report=report)
    except InputError:
        if not has_begun(folder):  # So that the mended command finds the folder free.
            _empty(folder, keep=was_there)
        raise
    notes = [*fitted.notes, *_about_changes(real.config, config), *[STAND_IN_NOTE] * stands_in]
    result = Replay(run, compare(real, run, not stands_in), notes)
    plain_console(quiet=quiet).print(f"\n{result}")
    return result


def _require_growth_possible(config: Config) -> None:
    """The run starts as if resumed, to find its fleet in its folder, and would let this pass."""
    from dtfl_flower.experiment import Experiment

    _ = Experiment(config).start_width


def _empty(folder: Path, keep: bool) -> None:
    """It was empty when it was claimed, so all that is in it is this replay's."""
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if not keep:
        folder.rmdir()


def _write_fleet(fitted: FittedFleet, path: Path, without_delay: bool) -> str:
    """A column would win over the `latency-s` that the user has set."""
    table = fitted.as_file().drop(columns=["latency_s"] * without_delay)
    with replacing(path) as scratch:
        table.to_csv(scratch, index=False, float_format=f"%.{DIGITS}g")
    return str(path)


def _about_changes(real: Values, config: Config) -> Iterator[str]:
    now = config.values()
    if changed := [
        k for k in ("strategy", "model", "evaluate-every", "cohort-size") if now[k] != real[k]
    ]:
        yield (
            f"The server's own time, and the nodes' speed in GFLOP/s, are as they were measured, "
            f"although another {' or '.join(changed)} may change them."
        )
