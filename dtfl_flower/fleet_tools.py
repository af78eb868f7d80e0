"""`dtfl fleet generate`, `export` and `check`."""

from pathlib import Path

import numpy as np
import pandas as pd
from rich.console import Console

from dtfl_flower.config import DEFAULT_NUM_CLIENTS, Config
from dtfl_flower.records.folder import Run
from dtfl_flower.records.tables import as_text
from simulation.fleets import TraceProcess, synthetic_fleet
from simulation.table_file import MAX_ROWS
from simulation.trace_file import read_trace
from twins.errors import InputError
from twins.state import SENSORS, TELEMETRY_INTERVAL_S
from twins.storage import replacing


def generate(config: Config, duration_s: float, out: Path, console: Console) -> None:
    count = config.num_clients or DEFAULT_NUM_CLIENTS
    if not count * duration_s / TELEMETRY_INTERVAL_S <= MAX_ROWS:
        raise InputError(f"num-clients and --duration-s ask for more than {MAX_ROWS:,} rows")
    fleet = synthetic_fleet(count, config.seed, config.synthetic, config.hardware)
    time_s = np.arange(0, duration_s, TELEMETRY_INTERVAL_S)
    states = fleet.process.states_at(np.arange(count), np.tile(time_s, (count, 1)))
    table = pd.DataFrame(
        {
            "device": np.repeat(fleet.names, len(time_s)),
            "time_s": np.tile(time_s.astype(int), count),
            "online": states.online.ravel().astype(int),
            **dict(zip(SENSORS, states.sensors.reshape(-1, len(SENSORS)).T, strict=True)),
            "gflops": states.gflops.ravel(),
        }
    )
    _write(table, out, console)


def export(run_folder: Path, out: Path, console: Console) -> None:
    """Use the rates achieved. A device is offline from a missed invitation until it answers."""
    run = Run(run_folder)
    if run.config.get("fleet") != "real":
        raise InputError(f"{run_folder} did not run on real nodes, so it recorded no telemetry")
    missed = run.clients[run.clients.outcome.isin(["late", "error"])]
    absences = pd.DataFrame({"device": missed.device, "time_s": missed.started_s, "online": 0})
    table = pd.concat([run.telemetry.assign(online=1), absences], ignore_index=True)
    table = table.sort_values(["device", "time_s"], ignore_index=True)
    table["link_mbps"], table["gflops"] = table.measured_mbps, table.measured_gflops
    readings = [*SENSORS, "gflops"]
    for fill in ("ffill", "bfill"):
        table[readings] = table.groupby("device")[readings].transform(fill)
    table.loc[table.link_mbps.isna(), "online"] = 0  # The device never finished a round.
    if not table.online.any():
        raise InputError(f"{run_folder}: no device finished a round, so no link was measured")
    table["device"] = table.device.map(as_text)
    _write(table[["device", "time_s", "online", *readings]].dropna(axis=1, how="all"), out, console)


def _write(table: pd.DataFrame, out: Path, console: Console) -> None:
    with replacing(out) as scratch:
        table.to_csv(scratch, index=False, float_format="%.7g")
    console.print(
        f"Wrote {table.device.nunique()} devices and {len(table):,} rows to {out.resolve()}"
    )


def check(config: Config, path: Path, console: Console) -> None:
    trace = read_trace(path, config.hardware)
    table = pd.DataFrame(trace.sensors, columns=list(SENSORS))
    table["online"], table["gflops"] = trace.online.astype(float), trace.gflops
    console.print(
        f"{len(trace.names):,} devices, {len(table):,} rows; "
        f"the trace starts again after {TraceProcess(trace).period_s:,.6g} s."
    )
    overview = table.agg(["min", "median", "mean", "max"]).T
    overview["missing"] = table.isna().mean().map("{:.0%}".format)
    console.print(overview.to_string(float_format="{:.4g}".format, na_rep="-"))
