"""The simulated fleets: synthetic, from a trace, or ideal."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from simulation.trace_file import Trace, read_trace
from twins.errors import InputError
from twins.process import SyntheticProcess
from twins.settings import HardwareSettings, SyntheticSettings
from twins.state import CHARGING, LINK, SENSORS, Bools, Floats, Ints, StateProcess, States

IDEAL_LINK_MBPS = 100.0
CONSTANT_PERIOD_S = 3600.0


@dataclass(frozen=True)
class Fleet:
    names: Sequence[str]
    process: StateProcess
    band_mhz: float | None = None
    """Set where upload rates follow the radio formula."""


def _numbered(count: int) -> list[str]:
    return [f"d{device:0{len(str(count - 1))}}" for device in range(count)]


def synthetic_fleet(
    count: int, seed: int, settings: SyntheticSettings, hardware: HardwareSettings
) -> Fleet:
    return Fleet(_numbered(count), SyntheticProcess(seed, settings, hardware), hardware.band_mhz)


def ideal_fleet(count: int, hardware: HardwareSettings) -> Fleet:
    """Identical, idle, mains-powered devices on a fast link."""
    sensors = np.full((count, len(SENSORS)), np.nan)
    sensors[:, LINK] = IDEAL_LINK_MBPS
    trace = Trace(
        _numbered(count),
        np.arange(count + 1),
        np.zeros(count),
        sensors,
        np.ones(count, bool),
        np.full(count, hardware.gflops),
    )
    return Fleet(trace.names, TraceProcess(trace, start_s=-np.inf))


def trace_fleet(path: Path, count: int, hardware: HardwareSettings) -> Fleet:
    """The first `count` devices of a fleet file; all of them if `count` is 0."""
    trace = read_trace(path, hardware)
    if count > len(trace.names):
        raise InputError(f"num-clients is {count}, but {path} has {len(trace.names)} devices")
    return Fleet(trace.names[: count or None], TraceProcess(trace))


class TraceProcess:
    """A row holds until the device's next one, and the trace starts again when it ends.

    A device's first row also covers any time before it. The file's last rows last as long as its
    rows usually do.
    """

    def __init__(self, trace: Trace, start_s: float = 0.0) -> None:
        self.start_s, self._trace = start_s, trace
        self._counts = np.diff(trace.offsets)
        owner = np.repeat(np.arange(len(self._counts)), self._counts)
        gaps_s = np.diff(trace.time_s)[owner[1:] == owner[:-1]]
        last_s = np.median(gaps_s) if len(gaps_s) else CONSTANT_PERIOD_S
        self.period_s = float(trace.time_s.max() + last_s)
        self._time_s = trace.time_s.copy()
        self._time_s[trace.offsets[:-1]] = 0
        # Each device gets its own stretch of one axis, so that one search serves all of them.
        self._stride_s = 2.0 ** np.ceil(np.log2(self.period_s) + 1)
        self._keys = owner * self._stride_s + self._time_s
        charging = trace.sensors[:, CHARGING] == 1
        self._last_charging = np.maximum.accumulate(np.where(charging, np.arange(len(owner)), -1))

    def states_at(self, devices: Ints, time_s: Floats) -> States:
        rows = self._rows(devices[:, None], time_s)
        return States(self._trace.sensors[rows], self._trace.online[rows], self._trace.gflops[rows])

    def changes_after(self, devices: Ints, time_s: float, count: int) -> Floats:
        rows = self._rows(devices, time_s)[:, None] + np.arange(1, count + 1)
        return np.maximum(time_s, self._start_of(devices[:, None], rows, time_s))

    def online_at(self, devices: Ints, time_s: float) -> Bools:
        return self._trace.online[self._rows(devices, time_s)]

    def last_charged_s(self, devices: Ints, time_s: float) -> Floats:
        first, counts = self._trace.offsets[devices], self._counts[devices]
        this_cycle = self._last_charging[self._rows(devices, time_s)]
        any_cycle = self._last_charging[first + counts - 1]
        rows = np.where(this_cycle >= first, this_cycle, any_cycle - counts)
        ended_s = np.minimum(time_s, self._start_of(devices, rows + 1, time_s))
        return np.where(any_cycle >= first, ended_s, -np.inf)

    def _rows(self, devices: Ints, time_s: Floats | float) -> Ints:
        keys = devices * self._stride_s + time_s % self.period_s
        return np.searchsorted(self._keys, keys, side="right") - 1

    def _start_of(self, devices: Ints, rows: Ints, time_s: float) -> Floats:
        """Return when rows begin, counting on into other cycles than the one at `time_s`."""
        first = self._trace.offsets[devices]
        cycles, row = np.divmod(rows - first, self._counts[devices])
        return (time_s // self.period_s + cycles) * self.period_s + self._time_s[first + row]
