"""The simulated fleets: synthetic, from a trace, ideal, or still in a square."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from simulation.fleets.client_devices import device_order
from simulation.fleets.edges import EdgeProcess, Edges, Square
from simulation.fleets.settings import TraceSettings
from simulation.fleets.trace import Trace
from simulation.fleets.trace_file import read_trace
from twins.base.arrays import Bools, Floats, Ints
from twins.base.errors import InputError
from twins.base.streams import uniform_field
from twins.process import SyntheticProcess
from twins.radio import Terrain, channel_to, link_mbps_at
from twins.settings import HardwareSettings, SquareSettings, SyntheticSettings
from twins.state import CHARGING, DISTANCE, LINK, SENSORS, SNR, StateProcess, States

IDEAL_LINK_MBPS = 100.0


@dataclass(frozen=True)
class Fleet:
    names: Sequence[str]
    process: StateProcess
    band_mhz: float | None = None
    """Set where upload rates follow the radio formula."""
    terrain: Terrain | None = None
    """Set where devices have positions."""
    edges: Edges | None = None

    def with_edges(self, count: int) -> "Fleet":
        """Put edge servers among the devices. Without positions, each has one edge in reach."""
        if self.terrain is None:
            return self
        edges = Edges(self.terrain, count)
        return replace(self, process=EdgeProcess(self.process, edges), edges=edges)


def _numbered(count: int) -> list[str]:
    return [f"d{device:0{len(str(count - 1))}}" for device in range(count)]


def synthetic_fleet(
    count: int, seed: int, settings: SyntheticSettings, hardware: HardwareSettings
) -> Fleet:
    process = SyntheticProcess(seed, settings, hardware)
    return Fleet(_numbered(count), process, hardware.band_mhz, process)


def ideal_fleet(count: int, hardware: HardwareSettings) -> Fleet:
    """Identical, idle, mains-powered devices on a fast link."""
    return _constant_fleet(np.full(count, hardware.gflops), {LINK: IDEAL_LINK_MBPS})


def square_fleet(
    count: int, seed: int, settings: SquareSettings, hardware: HardwareSettings, flops: float
) -> Fleet:
    """`flops` is the cost of training the whole model on one example."""
    devices, terrain = np.arange(count), Square(seed, settings.side_m, hardware)
    spread = settings.most_cycles - settings.least_cycles
    cycles = settings.least_cycles + spread * uniform_field(seed, "cycles", devices)
    distance_m, snr_db = channel_to(terrain, devices, np.zeros(1), 0, np.zeros(1, complex))
    readings = {LINK: link_mbps_at(snr_db, hardware.band_mhz), SNR: snr_db, DISTANCE: distance_m}
    fleet = _constant_fleet(flops / cycles * hardware.max_ghz, readings)
    return replace(fleet, band_mhz=hardware.band_mhz, terrain=terrain)


def _constant_fleet(gflops: Floats, readings: Mapping[int, Floats | float]) -> Fleet:
    count = len(gflops)
    sensors = np.full((count, len(SENSORS)), np.nan)
    for sensor, values in readings.items():
        sensors[:, sensor] = values
    rows, online = np.arange(count + 1), np.ones(count, bool)
    trace = Trace(_numbered(count), rows, np.zeros(count), sensors, online, gflops)
    return Fleet(trace.names, TraceProcess(trace, start_s=-np.inf))


def trace_fleet(
    path: Path,
    count: int,
    hardware: HardwareSettings,
    settings: TraceSettings | None = None,
    clients: Sequence[object] = (),
) -> Fleet:
    """The first `count` devices of a fleet file or folder; all of them if `count` is 0.

    Devices that are named as the data's `clients` come first, so that device i holds client i.
    """
    trace = read_trace(path, hardware, settings)
    if clients and (order := device_order(path, trace.names, clients)) is not None:
        if 0 < count < len(clients):
            raise InputError(
                f"num-clients is {count}, but each of the {len(clients):,} clients has a device of "
                f"its name in {path}; raise it, or leave it out"
            )
        trace = trace.reordered(order)
    if count > len(trace.names):
        raise InputError(f"num-clients is {count}, but {path} has {len(trace.names)} devices")
    return Fleet(trace.names[: count or None], TraceProcess(trace))


class TraceProcess:
    """A row holds until the device's next one, and a file starts again when it ends.

    A device's first row also covers any time before it.
    """

    def __init__(self, trace: Trace, start_s: float = 0.0) -> None:
        self.start_s, self._trace = start_s, trace
        self._counts = np.diff(trace.offsets)
        owner, self._periods_s = trace.owners, trace.periods_s
        self.period_s = float(self._periods_s.max())
        self._time_s = trace.time_s.copy()
        self._time_s[trace.offsets[:-1]] = 0
        # Each device gets its own stretch of one axis, so that one search serves all of them.
        self._stride_s = 2.0 ** np.ceil(np.log2(self.period_s) + 1)
        self._keys = owner * self._stride_s + self._time_s
        charging = trace.sensors[:, CHARGING] == 1
        self._last_charging = np.maximum.accumulate(np.where(charging, np.arange(len(owner)), -1))

    def states_at(self, devices: Ints, time_s: Floats) -> States:
        rows, trace = self._rows(devices[:, None], time_s), self._trace
        network = () if trace.network is None else np.moveaxis(trace.network[rows], -1, 0)
        return States(trace.sensors[rows], trace.online[rows], trace.gflops[rows], *network)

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
        keys = devices * self._stride_s + time_s % self._periods_s[devices]
        return np.searchsorted(self._keys, keys, side="right") - 1

    def _start_of(self, devices: Ints, rows: Ints, time_s: float) -> Floats:
        """Return when rows begin, counting on into other cycles than the one at `time_s`."""
        first, period_s = self._trace.offsets[devices], self._periods_s[devices]
        cycles, row = np.divmod(rows - first, self._counts[devices])
        return (time_s // period_s + cycles) * period_s + self._time_s[first + row]
