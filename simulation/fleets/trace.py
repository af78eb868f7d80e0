"""The recorded states of a fleet's devices."""

from dataclasses import dataclass

import numpy as np

from simulation.fleets.trace_columns import NETWORK, Source
from twins.base.arrays import Bools, Floats, Ints

CONSTANT_PERIOD_S = 3600.0


@dataclass(frozen=True)
class Trace:
    """A fleet file's rows, sorted by device and then by time."""

    names: list[str]
    """The devices, in order of first appearance."""
    offsets: Ints
    """Device `d` has the rows `offsets[d]:offsets[d + 1]`."""
    time_s: Floats
    """Since the file's earliest time; strictly increasing within a device."""
    sensors: Floats
    """[row, sensor]; NaN where the file gives no value. The link rate is always filled."""
    online: Bools
    gflops: Floats
    sources: tuple[Source, ...] = ()
    """The columns that the file has."""
    lengths_s: Floats | None = None
    """Each device's period, if they come from several files."""
    network: Floats | None = None
    """[row, column of `NETWORK`]; NaN where the file gives no value, or None throughout."""

    @property
    def owners(self) -> Ints:
        """Each row's device."""
        return np.repeat(np.arange(len(self.names)), np.diff(self.offsets))

    @property
    def gaps_s(self) -> Floats:
        """The times from each row to its device's next one."""
        return np.delete(np.diff(self.time_s), self.offsets[1:-1] - 1)

    @property
    def periods_s(self) -> Floats:
        """When each device's file ends. Its last rows last as long as its rows usually do."""
        if self.lengths_s is not None:
            return self.lengths_s
        last_s = np.median(gaps_s) if len(gaps_s := self.gaps_s) else CONSTANT_PERIOD_S
        return np.full(len(self.names), self.time_s.max() + last_s)

    def reordered(self, devices: Ints) -> "Trace":
        counts = np.diff(self.offsets)[devices]
        offsets = np.append(0, np.cumsum(counts))
        rows = np.repeat(self.offsets[devices] - offsets[:-1], counts) + np.arange(offsets[-1])
        columns = self.time_s[rows], self.sensors[rows], self.online[rows], self.gflops[rows]
        names = [self.names[device] for device in devices]
        network = None if self.network is None else self.network[rows]
        return Trace(names, offsets, *columns, self.sources, self.periods_s[devices], network)


def joined(traces: list[Trace]) -> Trace:
    """Put devices side by side. Each keeps its own file's start and end."""
    networks = [
        np.broadcast_to(np.nan if t.network is None else t.network, (len(t.time_s), len(NETWORK)))
        for t in traces
    ]
    return Trace(
        [name for each in traces for name in each.names],
        np.append(0, np.cumsum(np.concatenate([np.diff(each.offsets) for each in traces]))),
        np.concatenate([each.time_s for each in traces]),
        np.concatenate([each.sensors for each in traces]),
        np.concatenate([each.online for each in traces]),
        np.concatenate([each.gflops for each in traces]),
        tuple(dict.fromkeys(source for each in traces for source in each.sources)),
        np.concatenate([each.periods_s for each in traces]),
        np.concatenate(networks) if any(each.network is not None for each in traces) else None,
    )
