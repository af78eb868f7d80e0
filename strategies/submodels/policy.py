"""Cuts a round's sub-models out of the global model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from flwr.app import ArrayRecord

from strategies.protocol.wire import from_record, to_record
from strategies.settings import PruningSettings
from strategies.submodels.layout import Cost, ModelLayout
from strategies.submodels.masks import Mask
from twins.base.arrays import Floats, Ints
from twins.base.streams import stream


@dataclass(frozen=True, eq=False)
class SubModel:
    arrays: ArrayRecord
    mask: Mask | None
    ratio_after_training: float
    cost: Cost

    @property
    def packed_mask(self) -> bytes | None:
        return self.mask.packed if self.mask else None


@dataclass(frozen=True)
class SubModelPolicy:
    """Turns a width into a sub-model, in either pruning mode."""

    layout: ModelLayout
    settings: PruningSettings
    batch_size: int
    seed: int
    choices: tuple[float, ...] = ()
    """Widths to offer in place of the settings' evenly spaced ones."""

    @property
    def widths(self) -> Floats:
        """The widths that a planner may choose from, narrowest first."""
        return np.unique(
            self.choices or np.linspace(self.settings.min_width, 1, self.settings.levels)
        )

    @property
    def can_grow(self) -> bool:
        """Say whether the narrow sub-models are a lasting core, which can stand for the model."""
        settings = self.settings
        nested = settings.mode == "structured" and settings.units in ("magnitude", "prefix")
        frozen = any(each.uses and not each.trainable for each in self.layout.tensors.values())
        cuts = self._mask(settings.min_width) is not None
        return nested and cuts and self.layout.separable and not frozen

    @cached_property
    def cost(self) -> Callable[[float], Cost]:
        """The cost of a width."""
        return cache(lambda w: self.layout.cost(self._mask(w), self.batch_size, self._ratio(w)))

    def scaling(self, width: float, model_width: float) -> float:
        """A device scales by its share of the whole model; make that its share of what is awake."""
        return self.settings.scaling * max(0.0, 1 - math.log(model_width, width))

    def cut(
        self, server_round: int, model: ArrayRecord, devices: Ints, widths: Floats
    ) -> list[SubModel]:
        """Return each device's sub-model. Devices that get the same one share the object."""
        arrays = from_record(model)
        personal = self.settings.units == "random"
        orders: list[Ints] | None = None
        made: dict[float, SubModel] = {}
        submodels = []
        for device, width in zip(devices.tolist(), widths.tolist(), strict=True):
            if width < 1 and (personal or orders is None):
                orders = self._orders(server_round, device, model)
            if width not in made or (personal and width < 1):
                mask, ratio = self._mask(width, orders), self._ratio(width)
                record = to_record(mask.slice(arrays)) if mask else model
                cost = self.layout.cost(mask, self.batch_size, ratio)
                made[width] = SubModel(record, mask, ratio, cost)
            submodels.append(made[width])
        return submodels

    def core(self, model: ArrayRecord, width: float) -> SubModel:
        """Return the part of the model that is awake."""
        return self.cut(0, model, np.zeros(1, np.int64), np.array([width]))[0]

    def _mask(self, width: float, orders: list[Ints] | None = None) -> Mask | None:
        return self.layout.mask(width, orders) if self.settings.mode == "structured" else None

    def _ratio(self, width: float) -> float:
        return 0.0 if self.settings.mode == "structured" else 1 - width**2

    def _orders(self, server_round: int, device: int, model: ArrayRecord) -> list[Ints]:
        sizes = self.layout.group_sizes
        match self.settings.units:
            case "magnitude":
                magnitudes = self.layout.magnitudes(from_record(model))
                return [np.argsort(-group, kind="stable") for group in magnitudes]
            case "prefix":
                return [np.arange(size) for size in sizes]
            case "rolling":
                return [(np.arange(size) - (server_round - 1)) % size for size in sizes]
            case "random":
                rng = stream(self.seed, "units", server_round, device)
                return [rng.permutation(size) for size in sizes]
