"""`dtfl fleet generate` and `dtfl fleet check`."""

from pathlib import Path

import numpy as np
import pandas as pd
from rich.console import Console

from dtfl_flower.config import DEFAULT_NUM_CLIENTS, Config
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
    with replacing(out) as scratch:
        table.to_csv(scratch, index=False, float_format="%.5g")
    console.print(f"Wrote {count} devices and {len(table):,} rows to {out.resolve()}")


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
