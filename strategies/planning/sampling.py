"""Random choices of devices."""

import numpy as np

from strategies.channels.channel import FleetView
from twins.base.arrays import Floats, Ints

MOST_POLLED = 1024


def uniform_sample(devices: Ints, count: int, rng: np.random.Generator) -> Ints:
    return np.sort(rng.choice(devices, min(count, len(devices)), replace=False))


def weighted_sample(items: Ints, weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Draw without replacement, each draw in proportion to the weights that remain."""
    keys = rng.exponential(size=len(items)) / np.maximum(weights, 1e-300)
    return items[np.argsort(keys)[:count]]


class DataSizes:
    """How many examples devices hold. Learning that of a new device costs a poll."""

    STATE = ("known",)

    def __init__(self) -> None:
        self.known: dict[int, float] = {}

    def of(self, devices: Ints, fleet: FleetView) -> Floats:
        new = np.array([device for device in devices.tolist() if device not in self.known])
        if len(new):
            samples = np.nan_to_num(fleet.poll(new, 1).samples, nan=1.0)
            self.known.update(zip(new.tolist(), samples.tolist(), strict=True))
        return np.array([self.known[device] for device in devices.tolist()])
