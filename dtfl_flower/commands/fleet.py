"""`dtfl fleet generate`, `export` and `check`."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from rich.console import Console

from dtfl_flower.config.schema import DEFAULT_NUM_CLIENTS, Config
from dtfl_flower.records.folder import Run
from dtfl_flower.replaying.fit import DIGITS, fit_fleet
from dtfl_flower.replaying.settings import clock_values
from simulation.fleets.fleet import Fleet, synthetic_fleet
from simulation.fleets.trace_columns import NETWORK
from simulation.fleets.trace_file import read_trace
from simulation.fleets.trace_logs import log_name, some_of
from simulation.tables.cells import MAX_ROWS
from twins.base.arrays import Floats, Ints
from twins.base.errors import InputError
from twins.base.storage import replacing
from twins.state import SENSORS, TELEMETRY_INTERVAL_S

ROWS_AT_ONCE = 200_000


def generate(config: Config, duration_s: float, out: Path, console: Console) -> None:
    count = config.num_clients or DEFAULT_NUM_CLIENTS
    if not count * duration_s / TELEMETRY_INTERVAL_S <= MAX_ROWS:
        raise InputError(f"num-clients and --duration-s ask for more than {MAX_ROWS:,} rows")
    fleet = synthetic_fleet(count, config.seed, config.synthetic, config.hardware)
    time_s = np.arange(0, duration_s, TELEMETRY_INTERVAL_S)
    groups = np.array_split(np.arange(count), min(count, 1 + count * len(time_s) // ROWS_AT_ONCE))
    _write((_rows_of(fleet, devices, time_s) for devices in groups), out, console)


def _rows_of(fleet: Fleet, devices: Ints, time_s: Floats) -> pd.DataFrame:
    count = len(devices)
    states = fleet.process.states_at(devices, np.tile(time_s, (count, 1)))
    return pd.DataFrame(
        {
            "device": np.repeat([fleet.names[device] for device in devices], len(time_s)),
            "time_s": np.tile(time_s.astype(int), count),
            "online": states.online.ravel().astype(int),
            **dict(zip(SENSORS, states.sensors.reshape(-1, len(SENSORS)).T, strict=True)),
            "gflops": states.gflops.ravel(),
        }
    )


def export(run_folder: Path, out: Path, console: Console) -> None:
    """Write the fleet that `dtfl replay` would simulate."""
    if out.exists() and out.resolve().parent == run_folder.resolve():
        raise InputError(f"{out} is one of the run's own files; choose another --out")
    fitted = fit_fleet(run := Run(run_folder))
    _write([fitted.as_file()], out, console, DIGITS)
    keys = " ".join(
        f"--set {key}={str(value).lower()}" for key, value in clock_values(run, fitted).items()
    )
    console.print(f"The clock follows the real run's with {keys}")
    for note in fitted.notes:
        console.print(note)


def _write(tables: Iterable[pd.DataFrame], out: Path, console: Console, digits: int = 7) -> None:
    """Join tables that have no device in common."""
    if out.suffix.lower() not in (".csv", ".gz"):
        raise InputError(f"{out}: a fleet file's name ends in .csv or .csv.gz")
    devices = rows = 0
    with replacing(out) as scratch:
        for table in tables:
            table.to_csv(
                scratch, mode="a", header=not rows, index=False, float_format=f"%.{digits}g"
            )
            devices, rows = devices + table.device.nunique(), rows + len(table)
    console.print(f"Wrote {devices:,} devices and {rows:,} rows to {out.resolve()}")


def check(config: Config, path: Path, console: Console, plot: Path | None = None) -> None:
    """Print and plot the values as a run will see them."""
    plot = plot or Path(f"{log_name(Path(path.absolute().name))}-check.png")
    if (file_format := plot.suffix[1:].lower()) not in ("png", "pdf", "svg"):
        raise InputError(f"{plot}: a plot's name ends in .png, .pdf or .svg")
    trace = read_trace(path, config.hardware, config.trace)
    shortest_s, period_s = trace.periods_s.min(), trace.periods_s.max()
    again = "the trace starts again after "
    if shortest_s < period_s:
        again = f"each log starts again when it ends, after {shortest_s:,.9g} to "
    table = pd.DataFrame(trace.sensors, columns=list(SENSORS))
    table["online"], table["gflops"] = trace.online.astype(float), trace.gflops
    if trace.network is not None:
        table[list(NETWORK)] = trace.network
    console.print(
        f"{len(trace.names):,} device{'s' * (len(trace.names) > 1)}, {len(table):,} rows; "
        f"{again}{period_s:,.9g} s."
    )
    origins = {
        each.name: each.title + (f", in {each.unit}" if each.scale != 1 else "")
        for each in trace.sources
    }
    console.print(f"Devices, from {origins.get('device', 'file names')}: {some_of(trace.names, 5)}")
    if len(gaps_s := trace.gaps_s):
        console.print(
            f"Times, from {origins['time_s']}: a device's rows are {gaps_s.min():,.6g} to "
            f"{gaps_s.max():,.6g} s apart, with a median of {np.median(gaps_s):,.6g} s."
        )
    origins = {"link_mbps": "(derived)", "online": "(always)", "gflops": "(a setting)"} | origins
    overview = table.agg(["min", "median", "mean", "max"]).T
    overview["missing"] = table.isna().mean().map("{:.0%}".format)
    overview["read from"] = [origins.get(name, "-") for name in table.columns]
    console.print(overview.to_string(float_format="{:.4g}".format, na_rep="-"))

    from dtfl_flower.commands.fleet_chart import fleet_picture

    picture = fleet_picture(trace, period_s, file_format)
    with replacing(plot) as scratch:
        scratch.write_bytes(picture)
    console.print(f"Plot: {plot.resolve()}")
