"""Fleets, work and twins that are small enough to reason about by hand."""

import numpy as np

from simulation.fleets.fleet import Fleet, TraceProcess
from simulation.fleets.trace import Trace
from simulation.fleets.trace_columns import NETWORK
from twins.state import SENSORS, Telemetry
from twins.store import TwinStore
from twins.work import Work

FAR_S = 10_000.0


def fleet_of(*devices, lasting=True):
    """Build a trace from one {time: changes} for each device; a row inherits from the one before.

    By default a megabyte takes 1 s to send, and so does a step of `toy_work`. A `lasting` trace
    holds its last state for longer than any test runs, rather than starting again.
    """
    rows, offsets = [], [0]
    for changes in devices:
        state = {"link_mbps": 8.0, "gflops": 1.5, "online": True}
        for time_s, change in sorted(
            {0: {}, **changes, **({FAR_S: {}} if lasting else {})}.items()
        ):
            state = {**state, **change, "time_s": time_s}
            rows.append(state)
        offsets.append(len(rows))
    trace = Trace(
        [f"toy-{device}" for device in range(len(devices))],
        np.array(offsets),
        np.array([row["time_s"] for row in rows], float),
        np.array([[row.get(name, np.nan) for name in SENSORS] for row in rows], float),
        np.array([row["online"] for row in rows], bool),
        np.array([row["gflops"] for row in rows], float),
        network=np.array([[row.get(name, np.nan) for name in NETWORK] for row in rows], float),
    )
    return Fleet(trace.names, TraceProcess(trace))


def toy_work(shape=(1,), **changes):
    """A megabyte each way, and four steps of 10 examples at 0.15 GFLOP each."""
    values = {
        "download_bytes": 1e6,
        "upload_bytes": 1e6,
        "flops_per_sample": 1.5e8,
        "memory_bytes": 1e6,
        "pruning_ratio": np.zeros(shape),
        "samples": 40,
        "batch_size": 10,
        "steps": 4,
        "share": 1.0,
        "budget_s": np.inf,
    }
    return Work.of(**{**values, **changes})


def telemetry_of(device, times_s, samples=40.0, **readings):
    """One device's report. Each reading is a number, or one for each time."""
    sensors = np.full((1, len(times_s), len(SENSORS)), np.nan)
    for name, values in readings.items():
        sensors[0, :, SENSORS.index(name)] = values
    return Telemetry(np.array([device]), np.array([times_s], float), sensors, np.array([samples]))


def twin_of(gflops=None, window=4, **readings):
    """A store whose device 0 has reported every 5 s, and whose speed is perhaps already known."""
    twins = TwinStore(window)
    twins.observe(telemetry_of(0, 5.0 * np.arange(1, window + 1), **readings))
    if gflops is not None:
        twins.table["log_gflops"][0] = np.log(gflops)
    return twins
