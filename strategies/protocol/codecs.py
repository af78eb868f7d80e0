"""Codecs: how a model's trainable weights are written for each direction. Buffers go whole.

An upload passes three stages, any of which may be off: whole tensors are left out, the smallest
weights are left out, and the change in the rest is written in a few bits a value.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from strategies.protocol import largest_weights
from strategies.protocol.contract import Instruction, UnusableReplyError
from strategies.protocol.few_bits import FLOPS_PER_VALUE, WHOLE_BITS, Coding, Singles
from strategies.protocol.largest_weights import KEPT_WEIGHTS
from twins.base.arrays import Arrays, Shape

CODED_WEIGHTS, CODED_CHANGE = "coded-weights", "coded-change"
"""The array that takes the place of all weights, in a compressed download and in its reply."""


@dataclass(frozen=True)
class Weights:
    """What both ends know of a model's trainable tensors, in the model's order."""

    dtypes: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    tied: Mapping[str, str] = field(default_factory=dict)
    """The second names of some of them."""

    def others(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.dtypes and name not in self.tied]

    def retied(self, arrays: Arrays) -> Arrays:
        return arrays | {n: arrays[first] for n, first in self.tied.items() if first in arrays}


def leaving_out(dropped: ArrayLike) -> list[str]:
    """Return each device's `left_out`, given which of the weights it drops, [device, tensor]."""
    return ["".join(row) for row in np.where(dropped, "1", "0")]


@dataclass(frozen=True)
class Codec:
    """Its fields are those of the `Instruction`. Without any, it sends the weights as they are."""

    pruning_ratio: float | None = None
    left_out: str | None = None
    up_bits: int | None = None
    down_bits: int | None = None
    coding_seed: int | None = None

    @classmethod
    def of(cls, asked: Instruction) -> Self:
        return cls(**{name: getattr(asked, name) for name in cls.__annotations__})

    @property
    def prunes(self) -> bool:
        return self.pruning_ratio is not None

    @property
    def sends_change(self) -> bool:
        """The server adds the change to its own weights, so a download's rounding is not kept."""
        return bool(self.up_bits or self.down_bits)

    def uploaded(self, names: Iterable[str]) -> list[str]:
        """Return which of all the weights, given by name, are not left out."""
        if self.left_out is None:
            return list(names)
        return [name for name, flag in zip(names, self.left_out, strict=True) if flag == "0"]

    def kept(self, weights: int) -> int:
        return math.ceil(round(weights * (1 - (self.pruning_ratio or 0)), 6))

    def upload_bytes(self, weights: int, plain_bytes: int) -> int:
        """The clock prices an upload before it is trained, so its size follows from counts.
        Those are of the tensors that are not left out."""
        kept, flags = self.kept(weights), (weights + 7) // 8 * self.prunes
        if self.sends_change:
            return flags + self._up(kept).size_bytes
        return flags + plain_bytes - (weights - kept) * plain_bytes // max(weights, 1)

    def download_bytes(self, weights: int, plain_bytes: int) -> int:
        return self._down(weights).size_bytes if self.down_bits else plain_bytes

    def encoding_flops(self, weights: int) -> int:
        return FLOPS_PER_VALUE * self.kept(weights) * bool(self.up_bits)

    def decoding_flops(self, weights: int) -> int:
        return FLOPS_PER_VALUE * weights * bool(self.down_bits)

    def download_names(self, names: Iterable[str], weights: Weights) -> list[str]:
        """Name the arrays that carry these tensors. Flower's older API sends only their order."""
        return [CODED_WEIGHTS, *weights.others(names)] if self.down_bits else list(names)

    def upload_names(self, names: Iterable[str], weights: Weights) -> list[str]:
        if self.sends_change:
            names = [CODED_CHANGE, *weights.others(names)]
        elif self.left_out:
            sent = set(self.uploaded(weights.dtypes))
            names = [name for name in names if name in sent or weights.others([name])]
        return [*names, *[KEPT_WEIGHTS] * self.prunes]

    def encode_download(self, arrays: Arrays, weights: Weights) -> Arrays:
        if not self.down_bits:
            return arrays
        coding, vector, _ = self._joined(arrays, weights)
        return {CODED_WEIGHTS: coding.encode(vector, 0)} | {
            n: arrays[n] for n in weights.others(arrays)
        }

    def decode_download(
        self, sent: Arrays, shapes: Mapping[str, Shape], weights: Weights
    ) -> Arrays:
        """Raise ValueError if it is not sound."""
        if not self.down_bits:
            return sent
        own = _in_coding_order({name: shapes[name] for name in weights.dtypes})
        try:
            vector = self._down(_size(own)).decode(sent.get(CODED_WEIGHTS))
        except UnusableReplyError as error:
            raise ValueError(f"the model that was sent cannot be decoded: {error}") from None
        arrays = sent | _tensors(vector, own, weights)
        return {name: arrays[name] for name in shapes if name in arrays}

    def as_received(self, arrays: Arrays, weights: Weights) -> Arrays:
        """Return what a device would decode, without making the bytes."""
        if not self.down_bits:
            return arrays
        coding, vector, shapes = self._joined(arrays, weights)
        return arrays | _tensors(coding.round_trip(vector, [0]), shapes, weights)

    def encode(self, trained: Arrays, received: Arrays, weights: Weights, device: int) -> Arrays:
        """Return a device's upload. Arrays that are not the model's stay as they are."""
        if self == PLAIN:
            return trained
        shapes = _in_coding_order({n: trained[n].shape for n in self.uploaded(weights.dtypes)})
        sent, before = dict(trained), received
        if self.prunes:
            kept = largest_weights.choose({n: trained[n] for n in shapes}, self.kept(_size(shapes)))
            sent |= {n: trained[n][flags] for n, flags in kept.items()}
            before = {n: received[n][flags] for n, flags in kept.items()}
            sent[KEPT_WEIGHTS] = largest_weights.pack(kept)
        if self.sends_change:
            coding, change = self._changes({n: sent[n][None] for n in shapes}, before, 1)
            sent[CODED_CHANGE] = coding.encode(change, device)
        return {name: sent[name] for name in self.upload_names(trained, weights)}

    def decode(self, sent: Arrays, start: Arrays, weights: Weights) -> tuple[Arrays, Arrays]:
        """Return the tensors and, for those of which not all came, which weights did. `start` is
        the server's own sub-model. Raise UnusableReplyError if the upload is not sound."""
        shapes = _in_coding_order({n: start[n].shape for n in self.uploaded(weights.dtypes)})
        arrays, held = dict(sent), {}
        if self.prunes:
            held = largest_weights.unpack(arrays.pop(KEPT_WEIGHTS, None), shapes)
            shapes = {name: (int(flags.sum()),) for name, flags in held.items()}
        if self.sends_change:
            changes = self._up(_size(shapes)).decode(arrays.pop(CODED_CHANGE, None))
        if arrays.keys() - weights.others(arrays) - set(self.upload_names(start, weights)):
            raise UnusableReplyError("it holds tensors that it was not to send")
        if self.sends_change:
            before = start | {name: start[name][flags] for name, flags in held.items()}
            arrays |= {n: each[0, ...] for n, each in _added(changes, before, shapes).items()}
        for name, flags in held.items():
            arrays[name] = largest_weights.spread(name, arrays.get(name), flags)
        for name in weights.dtypes.keys() - shapes.keys():
            arrays[name], held[name] = start[name], np.zeros((1,) * start[name].ndim, bool)
        return weights.retied(arrays), weights.retied(held)

    def as_decoded(
        self,
        trained: Arrays,
        received: Arrays,
        start: Arrays,
        weights: Weights,
        devices: Sequence[int],
    ) -> tuple[Arrays, Arrays]:
        """Return what `decode` would make of these devices' uploads, without making the bytes.
        `trained` and the result have the devices on their first axis. It does not prune."""
        shapes = _in_coding_order({n: start[n].shape for n in self.uploaded(weights.dtypes)})
        arrays, held = dict(trained), {}
        if self.sends_change:
            coding, changes = self._changes({n: trained[n] for n in shapes}, received, len(devices))
            arrays |= _added(coding.round_trip(changes, devices), start, shapes)
        for name in weights.dtypes.keys() - shapes.keys():
            arrays[name] = np.broadcast_to(start[name], trained[name].shape)
            held[name] = np.zeros((len(devices), *[1] * start[name].ndim), bool)
        return weights.retied(arrays), weights.retied(held)

    def _up(self, length: int) -> Coding:
        return Coding(length, self.up_bits or WHOLE_BITS, self.coding_seed or 0, "upload")

    def _down(self, length: int) -> Coding:
        return Coding(length, self.down_bits or WHOLE_BITS, self.coding_seed or 0, "download")

    def _joined(self, arrays: Arrays, weights: Weights) -> tuple[Coding, Singles, dict[str, Shape]]:
        shapes = _in_coding_order({name: arrays[name].shape for name in weights.dtypes})
        vector = (coding := self._down(_size(shapes))).blank()
        for name, part in _parts(vector, shapes).items():
            part[...] = arrays[name]
        return coding, vector, shapes

    def _changes(self, trained: Arrays, received: Arrays, count: int) -> tuple[Coding, Singles]:
        shapes = {name: values.shape[1:] for name, values in trained.items()}
        changes = (coding := self._up(_size(shapes))).blank(count)
        with np.errstate(invalid="ignore", over="ignore"):  # The server judges what diverges.
            for name, part in _parts(changes, shapes).items():
                exact = np.promote_types(received[name].dtype, np.float32)
                np.subtract(trained[name], received[name], out=part, dtype=exact)
        return coding, changes


PLAIN = Codec()


def _in_coding_order(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Tensors share blocks, and a block's error follows its largest values. So the gains of norms,
    which are far larger than other weights, go at the end with the biases."""
    return dict(sorted(shapes.items(), key=lambda item: len(item[1]) < 2))


def _size(shapes: Mapping[str, Shape]) -> int:
    return sum(map(math.prod, shapes.values()))


def _parts(vectors: Singles, shapes: Mapping[str, Shape]) -> Arrays:
    """Return views, with the vectors on their first axis."""
    parts, at = {}, 0
    for name, shape in shapes.items():
        parts[name] = vectors[:, at : (at := at + math.prod(shape))].reshape(len(vectors), *shape)
    return parts


def _tensors(vector: Singles, shapes: Mapping[str, Shape], weights: Weights) -> Arrays:
    parts = _parts(vector, shapes).items()
    return weights.retied(
        {n: part[0, ...].astype(weights.dtypes[n], copy=False) for n, part in parts}
    )


def _added(changes: Singles, start: Arrays, shapes: Mapping[str, Shape]) -> Arrays:
    """It overwrites `changes`, unless the weights have more precision."""
    with np.errstate(invalid="ignore", over="ignore"):
        return {
            name: np.add(part, start[name], out=part if start[name].itemsize <= 4 else None)
            for name, part in _parts(changes, shapes).items()
        }
