"""Real nodes as devices: stable names, and the readings that they last sent."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from strategies.contract import MAX_EXAMPLES
from twins.state import SENSOR_HIGH, SENSOR_LOW, SENSORS, Floats, Ints, Telemetry

NAME, SAMPLES = "name", "samples"
LONGEST_NAME = 200


def introduction(
    name: str, readings: Mapping[str, float], samples: int | None = None
) -> dict[str, Any]:
    """Return what a node says of itself, in a query's answer and in every reply."""
    known = {key.replace("_", "-"): value for key, value in readings.items() if not np.isnan(value)}
    return {NAME: name, **known, **({} if samples is None else {SAMPLES: samples})}


def _reading(scalars: Mapping[str, Any], key: str, low: float, high: float) -> float:
    """Return a number within its range; anything else counts as missing."""
    value = scalars.get(key)
    return float(value) if isinstance(value, int | float) and low <= value <= high else np.nan


class NodeDirectory:
    """A device is known by the name that its node gives, so it keeps its twin over restarts."""

    def __init__(self) -> None:
        self.devices_by_name: dict[str, int] = {}
        self._names: list[str] = []
        self._node_ids: dict[int, int] = {}
        self._devices_by_node: dict[int, int] = {}
        self._latest: dict[int, tuple[float, Floats, float]] = {}
        self._origin_s = time.monotonic()

    def now_s(self) -> float:
        return time.monotonic() - self._origin_s

    def name(self, device: int) -> str:
        return self._names[device]

    def node_id(self, device: int) -> int:
        return self._node_ids[device]

    def device_of(self, node_id: int) -> int | None:
        return self._devices_by_node.get(node_id)

    def devices_of(self, node_ids: Iterable[int]) -> Ints:
        """Return the devices behind those nodes that have introduced themselves."""
        found = ((node_id, self.device_of(node_id)) for node_id in node_ids)
        return np.array(
            sorted(d for node, d in found if d is not None and self._node_ids[d] == node), np.int64
        )

    def hear(self, node_id: int, scalars: Mapping[str, Any]) -> None:
        """Take in a node's name and readings."""
        if node_id not in self._devices_by_node:
            name = str(scalars.get(NAME, f"node-{node_id}"))[:LONGEST_NAME]
            if name not in self.devices_by_name:
                self.devices_by_name[name] = len(self._names)
                self._names.append(name)
            self._devices_by_node[node_id] = self.devices_by_name[name]
            self._node_ids[self.devices_by_name[name]] = node_id
        limits = zip(SENSORS, SENSOR_LOW, SENSOR_HIGH, strict=True)
        sensors = np.array([_reading(scalars, n.replace("_", "-"), lo, hi) for n, lo, hi in limits])
        samples = _reading(scalars, SAMPLES, 0, MAX_EXAMPLES)
        self._latest[self._devices_by_node[node_id]] = self.now_s(), sensors, samples

    def age_s(self, device: int) -> float:
        return self.now_s() - self._latest[device][0]

    def readings(self, devices: Ints) -> Telemetry:
        time_s, sensors, samples = map(np.array, zip(*map(self._latest.get, devices), strict=True))
        return Telemetry(devices, time_s[:, None], sensors[:, None], samples)
