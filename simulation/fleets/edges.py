"""Edge servers among the devices, and the channel from each device to each edge."""

from dataclasses import dataclass, replace

import numpy as np

from twins.base.arrays import Bools, Floats, Ints
from twins.base.streams import normal_field, uniform_field
from twins.radio import SHADOWING_DB, Places, Terrain, channel_to, link_mbps_at
from twins.settings import HardwareSettings
from twins.state import DISTANCE, LINK, SNR, StateProcess, States


@dataclass(frozen=True)
class Square:
    """A terrain in which nothing moves, so each path keeps its shadowing."""

    seed: int
    side_m: float
    hardware: HardwareSettings

    def place_m(self, purpose: tuple[str, str], *keys: Ints) -> Places:
        east, north = (uniform_field(self.seed, each, *keys) - 0.5 for each in purpose)
        return np.asarray(self.side_m * (east + 1j * north))

    def position_m(self, device: Ints, time_s: Floats) -> Places:
        return self.place_m(("east", "north"), device) + np.zeros_like(time_s)

    def gain_db(self, device: Ints, path: Ints, time_s: Floats) -> Floats:
        return SHADOWING_DB * normal_field(self.seed, "shadowing", path)


class Edges:
    """Edges stand at uniformly random places."""

    def __init__(self, terrain: Terrain, count: int) -> None:
        self.terrain = terrain
        self.sites_m = terrain.place_m(("edge site", "edge bearing"), np.arange(count))

    def channels(self, devices: Ints, time_s: Floats, chosen: Ints | None = None) -> Floats:
        """Return link rate, signal and distance, each [device, time, edge], for all edges or for
        the one that is chosen for each device."""
        edge = np.arange(len(self.sites_m)) if chosen is None else chosen[:, None, None]
        distance_m, snr_db = channel_to(
            self.terrain, devices[:, None, None], time_s[..., None], edge, self.sites_m
        )
        return np.stack([link_mbps_at(snr_db, self.terrain.hardware.band_mhz), snr_db, distance_m])


@dataclass(frozen=True)
class EdgeProcess:
    """A fleet whose links go to edges: to the one in `attached`, or else to the strongest."""

    base: StateProcess
    edges: Edges
    attached: dict[int, int] | None = None

    @property
    def start_s(self) -> float:
        return self.base.start_s

    def states_at(self, devices: Ints, time_s: Floats) -> States:
        states, attached = self.base.states_at(devices, time_s), self.attached
        chosen = np.array([attached[d] for d in devices.tolist()]) if attached else None
        channels = self.edges.channels(devices, time_s, chosen)
        best = np.take_along_axis(channels, channels[:1].argmax(-1, keepdims=True), -1)[..., 0]
        sensors = states.sensors.copy()
        sensors[..., [LINK, SNR, DISTANCE]] = np.moveaxis(best, 0, -1)
        return replace(states, sensors=sensors)

    def changes_after(self, devices: Ints, time_s: float, count: int) -> Floats:
        return self.base.changes_after(devices, time_s, count)

    def online_at(self, devices: Ints, time_s: float) -> Bools:
        return self.base.online_at(devices, time_s)

    def last_charged_s(self, devices: Ints, time_s: float) -> Floats:
        return self.base.last_charged_s(devices, time_s)
