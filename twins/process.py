"""Synthetic device state: mobility, fading, load, battery and churn.

Every value is a hash of (seed, device, time), so a fleet of any size costs nothing until asked.
The load and battery figures follow logs of 18 Android phones (Balaouras, Thessaloniki, 2020).
"""

from dataclasses import dataclass, replace

import numpy as np

from twins.base.arrays import Bools, Floats, Ints
from twins.base.streams import normal_field, uniform_field
from twins.radio import SHADOWING_DB, Places, channel_to, link_mbps_at
from twins.settings import HardwareSettings, SyntheticSettings
from twins.state import LINK, TELEMETRY_INTERVAL_S, States

MOVING_SHARE = 0.6
SHADOWING_DISTANCE_M = 50.0
SLOW_FACTOR, SLOW_LOSS_DB = 4.0, 10.0
CHARGE_PER_S = 0.6 / 3600


@dataclass(frozen=True)
class SyntheticProcess:
    seed: int
    settings: SyntheticSettings
    hardware: HardwareSettings
    start_s: float = -np.inf

    def states_at(self, devices: Ints, time_s: Floats) -> States:
        device = devices[:, None]
        tick = np.floor(time_s / TELEMETRY_INTERVAL_S).astype(np.int64)
        time_s = tick.astype(float) * TELEMETRY_INTERVAL_S
        distance_m, snr_db = channel_to(self, device, time_s, 0, np.zeros(1, complex))
        cpu_load = (
            self.settings.cpu_load
            + 0.13 * self._trait("cpu", device)
            + 0.12 * self._drift("cpu burst", device, time_s / 10)
            + 0.05 * self._drift("cpu trend", device, time_s / 600)
        )
        memory_load = (
            0.71
            + 0.07 * self._trait("memory", device)
            + 0.02 * self._drift("memory trend", device, time_s / 60)
        )
        battery, since_charge_s = self._battery(device, time_s)
        sensors = (
            link_mbps_at(snr_db, self.hardware.band_mhz),
            snr_db,
            distance_m,
            cpu_load.clip(0, 1),
            memory_load.clip(0, 0.98),
            battery,
            since_charge_s == 0,
        )
        gflops = np.broadcast_to(self.idle_gflops(device), tick.shape)
        return States(np.stack(sensors, axis=-1), self._online(device, time_s), gflops)

    def changes_after(self, devices: Ints, time_s: float, count: int) -> Floats:
        ticks = np.floor(time_s / TELEMETRY_INTERVAL_S) + np.arange(1, count + 1)
        return np.broadcast_to(ticks * TELEMETRY_INTERVAL_S, (len(devices), count))

    def online_at(self, devices: Ints, time_s: float) -> Bools:
        return self._online(devices, np.array(time_s - time_s % TELEMETRY_INTERVAL_S))

    def last_charged_s(self, devices: Ints, time_s: float) -> Floats:
        return time_s - self._battery(devices, np.array(time_s))[1]

    def idle_gflops(self, devices: Ints) -> Floats:
        spread = self.settings.gflops_spread * self._trait("speed", devices)
        slowness = np.where(devices < self.settings.slow_devices, SLOW_FACTOR, 1)
        return self.hardware.gflops * np.exp(spread) / slowness

    def _trait(self, purpose: str, device: Ints) -> Floats:
        return normal_field(self.seed, purpose, device)

    def _between(self, purpose: str, device: Ints, low: float, high: float) -> Floats:
        return low + (high - low) * uniform_field(self.seed, purpose, device)

    def _knots(self, purpose: str, device: Ints, position: Floats) -> tuple[Ints, Floats]:
        """Split a position into a knot and a fraction, out of step between devices."""
        knot, fraction = np.divmod(position + self._between(f"{purpose} phase", device, 0, 1), 1)
        return knot.astype(np.int64), fraction

    def _drift(self, purpose: str, device: Ints, position: Floats) -> Floats:
        """Return N(0, 1) noise that forgets itself as `position` advances by about one."""
        knot, fraction = self._knots(purpose, device, position)
        before, after = (normal_field(self.seed, purpose, device, knot + step) for step in (0, 1))
        return np.sqrt(1 - fraction) * before + np.sqrt(fraction) * after

    def _travelled_m(self, device: Ints, time_s: Floats) -> Floats:
        moving = self._between("moving", device, 0, 1) < MOVING_SHARE
        speed_m_s = moving * self.settings.speed_m_s * np.exp(0.7 * self._trait("pace", device))
        return speed_m_s * np.floor(time_s / TELEMETRY_INTERVAL_S) * TELEMETRY_INTERVAL_S

    def place_m(self, purpose: tuple[str, str], *keys: Ints) -> Places:
        distance, bearing = (uniform_field(self.seed, each, *keys) for each in purpose)
        return self.settings.radius_m * np.sqrt(distance) * np.exp(2j * np.pi * bearing)

    def position_m(self, device: Ints, time_s: Floats) -> Places:
        """Move devices between random waypoints in the cell."""
        legs = self._travelled_m(device, time_s) / self.settings.radius_m
        leg, progress = self._knots("leg", device, legs)
        origin, goal = (self.place_m(("range", "bearing"), device, leg + step) for step in (0, 1))
        return origin + progress * (goal - origin)

    def gain_db(self, device: Ints, path: Ints, time_s: Floats) -> Floats:
        tick = np.floor(time_s / TELEMETRY_INTERVAL_S).astype(np.int64)
        position = self._travelled_m(device, time_s) / SHADOWING_DISTANCE_M
        fading_db = self.settings.fading_db * normal_field(self.seed, "fading", path, tick)
        loss_db = SLOW_LOSS_DB * (device < self.settings.slow_devices)
        return SHADOWING_DB * self._drift("shadowing", path, position) + fading_db - loss_db

    def _battery(self, device: Ints, time_s: Floats) -> tuple[Floats, Floats]:
        """Return the level, which drains to the owner's habit and is then charged full, and the
        time since charging ended."""
        depth = 1 - self._between("lowest charge", device, 0.0, 0.4)
        drain_per_s = self._between("drain", device, 0.03, 0.20) / 3600
        draining_s = depth / drain_per_s
        cycle_s = draining_s + depth / CHARGE_PER_S
        phase_s = self._knots("battery", device, time_s / cycle_s)[1] * cycle_s
        charging = phase_s >= draining_s
        missing = np.where(charging, (cycle_s - phase_s) * CHARGE_PER_S, phase_s * drain_per_s)
        return 1 - missing, np.where(charging, 0.0, phase_s)

    def _online(self, device: Ints, time_s: Floats) -> Bools:
        session, _ = self._knots("session", device, time_s / self.settings.session_s)
        mean_absence = 1 - self.settings.availability
        spread = min(mean_absence, self.settings.availability)
        absence = mean_absence + self._between("absence", device, -spread, spread)
        return uniform_field(self.seed, "online", device, session) >= absence


@dataclass(frozen=True)
class CongestedProcess(SyntheticProcess):
    """Other traffic makes rates swing in a way that the signal does not show."""

    congestion: float = 0.0
    """Deviation of the logarithm of the rate."""
    congestion_s: float = 1.0
    downlink_factor: float = 1.0

    def states_at(self, devices: Ints, time_s: Floats) -> States:
        states, device = super().states_at(devices, time_s), devices[:, None]
        position = (time_s - time_s % TELEMETRY_INTERVAL_S) / self.congestion_s
        swing = self._drift("congestion", device, position) + self._trait("contract", device)
        states.sensors[..., LINK] *= np.exp(self.congestion * swing)
        return replace(states, own_downlink_mbps=self.downlink_factor * states.sensors[..., LINK])
