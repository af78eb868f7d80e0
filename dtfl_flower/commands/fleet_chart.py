"""The picture that `dtfl fleet check` draws: each column over time."""

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from dtfl_flower.report.charts.canvas import COLOURS, Chart, panels, paper_style, scale_x
from simulation.fleets.fleet import TraceProcess
from simulation.fleets.trace import Trace
from simulation.fleets.trace_file import FLAGS, RANGES
from twins.state import SENSORS

MOST_DEVICES = 1000
TIMES = 360
LABELS = {
    "link_mbps": "Link (Mbit/s)",
    "snr_db": "Signal to noise (dB)",
    "distance_m": "Distance (m)",
    "cpu_load": "CPU load",
    "memory_load": "Memory load",
    "battery": "Battery",
    "charging": "Share charging",
    "online": "Share online",
    "gflops": "Speed (GFLOP/s)",
    "downlink_mbps": "Downlink (Mbit/s)",
    "latency_s": "Delay (s)",
}
TIME_UNITS_S = {"days": 86400, "h": 3600, "min": 60, "s": 1}


def sampled_states(trace: Trace, period_s: float) -> dict[str, pd.DataFrame]:
    """Return [time, device] for each column that has values, as the simulated clock sees them."""
    count = len(trace.names)
    devices = np.linspace(0, count - 1, min(count, MOST_DEVICES)).round().astype(np.int64)
    time_s = (np.arange(TIMES) + 0.5) * period_s / TIMES
    states = TraceProcess(trace).states_at(devices, np.tile(time_s, (len(devices), 1)))
    columns = dict(zip(SENSORS, states.sensors.T, strict=True))
    columns |= {"online": states.online.T.astype(float), "gflops": states.gflops.T}
    columns["downlink_mbps"] = np.transpose(states.own_downlink_mbps)
    columns["latency_s"] = np.transpose(states.latency_s)
    return {
        name: pd.DataFrame(values, index=time_s)
        for name, values in columns.items()
        if not np.isnan(values).all()
    }


def fleet_picture(trace: Trace, period_s: float, file_format: str) -> bytes:
    columns = sampled_states(trace, period_s)
    unit = next((unit for unit, size_s in TIME_UNITS_S.items() if period_s >= 5 * size_s), "s")
    length, (fleet, first) = period_s / TIME_UNITS_S[unit], COLOURS[:2]
    legend = [
        (Line2D([], [], color=fleet), "Median device, or share of devices"),
        (Patch(color=fleet, alpha=0.2, linewidth=0), "10th to 90th percentile"),
        (Line2D([], [], color=first, linewidth=0.6), f"Device {trace.names[0][:16]}"),
    ]
    with paper_style():
        figure, grid = panels(3, 1.2, rows=-(-len(columns) // 3), gap_in=0.72, legend=legend)
        for axes, (name, table) in zip(grid, columns.items(), strict=False):
            time = table.index / TIME_UNITS_S[unit]
            if name in FLAGS:
                axes.plot(time, table.mean(axis=1), color=fleet)
            else:
                low, median, high = table.T.quantile([0.1, 0.5, 0.9]).to_numpy()
                axes.fill_between(time, low, high, color=fleet, alpha=0.2, linewidth=0)
                axes.plot(time, table[0], color=first, linewidth=0.6)
                axes.plot(time, median, color=fleet)
            if name == "online" or RANGES[name] == (0, 1):
                axes.set_ylim(0, 1.03)
            elif RANGES[name][0] >= 0:
                axes.set_ylim(0, 1.03 * axes.get_ylim()[1])
            axes.set(xlim=(0, length), xlabel=f"Time ({unit})", ylabel=LABELS[name])
            scale_x(axes, 0, length)
            axes.grid(axis="y")
        for axes in grid[len(columns) :]:
            axes.remove()
        return Chart("Fleet", "", figure).encoded(file_format)
