"""Server optimisers (Reddi et al., 2021), which treat a round's change as a gradient."""

import numpy as np

from strategies.aggregation.mean import precise
from strategies.settings import ServerSettings
from strategies.submodels.layout import ModelLayout
from twins.base.arrays import Arrays


class ServerOptimiser:
    STATE = ("first_moments", "second_moments")

    def __init__(self, layout: ModelLayout, settings: ServerSettings | None = None) -> None:
        self._layout, self._settings = layout, settings or ServerSettings()
        self.first_moments: Arrays = {}
        self.second_moments: Arrays = {}

    def step(self, current: Arrays, target: Arrays, held: Arrays | None = None) -> Arrays:
        """Move `current` towards the round's mean, `target`. Buffers go straight there.

        Where `held` is false, nobody trained the parameter: it and its moments stay as they are.
        """
        settings = self._settings
        if settings.optimiser == "sgd" and settings.rate == 1:
            return self._layout.retied(target)
        moved = dict(target)
        for name, tensor in self._layout.tensors.items():
            if tensor.trainable:
                where = np.asarray(True if held is None else held[name])
                change = np.subtract(target[name], current[name], dtype=precise(tensor.dtype))
                step = settings.rate * self._direction(name, change, where) * where
                moved[name] = np.asarray(current[name] + step, current[name].dtype)
        return self._layout.retied(moved)

    def _direction(self, name: str, change: np.ndarray, where: np.ndarray) -> np.ndarray:
        kind, beta1, beta2 = self._settings.optimiser, self._settings.beta1, self._settings.beta2
        if kind == "sgd":
            return change
        first = self.first_moments.setdefault(name, np.zeros_like(change))
        gain = 1 if kind == "momentum" else 1 - beta1
        np.copyto(first, beta1 * first + gain * change, where=where)
        if kind == "momentum":
            return first
        second, square = self.second_moments.setdefault(name, np.zeros_like(change)), change**2
        excess = second - square if kind == "adam" else square * np.sign(second - square)
        np.copyto(second, second - (1 - beta2) * excess, where=where)
        return np.asarray(first / (np.sqrt(second) + self._settings.epsilon))
