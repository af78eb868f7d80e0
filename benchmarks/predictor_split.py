"""Splits a fleet in two, so that neither devices nor times are shared."""

from dataclasses import dataclass

import numpy as np

from simulation.fleets.fleet import Fleet
from twins.base.arrays import Bools, Floats, Ints
from twins.base.streams import stream
from twins.state import StateProcess, States

SYNTHETIC_PERIOD_S = 3600.0
GUARD_S = 300.0
"""No invitation is sent this near a half's end, so that its work cannot reach the other half."""


@dataclass(frozen=True)
class Part:
    """Some devices, numbered from 0, on a clock that starts at `from_s`."""

    whole: StateProcess
    devices: Ints
    from_s: float
    open_s: float
    """After this long nobody can be invited."""
    start_s = 0.0

    def states_at(self, devices: Ints, time_s: Floats) -> States:
        return self.whole.states_at(self.devices[devices], time_s + self.from_s)

    def changes_after(self, devices: Ints, time_s: float, count: int) -> Floats:
        changes_s = self.whole.changes_after(self.devices[devices], time_s + self.from_s, count)
        return changes_s - self.from_s

    def online_at(self, devices: Ints, time_s: float) -> Bools:
        online = self.whole.online_at(self.devices[devices], time_s + self.from_s)
        return online & (time_s < self.open_s)

    def last_charged_s(self, devices: Ints, time_s: float) -> Floats:
        return self.whole.last_charged_s(self.devices[devices], time_s + self.from_s) - self.from_s


def halves(fleet: Fleet, seed: int) -> tuple[Part, Part]:
    """Return a random half of the devices early on, and the other half later."""
    half_s = getattr(fleet.process, "period_s", SYNTHETIC_PERIOD_S) / 2
    if half_s < 2 * GUARD_S or len(fleet.names) < 2:
        raise SystemExit(f"The fleet needs two devices and {4 * GUARD_S:.0f} s to be split.")
    early, late = np.array_split(stream(seed, "split").permutation(len(fleet.names)), 2)
    return (
        Part(fleet.process, early, 0.0, half_s - GUARD_S),
        Part(fleet.process, late, half_s, half_s - GUARD_S),
    )
