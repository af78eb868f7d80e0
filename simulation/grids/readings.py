"""What the server hears of a simulated fleet's state, and when."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from simulation.world import World
from strategies.channels.live import GATHERING_S
from twins.base.arrays import Floats, Ints
from twins.state import LINK, TELEMETRY_INTERVAL_S, Telemetry, recent_sensors

POLL_S = 0.2
DEAD_MBPS = 1e-4
"""Below this rate, a query expires before it is answered."""
TAKEN, HEARD = range(2)


class Readings(Protocol):
    """It hands over only what devices measure. The channel adds what they declare."""

    interval_s: float
    """Until a reading is this old, a poll has nothing newer."""
    meters_energy: bool

    def poll(
        self, devices: Ints, window: int, now_s: float, connected: Ints
    ) -> tuple[Telemetry, float]:
        """Return the readings, and the time at which the server has them."""

    def query_stale(self, idle: Callable[[], Ints], now_s: float) -> None:
        """Ask those whose readings are old. Nobody waits for the answers."""

    def note_replies(self, devices: Ints, taken_s: Floats, heard_s: Floats) -> None: ...


class Unprompted:
    """The papers' devices measure their links and their energy, and report at short intervals."""

    STATE = ("introduced",)
    interval_s, meters_energy = TELEMETRY_INTERVAL_S, True

    def __init__(self, world: World) -> None:
        self._world = world
        self.introduced = np.zeros(len(world.fleet.names), bool)

    def poll(
        self, devices: Ints, window: int, now_s: float, connected: Ints
    ) -> tuple[Telemetry, float]:
        world, fleet = self._world, self._world.fleet
        now_s = max(now_s, fleet.process.start_s + TELEMETRY_INTERVAL_S)
        time_s, sensors = recent_sensors(fleet.process, devices, now_s, window)
        telemetry = _told(self, world, devices, time_s, sensors, now_s)
        if fleet.edges:
            channels = fleet.edges.channels(devices, time_s[:, -1:] - TELEMETRY_INTERVAL_S)
            telemetry = replace(telemetry, edge_mbps=channels[0, :, 0])
        return telemetry, now_s + POLL_S

    def query_stale(self, idle: Callable[[], Ints], now_s: float) -> None:
        pass

    def note_replies(self, devices: Ints, taken_s: Floats, heard_s: Floats) -> None:
        pass


class OnReplies:
    """As on real nodes, a reading rides on a reply, and no device can measure its link's rate."""

    STATE = ("introduced", "latest_s", "coming_s")
    interval_s, meters_energy = 0.0, False

    def __init__(self, world: World, stale_s: float) -> None:
        self._world, self._stale_s, count = world, stale_s, len(world.fleet.names)
        self.introduced = np.zeros(count, bool)
        self.latest_s, self.coming_s = np.full((2, count, 2), np.nan)
        """For each device, when a reading was taken and when it is heard: of the newest that the
        server has, and of the answer to a query that is on its way."""

    def poll(
        self, devices: Ints, window: int, now_s: float, connected: Ints
    ) -> tuple[Telemetry, float]:
        """A poll waits only if none of these has introduced itself yet, as a real run does."""
        if len(devices) and np.isnan(self.latest_s[devices, HEARD]).all():
            self._query(connected, _asked_s(self._world, now_s))
            due_s = np.fmax(self.coming_s[devices, HEARD], now_s)
            now_s = float(max(due_s.min(), min(due_s.max(), now_s + GATHERING_S)))
        self._query(devices[np.isnan(self.latest_s[devices, HEARD])], now_s)
        taken_s, heard_s = self.latest_s[devices].T[..., None]
        states = self._world.fleet.process.states_at(devices, np.nan_to_num(taken_s))
        slower_mbps = np.minimum(states.sensors[..., LINK], states.downlink_mbps)
        lost = slower_mbps[:, 0] < DEAD_MBPS
        self.latest_s[devices[lost]] = heard_s[lost] = np.nan
        sensors = np.where(np.isnan(heard_s)[..., None], np.nan, states.sensors)
        sensors[..., LINK] = np.nan
        return _told(self, self._world, devices, heard_s, sensors, now_s), now_s

    def query_stale(self, idle: Callable[[], Ints], now_s: float) -> None:
        if self.introduced.any():  # Otherwise the strategy reads nothing.
            self._query(idle(), now_s)

    def _query(self, idle: Ints, now_s: float) -> None:
        self._receive(now_s)
        fresh = self.latest_s[idle, HEARD] >= now_s - self._stale_s
        if len(asked := idle[~fresh & np.isnan(self.coming_s[idle, HEARD])]):
            self.coming_s[asked] = now_s + self._world.delay_s(asked, now_s)[:, None] * [0.5, 1]
            self._receive(now_s)

    def note_replies(self, devices: Ints, taken_s: Floats, heard_s: Floats) -> None:
        self.latest_s[devices] = np.column_stack([taken_s, heard_s])

    def _receive(self, now_s: float) -> None:
        came = np.flatnonzero(self.coming_s[:, HEARD] <= now_s)
        newer = came[~(self.latest_s[came, HEARD] > self.coming_s[came, HEARD])]
        self.latest_s[newer], self.coming_s[came] = self.coming_s[newer], np.nan


def _asked_s(world: World, now_s: float) -> float:
    """The first queries go out as the run begins, so `start-s` covers their delay."""
    return 0.0 if now_s == world.network.start_s else now_s


def _told(
    readings: Unprompted | OnReplies,
    world: World,
    devices: Ints,
    time_s: Floats,
    sensors: Floats,
    now_s: float,
) -> Telemetry:
    """A device's first readings come with the round trip of the query that fetched them."""
    new = ~readings.introduced[devices] & ~np.isnan(time_s[:, -1])
    round_trip_s = np.full(len(devices), np.nan)
    round_trip_s[new] = world.delay_s(devices[new], _asked_s(world, now_s))
    round_trip_s[round_trip_s == 0] = np.nan
    readings.introduced[devices[new]] = True
    sensors, samples = world.drained(devices, sensors, now_s), np.full(len(devices), np.nan)
    return Telemetry(devices, time_s, sensors, samples, round_trip_s)
