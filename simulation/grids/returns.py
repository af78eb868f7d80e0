"""When a simulated fleet that is offline comes back."""

import math

import numpy as np

from simulation.world import World
from twins.base.arrays import Bools, Ints
from twins.state import BATTERY, CHARGING, LINK, States

LONGEST_ABSENCE_S = 7 * 86_400.0
"""For a fleet that does not repeat itself."""
STATES_AT_ONCE = 100_000
INSTANT_S = 1e-6


def _able(states: States) -> Bools:
    """A device that is online can still do nothing without a link, or with an empty battery."""
    link, battery, charging = (states.sensors[..., each] for each in (LINK, BATTERY, CHARGING))
    linked = (link != 0) & (states.downlink_mbps != 0)
    return np.asarray(states.online & linked & ((battery != 0) | (charging == 1)))


def any_able(world: World, online: Ints, now_s: float) -> bool:
    return any(
        _able(world.fleet.process.states_at(some, np.full((len(some), 1), now_s))).any()
        for some in (online[:8], online[8:])
        if len(some)
    )


def next_online_s(world: World, devices: Ints, now_s: float) -> float:
    """Return when the first of these devices, none able to work now, can; infinity if never."""
    if not len(devices):
        return math.inf
    process, first_s = world.fleet.process, math.inf
    # An emptied device may charge in one pass through a trace, and be online only in the next.
    last_s = now_s + 2 * getattr(process, "period_s", LONGEST_ABSENCE_S / 2)
    count, most = 8, max(8, STATES_AT_ONCE // len(devices))
    while len(devices) and now_s < min(first_s, last_s):
        # Just after each change, so that rounding cannot land before it.
        times_s = process.changes_after(devices, now_s, count) + INSTANT_S
        states = process.states_at(devices, times_s)
        charged = process.last_charged_s(devices, now_s) > world.drained_at_s[devices]
        charges = np.logical_or.accumulate(states.sensors[..., CHARGING] == 1, axis=1)
        back = _able(states) & (charges | (charged | ~world.flat[devices])[:, None])
        first_s = min(first_s, float(times_s[back].min(initial=math.inf)))
        devices = devices[times_s[:, -1] < min(first_s, last_s)]
        now_s, count = float(times_s[:, -1].min()), min(4 * count, most)
    return first_s
