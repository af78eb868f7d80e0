"""Cuts a round's sub-models out of the global model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from flwr.app import ArrayRecord

from strategies.protocol.codecs import PLAIN, Codec, Weights
from strategies.protocol.few_bits import WHOLE_BITS
from strategies.protocol.wire import to_record
from strategies.settings import CompressionSettings, PruningSettings
from strategies.submodels.layout import Cost, ModelLayout
from strategies.submodels.masks import Mask
from twins.base.arrays import Arrays, Floats, Ints
from twins.base.errors import InputError
from twins.base.streams import stream

MOST_SENT_EXACTLY = 1024
"""Weights. Rounding so small a model saves next to nothing, and limits how closely it can fit."""


def codec_for(layout: ModelLayout, compression: CompressionSettings) -> Codec:
    down_bits = compression.down_bits if layout.weight_count > MOST_SENT_EXACTLY else WHOLE_BITS
    up, down = (None if bits == WHOLE_BITS else bits for bits in (compression.up_bits, down_bits))
    return Codec(up_bits=up, down_bits=down)


@dataclass(frozen=True, eq=False)
class SubModel:
    """What a device is sent, and how it is to send that back."""

    arrays: Arrays
    mask: Mask | None = None
    scaling: float = 0.0
    codec: Codec = PLAIN
    cost: Cost | None = None
    weights: Weights = field(default_factory=Weights)
    price: Callable[[Codec], Cost] | None = None
    came_as: ArrayRecord | None = None
    """What it was read from, if it came in a message. `arrays` are then as they were decoded."""
    original: "SubModel | None" = None
    """One that differs only in its upload, and so has the same download."""

    @cached_property
    def record(self) -> ArrayRecord:
        if self.came_as is not None:
            return self.came_as
        if self.original:
            return self.original.record
        return to_record(self.codec.encode_download(self.arrays, self.weights))

    @cached_property
    def received(self) -> Arrays:
        """The arrays as a device decodes them."""
        if self.came_as is not None:
            return self.arrays
        if self.original:
            return self.original.received
        return self.codec.as_received(self.arrays, self.weights)

    def on_device(self) -> "SubModel":
        return SubModel(self.received, self.mask, self.scaling) if self.codec.down_bits else self

    def upload(self, trained: Arrays, device: int) -> Arrays:
        return self.codec.encode(trained, self.received, self.weights, device)

    def leaving_out(self, left_out: str | None) -> "SubModel":
        """Return the same, but with only some of its tensors to be sent back."""
        if left_out is None:
            return self
        count = len(self.weights.dtypes)
        if not (isinstance(left_out, str) and len(left_out) == count and not left_out.strip("01")):
            raise InputError(
                f"strategy: left_out needs a 0 or a 1 for each of the {count} trainable tensors"
            )
        codec = replace(self.codec, left_out=left_out)
        cost = self.price(codec) if self.price else None
        return replace(self, codec=codec, cost=cost, original=self.original or self)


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
    compression: CompressionSettings = field(default_factory=CompressionSettings)
    _costs: dict[tuple[float, float], Cost] = field(default_factory=dict, init=False)

    @property
    def widths(self) -> Floats:
        """The widths that a planner may choose from, narrowest first."""
        return np.unique(
            self.choices or np.linspace(self.settings.min_width, 1, self.settings.levels)
        )

    @property
    def compresses(self) -> bool:
        return self._codec(1).sends_change

    def cost(self, width: float, left_out: str | None = None) -> Cost:
        if left_out is not None:
            codec = replace(self._codec(width), left_out=left_out)
            return self.layout.cost(self._mask(width), self.batch_size, codec)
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
        submodels, seed = [], self._coding_seed(server_round)
        for device, width in zip(devices.tolist(), widths.tolist(), strict=True):
            if width not in made or (personal and width < 1):
                if (share := self._units(width)) < 1 and (personal or orders is None):
                    orders = self._orders(server_round, device, model)
                mask = self._mask(width, orders)
                arrays, scaling = (mask.slice(model), self.scaling(share)) if mask else (model, 0.0)
                codec, cost = self._codec(width, seed), self.cost(width)
                price = partial(self.layout.cost, mask, self.batch_size)
                made[width] = SubModel(arrays, mask, scaling, codec, cost, self.layout.coded, price)
            submodels.append(made[width])
        return submodels

    def core(self, model: Arrays, server_round: int = 0) -> SubModel:
        """Return the part of the model that is awake. Give the round if it is to be sent."""
        return self.cut(server_round, model, np.zeros(1, np.int64), np.ones(1))[0]

    def _mask(self, width: float, orders: list[Ints] | None = None) -> Mask | None:
        structured = self.settings.mode == "structured"
        return self.layout.mask(width if structured else 1, orders, self.awake)

    def _units(self, width: float) -> float:
        return self.awake * (width if self.settings.mode == "structured" else 1)

    def _codec(self, width: float, seed: int | None = None) -> Codec:
        ratio = 0.0 if self.settings.mode == "structured" else 1 - width**2
        codec = codec_for(self.layout, self.compression)
        return replace(codec, pruning_ratio=ratio or None, coding_seed=seed)

    def _coding_seed(self, server_round: int) -> int | None:
        if not self.compresses:
            return None
        return int(stream(self.seed, "coding", server_round).integers(2**31))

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
