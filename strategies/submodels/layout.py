"""A model as the server sees it: its tensors, what they cost, and which units they share."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from strategies.protocol.client_algorithm import Load
from strategies.protocol.codecs import PLAIN, Codec, Weights
from strategies.submodels.masks import Mask
from twins.base.arrays import Arrays, Floats, Ints, Shape
from twins.work import TRAINING_PASSES

COPIES_IN_MEMORY = 3  # Weights, gradients and momentum.
BYTES_PER_ACTIVATION = 8  # A float and its gradient.
BYTES_PER_FLOAT = 4
STAGES = (0.09, 0.125, 0.18, 0.25, 0.35, 0.5, 0.7)
"""The widths that growth passes through. Each about doubles the weights of a hidden layer."""


def share_of(size: int, share: float) -> int:
    return math.ceil(round(share * size, 6))


@dataclass(frozen=True)
class TensorLayout:
    shape: Shape
    dtype: np.dtype[Any]
    trainable: bool
    uses: float = 0
    """Multiply-adds that each element takes part in, for one example's forward pass."""
    units: dict[int, Ints] = field(default_factory=dict)
    """For each prunable axis, the unit that each index belongs to, or -1 if it always stays."""
    scalable: bool = True
    """Whether a sub-model may scale it, to make up for the inputs that it has lost."""
    tied_to: str | None = None
    """The tensor that this is a second name for. Only the first counts as trainable."""
    frozen: bool = False
    """A weight that has no gradient."""
    passes: float = TRAINING_PASSES
    """What its products cost in training, in forward passes. For a frozen weight that is 1, or 2
    if a gradient must pass through it to something trainable."""
    sent: bool = True
    """Otherwise every device holds it, and no strategy sees it."""
    own_outputs: bool = True
    """Otherwise they are added to another weight's, and take no more memory."""


@dataclass(frozen=True)
class Cost:
    """The cost of one sub-model. The names are those of `Work`."""

    download_bytes: int
    upload_bytes: int
    flops_per_sample: float
    memory_bytes: float
    pruning_ratio: float
    forward_flops_per_sample: float
    """What scoring an example takes."""
    decoding_flops: float = 0.0
    encoding_flops: float = 0.0

    @property
    def coding_flops(self) -> float:
        return self.decoding_flops + self.encoding_flops


@dataclass(frozen=True)
class ModelLayout:
    """Units are numbered group by group. The tensors of a group lose the same units together."""

    tensors: dict[str, TensorLayout]
    group_sizes: tuple[int, ...] = ()
    classifier: tuple[str, ...] = ()
    """The tensors of the last layer, which have a row for each class."""
    wire_scale: float = 1.0
    """Bytes charged for each byte sent. A paper may assume another size than its model has."""
    attention_multiply_adds: float = 0.0
    """For one example, those that involve no stored weight. They are the same at any width."""
    separable: bool = False
    """A sub-model computes what the whole model would if the other units were silent. A norm over
    all of a layer's units spoils that."""
    attention_passes: float = TRAINING_PASSES
    """As `TensorLayout.passes`, on average."""
    starts_silent: bool = False
    """A unit adds nothing to the output until it has been trained, so growth need mute none."""
    load: Load = field(default_factory=Load)
    """What the client algorithm adds to training."""

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    @cached_property
    def sent(self) -> dict[str, TensorLayout]:
        """The tensors that a round exchanges. To a strategy, these are the model."""
        return {name: tensor for name, tensor in self.tensors.items() if tensor.sent}

    @cached_property
    def unsent(self) -> frozenset[str]:
        return frozenset(self.tensors.keys() - self.sent.keys())

    @cached_property
    def weights(self) -> list[str]:
        """The names of the tensors that are trained."""
        return [name for name, tensor in self.tensors.items() if tensor.trainable]

    @cached_property
    def coded(self) -> Weights:
        """What a codec must know of those."""
        dtypes = {name: self.tensors[name].dtype for name in self.weights}
        tied = {name: str(t.tied_to) for name, t in self.sent.items() if t.tied_to in dtypes}
        return Weights(dtypes, tied)

    @cached_property
    def weight_count(self) -> int:
        return sum(math.prod(self.shapes[name]) for name in self.weights)

    def sending(self, names: Collection[str]) -> "ModelLayout":
        """Return the layout of a run whose rounds exchange only these tensors."""
        tensors = {name: replace(each, sent=name in names) for name, each in self.tensors.items()}
        return replace(self, tensors=tensors)

    def retied(self, arrays: Arrays) -> Arrays:
        """Give each second name of a tensor the values of its first."""
        return {name: arrays[self.tensors[name].tied_to or name] for name in arrays}

    def cost(self, mask: Mask | None, batch_size: int, codec: Codec = PLAIN) -> Cost:
        """Return the cost of training what `mask` keeps, and of sending it through `codec`."""
        shapes = mask.shapes if mask else self.shapes
        forward = self.attention_multiply_adds
        training = forward * self.attention_passes
        state_bytes = activations = passing = 0.0
        for name, tensor in self.tensors.items():
            count = math.prod(shapes[name])
            own_bytes = count * tensor.dtype.itemsize
            state_bytes += own_bytes * (not tensor.tied_to if tensor.frozen else COPIES_IN_MEMORY)
            forward += count * tensor.uses
            training += count * tensor.uses * tensor.passes
            outputs = math.prod(shapes[name][:1]) * tensor.uses * tensor.own_outputs
            if tensor.passes > 1:
                activations += outputs
            else:  # With no backward pass to keep them for, only the widest layer's take room.
                passing = max(passing, outputs)
        example_bytes = BYTES_PER_ACTIVATION * activations + BYTES_PER_FLOAT * passing

        def size(names: Iterable[str]) -> tuple[int, int]:
            counts = {name: math.prod(shapes[name]) for name in names if name in self.tensors}
            size_bytes = sum(n * self.tensors[name].dtype.itemsize for name, n in counts.items())
            return sum(counts.values()), size_bytes

        def plain_bytes(names: Iterable[str]) -> int:
            return size(name for name in names if name not in self.coded.dtypes)[1]

        (weights, weight_bytes), uploaded = size(self.weights), size(codec.uploaded(self.weights))
        upload_bytes = plain_bytes(codec.upload_names(self.sent, self.coded))
        upload_bytes += codec.upload_bytes(*uploaded)
        download_bytes = plain_bytes(codec.download_names(self.sent, self.coded))
        download_bytes += codec.download_bytes(weights, weight_bytes)
        download_bytes += len(mask.to_bytes(bool(codec.down_bits))) if mask else 0
        state_bytes += weight_bytes * codec.sends_change  # It keeps the model as it came.
        down, up, held = (count * weights * BYTES_PER_FLOAT for count in self.load)
        return Cost(
            download_bytes=round(self.wire_scale * (download_bytes + down)),
            upload_bytes=round(self.wire_scale * (upload_bytes + up)),
            flops_per_sample=2 * training,
            memory_bytes=state_bytes + held + example_bytes * batch_size,
            pruning_ratio=1 - codec.kept(weights) / self.weight_count,
            forward_flops_per_sample=2 * forward,
            decoding_flops=codec.decoding_flops(weights),
            encoding_flops=codec.encoding_flops(uploaded[0]),
        )

    def awake_sizes(self, awake: float) -> list[int]:
        """Return how many of each group's units may be trained, when growth has reached `awake`."""
        return [share_of(size, awake) for size in self.group_sizes]

    def kept_sizes(self, width: float, awake: float) -> list[int]:
        return self.awake_sizes(awake * width)

    def widened(self, awake: float) -> float:
        """Return the next stage of growth."""
        return next((stage for stage in STAGES if stage > awake), 1.0)

    def mask(
        self, width: float, orders: Sequence[Ints] | None = None, awake: float = 1.0
    ) -> Mask | None:
        """Keep the first units of each group's order, `width` of those that are awake. Return None
        if that is all."""
        kept = np.zeros(sum(self.group_sizes) + 1, bool)
        kept[-1] = True
        start = 0
        counts = self.kept_sizes(width, awake)
        for group, size in enumerate(self.group_sizes):
            order = np.arange(size) if orders is None else orders[group]
            kept[start + order[: counts[group]]] = True
            start += size
        if kept.all():
            return None
        return Mask(
            {
                name: tuple(
                    kept[tensor.units[axis]] if axis in tensor.units else np.ones(length, bool)
                    for axis, length in enumerate(tensor.shape)
                )
                for name, tensor in self.tensors.items()
            }
        )

    def magnitudes(self, arrays: Arrays) -> list[Floats]:
        """Return, for each group, each unit's sum of squared incoming and outgoing weights."""
        totals = np.zeros(sum(self.group_sizes) + 1)
        for name, tensor in self.tensors.items():
            if tensor.trainable and len(tensor.shape) > 1 and tensor.units:
                squares = np.square(arrays[name])
                for axis, units in tensor.units.items():
                    others = tuple(other for other in range(squares.ndim) if other != axis)
                    np.add.at(totals, units, squares.sum(others))
        return np.split(totals, np.cumsum(self.group_sizes, dtype=int))[:-1]
