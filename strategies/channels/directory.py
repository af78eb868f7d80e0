"""Real nodes as devices: stable names, and the readings that they last sent."""

import itertools
import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strategies.channels.orders import Reply
from strategies.protocol.contract import Introduction
from twins.base.arrays import Floats, Ints
from twins.state import ABILITIES, CAPACITIES, SENSORS, Telemetry


@dataclass(frozen=True)
class Heard:
    """What a node said of itself, and when."""

    device: int
    time_s: float
    said: Introduction
    round_trip_s: float = np.nan
    """Of the first query after the node started, until the twin has been told."""


def _numbers(heard: list[Heard], names: tuple[str, ...]) -> Floats:
    """Return [node, name], with NaN for what a node did not say."""
    said = [[getattr(each.said, name) for name in names] for each in heard]
    return np.array(said, float).reshape(-1, len(names))


class NodeDirectory:
    """A device is known by its name, so it keeps its twin when its node id changes."""

    STATE = ("names", "clock_s", "polled")
    reading_interval_s = 0.0

    def __init__(self) -> None:
        self.names: list[str] = []
        self.polled: list[int] = []
        """Devices whose twins know them. Resuming changes every session, but is no restart."""
        self._displaced: set[int] = set()
        self._node_ids: dict[int, int] = {}
        self._devices_by_node: dict[int, int] = {}
        self._latest: dict[int, Heard] = {}
        self._origin_s = time.monotonic()

    @property
    def clock_s(self) -> float:
        return time.monotonic() - self._origin_s

    @clock_s.setter
    def clock_s(self, value: float) -> None:
        self._origin_s = time.monotonic() - value

    def now_s(self) -> float:
        return self.clock_s

    def name(self, device: int) -> str:
        return self.names[device]

    def node_id(self, device: int) -> int:
        """Return 0 for a device that has not been heard from since the run resumed."""
        return self._node_ids.get(device, 0)

    def device_of(self, node_id: int) -> int | None:
        return self._devices_by_node.get(node_id)

    def devices_of(self, node_ids: Iterable[int]) -> Ints:
        found = (self._devices_by_node[node] for node in node_ids if node in self._devices_by_node)
        return np.array(sorted(found), np.int64)

    def hear(
        self,
        node_id: int,
        scalars: Mapping[str, Any],
        round_trip_s: float = np.nan,
        registered_name: str = "",
    ) -> Heard:
        """Take in a node's introduction. Raise UnusableReplyError if it is absurd."""
        said = Introduction.from_scalars(scalars)
        if node_id not in self._devices_by_node:
            self._enrol(node_id, registered_name or said.name or f"node-{node_id}")
        device = self._devices_by_node[node_id]
        if before := self._latest.get(device):
            # A reply that bypassed the node's mod says nothing, and takes nothing back.
            unsaid = (name for name in ("session", *ABILITIES) if getattr(said, name) is None)
            said = replace(said, **{name: getattr(before.said, name) for name in unsaid})
        heard = Heard(device, self.now_s(), said, round_trip_s)
        if said.loading:
            heard = replace(heard, round_trip_s=np.nan)
        elif before and before.said.session == said.session and not before.said.loading:
            heard = replace(heard, round_trip_s=before.round_trip_s)
        elif not before and device in self.polled:
            heard = replace(heard, round_trip_s=np.nan)
        self._latest[device] = heard
        return heard

    def is_loading(self, node_id: int) -> bool:
        device = self.device_of(node_id)
        return device is not None and bool(self._latest[device].said.loading)

    def age_s(self, device: int) -> float:
        return self.now_s() - self._latest[device].time_s

    def poll(self, devices: Ints, window: int) -> Telemetry:
        """Return what the nodes last said, without waiting for any."""
        heard = [self._latest[device] for device in devices.tolist()]
        self._latest.update({each.device: replace(each, round_trip_s=np.nan) for each in heard})
        self.polled = sorted({*self.polled, *devices.tolist()})
        return Telemetry(
            devices,
            np.array([each.time_s for each in heard])[:, None],
            _numbers(heard, SENSORS)[:, None],
            np.array([each.said.samples for each in heard], float),
            np.array([each.round_trip_s for each in heard]),
            abilities=np.array([h.said.abilities for h in heard], bool).reshape(-1, len(ABILITIES)),
            capacities=_numbers(heard, CAPACITIES),
        )

    def query(self, devices: Ints) -> Telemetry:
        return self.poll(devices, 1)

    def take_late_replies(self) -> list[Reply]:
        return []

    def _enrol(self, node_id: int, name: str) -> None:
        """A new node takes over its name, as after a restart. Should the old node speak again, the
        two share a name by mistake, and the old one carries on under a numbered name."""
        if node_id in self._displaced:
            taken = {self.names[device] for device in self._node_ids}
            numbered = (f"{name} ({number})" for number in itertools.count(2))
            shared, name = name, next(each for each in numbered if each not in taken)
            logging.getLogger("dtfl").warning(
                "Two nodes are called %s; one is now %s.", shared, name
            )
        if name not in self.names:
            self.names.append(name)
        device = self._devices_by_node[node_id] = self.names.index(name)
        if (previous := self._node_ids.get(device)) is not None:
            del self._devices_by_node[previous]
            self._displaced.add(previous)
        self._node_ids[device] = node_id
