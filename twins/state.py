"""A device's state, as the world holds it and as telemetry reports it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from twins.base.arrays import Bools, Floats, Ints

TELEMETRY_INTERVAL_S = 5.0
SENSORS = ("link_mbps", "snr_db", "distance_m", "cpu_load", "memory_load", "battery", "charging")
LINK, SNR, DISTANCE, CPU_LOAD, MEMORY_LOAD, BATTERY, CHARGING = range(len(SENSORS))
SENSOR_LOW = np.array([0, -100, 0, 0, 0, 0, 0], float)
SENSOR_HIGH = np.array([1e6, 200, 1e7, 1, 1, 1, 1], float)
CAPACITIES = ("memory_mb", "battery_wh")
ABILITIES = ("can_shrink", "can_limit_steps", "can_stop_early")


@dataclass(frozen=True)
class States:
    """Ground truth for [device, time]."""

    sensors: Floats
    """[device, time, sensor]; NaN where the device lacks the sensor."""
    online: Bools
    gflops: Floats
    own_downlink_mbps: Floats | float = np.nan
    """NaN where the link's rate serves both ways."""
    latency_s: Floats | float = np.nan
    """The fixed delay of an exchange; NaN where the fleet does not say."""

    @property
    def downlink_mbps(self) -> Floats:
        own = self.own_downlink_mbps
        return np.where(np.isnan(own), self.sensors[..., LINK], own)


@dataclass(frozen=True)
class Telemetry:
    """What some devices reported. NaN marks a missing reading."""

    devices: Ints
    time_s: Floats
    """[device, sample]: when each interval ended, oldest first; NaN where there is no sample."""
    sensors: Floats
    """[device, sample, sensor]."""
    samples: Floats
    """How many training examples each device holds."""
    round_trip_s: Floats | None = None
    """How long an empty message took to be answered, for devices that are new or have restarted."""
    edge_mbps: Floats | None = None
    """[device, edge]: the newest link rates, where a device can reach more than one edge."""
    abilities: Bools | None = None
    """[device, ability], as the devices declare them."""
    capacities: Floats | None = None
    """[device, capacity]."""


class StateProcess(Protocol):
    """Piecewise-constant state over time, computed on demand in any order."""

    @property
    def start_s(self) -> float:
        """Nothing is known before this time."""

    def states_at(self, devices: Ints, time_s: Floats) -> States:
        """Return the states at times [device, time]."""

    def changes_after(self, devices: Ints, time_s: float, count: int) -> Floats:
        """Return the next `count` times [device, count] at which each state may change."""

    def online_at(self, devices: Ints, time_s: float) -> Bools:
        """Return who is online."""

    def last_charged_s(self, devices: Ints, time_s: float) -> Floats:
        """Return when each device was last charging, or minus infinity."""


def recent_sensors(
    process: StateProcess, devices: Ints, now_s: float, count: int
) -> tuple[Floats, Floats]:
    """Return end times and readings of the last `count` telemetry intervals that have ended."""
    starts = (np.floor(now_s / TELEMETRY_INTERVAL_S) - np.arange(count, 0, -1)) * (
        TELEMETRY_INTERVAL_S
    )
    starts = np.broadcast_to(starts, (len(devices), count))
    states = process.states_at(devices, starts)
    known = starts >= process.start_s
    return (
        np.where(known, starts + TELEMETRY_INTERVAL_S, np.nan),
        np.where(known[..., None], states.sensors, np.nan),
    )
