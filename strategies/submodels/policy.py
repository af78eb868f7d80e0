"""Cuts a round's sub-models out of the global model."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from flwr.app import ArrayRecord

from strategies.protocol.codecs import PLAIN, Codec, codec_of
from strategies.protocol.wire import to_record
from strategies.settings import PruningSettings
from strategies.submodels.layout import Cost, ModelLayout
from strategies.submodels.masks import Mask
from twins.base.arrays import Arrays, Floats, Ints
from twins.base.streams import stream


@dataclass(frozen=True, eq=False)
class SubModel:
    """What a device is sent, and how it is to send that back."""

    arrays: Arrays
    mask: Mask | None = None
    scaling: float = 0.0
    codec: Codec = PLAIN
    cost: Cost | None = None

    @cached_property
    def record(self) -> ArrayRecord:
        return to_record(self.arrays)


@dataclass
class SubModelPolicy:
    """Turns a width into a sub-model, in either pruning mode. Widths are shares of `awake`."""

    layout: ModelLayout
    settings: PruningSettings
    batch_size: int
    seed: int
    choices: tuple[float, ...] = ()
    """Widths to offer in place of the settings' evenly spaced ones."""
    awake: float = 1.0
    """The share of each layer's units that may be trained. Growth raises it."""
    takes_turns: bool = False
    """Nobody can train all of the model, so each round takes the next narrowest width's units."""
    _costs: dict[tuple[float, float], Cost] = field(default_factory=dict, init=False)

    @property
    def widths(self) -> Floats:
        """The widths that a planner may choose from, narrowest first."""
        return np.unique(
            self.choices or np.linspace(self.settings.min_width, 1, self.settings.levels)
        )

    def cost(self, width: float) -> Cost:
        if (key := (self.awake, width)) not in self._costs:
            mask = self._mask(width)
            self._costs[key] = self.layout.cost(mask, self.batch_size, self._codec(width))
        return self._costs[key]

    def scaling(self, share: float) -> float:
        """A device scales by its `share` of all units; make that its share of what is awake."""
        return self.settings.scaling * max(0.0, 1 - math.log(self.awake, share))

    def cut(
        self, server_round: int, model: Arrays, devices: Ints, widths: Floats
    ) -> list[SubModel]:
        """Return each device's sub-model. Devices that get the same one share the object."""
        personal = self.settings.units == "random"
        orders: list[Ints] | None = None
        made: dict[float, SubModel] = {}
        submodels = []
        for device, width in zip(devices.tolist(), widths.tolist(), strict=True):
            if width not in made or (personal and width < 1):
                if (share := self._units(width)) < 1 and (personal or orders is None):
                    orders = self._orders(server_round, device, model)
                mask = self._mask(width, orders)
                arrays, scaling = (mask.slice(model), self.scaling(share)) if mask else (model, 0.0)
                made[width] = SubModel(arrays, mask, scaling, self._codec(width), self.cost(width))
            submodels.append(made[width])
        return submodels

    def core(self, model: Arrays) -> SubModel:
        """Return the part of the model that is awake."""
        return self.cut(0, model, np.zeros(1, np.int64), np.ones(1))[0]

    def _mask(self, width: float, orders: list[Ints] | None = None) -> Mask | None:
        structured = self.settings.mode == "structured"
        return self.layout.mask(width if structured else 1, orders, self.awake)

    def _units(self, width: float) -> float:
        return self.awake * (width if self.settings.mode == "structured" else 1)

    def _codec(self, width: float) -> Codec:
        return codec_of(0.0 if self.settings.mode == "structured" else 1 - width**2)

    def _orders(self, server_round: int, device: int, model: Arrays) -> list[Ints]:
        """Unless units go by their weights, those awake are the first ones."""
        awake = self.layout.awake_sizes(self.awake)
        if self.takes_turns:
            return [
                np.roll(np.arange(n), -server_round * math.ceil(self.widths[0] * n)) for n in awake
            ]
        match self.settings.units:
            case "magnitude":
                return [np.argsort(-each, kind="stable") for each in self.layout.magnitudes(model)]
            case "prefix":
                return [np.arange(size) for size in awake]
            case "rolling":
                return [(np.arange(size) - (server_round - 1)) % max(size, 1) for size in awake]
            case "random":
                rng = stream(self.seed, "units", server_round, device)
                return [rng.permutation(size) for size in awake]
