"""Vectors in a few bits a value, as in DRIVE and EDEN (Vargaftik et al., 2021 and 2022).

Each block of 256 values is rotated at random and rounded to a fixed grid. One scale for each block
makes the result unbiased.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from strategies.protocol.contract import UnusableReplyError
from twins.base.streams import normal_field, uniform_field

Singles = NDArray[np.float32]
Bytes = NDArray[np.uint8]

WHOLE_BITS = 32
SIDE = 16
"""A block has up to this many rows, of this many values."""
STEPS = (1.596, 0.9957, 0.586, 0.3352, 0.1881, 0.1041, 0.0569, 0.0308)
"""For 1 to 8 bits, the even spacing that best fits a standard normal value."""
KEY, SCALE = np.dtype("<u4"), np.dtype("<f4")
LARGEST_SCALE = 1e15
FLOPS_PER_VALUE = 200
"""To encode or to decode. The arithmetic is about 70; the rest stands for the passes over memory
and the packing of bits. `benchmarks/compression.py` finds 4.5 ns in all."""


@cache
def _hadamard(size: int) -> Singles:
    if size == 1:
        return np.ones((1, 1), np.float32)
    signs = np.kron([[1, 1], [1, -1]], np.sign(_hadamard(size // 2)))
    return np.asarray(signs / np.sqrt(size), np.float32)


def _mixed(values: Singles) -> Singles:
    """Return the Hadamard transform across the rows of [vector, row, value, block], which is its
    own inverse. In products this small, BLAS starts no threads to compete with training's."""
    mixed = np.empty_like(values)
    np.matmul(_hadamard(values.shape[1]), values.swapaxes(1, 2), out=mixed.swapaxes(1, 2))
    return mixed


@lru_cache(maxsize=16)
def _uniform_rotation(seed: int, purpose: str) -> Singles:
    """The draws come from a hash, since NumPy's generators may change between its versions."""
    normals = normal_field(seed, purpose, np.arange(SIDE * SIDE)).reshape(SIDE, SIDE)
    rotation, triangle = np.linalg.qr(normals)
    return np.asarray(rotation * np.sign(triangle.diagonal()), np.float32)


@dataclass(frozen=True)
class Coding:
    """Of vectors of one length. Each has a rotation of its own, from the seed, the purpose and a
    key that its payload carries."""

    length: int
    bits: int
    seed: int = 0
    purpose: str = "upload"

    def _bytes_with(self, rows: int) -> int:
        return -(-self.length // (rows * SIDE)) * (SCALE.itemsize + rows * SIDE * self.bits // 8)

    @cached_property
    def _rows(self) -> int:
        """A very short vector takes smaller blocks, if that saves more padding than it costs."""
        return min((SIDE, 8, 4, 2, 1), key=self._bytes_with)

    @property
    def size_bytes(self) -> int:
        if self.bits == WHOLE_BITS:
            return self.length * SCALE.itemsize
        return KEY.itemsize + self._bytes_with(self._rows)

    def blank(self, count: int = 1) -> Singles:
        """Return room for vectors. The caller fills the first `length` values of each."""
        vectors = np.empty((count, self.length + -self.length % (self._rows * SIDE)), np.float32)
        vectors[:, self.length :] = 0
        return vectors

    def round_trip(self, vectors: Singles, keys: Sequence[int]) -> Singles:
        """Return what would be decoded, without making the bytes. It overwrites `vectors`."""
        if self.bits == WHOLE_BITS:
            return vectors
        turns = self._turns(keys)
        return self._restored(*self._rounded(vectors, turns), turns, vectors)

    def encode(self, vector: Singles, key: int) -> Bytes:
        """`vector` is from `blank`. The payload is the key, the scales, and each bit's plane."""
        if self.bits == WHOLE_BITS:
            return vector[0, : self.length].astype(SCALE).view(np.uint8)
        levels, scales = self._rounded(vector, self._turns([key]))
        with np.errstate(invalid="ignore"):  # The scales then show that training has diverged.
            codes = (levels.ravel() + self._top).astype(np.uint8)
        planes = [np.packbits(codes & (1 << bit)) for bit in range(self.bits)]
        head = np.array([key], KEY), scales.ravel().astype(SCALE)
        return np.concatenate([*(each.view(np.uint8) for each in head), *planes])

    def decode(self, payload: np.ndarray | None) -> Singles:
        """Raise UnusableReplyError unless the payload is sound."""
        if payload is None or payload.dtype != np.uint8 or payload.shape != (self.size_bytes,):
            raise UnusableReplyError(
                f"it lacks the {self.size_bytes:,} bytes of its weights at {self.bits} bits"
            )
        if self.bits == WHOLE_BITS:
            return np.frombuffer(payload.tobytes(), SCALE).astype(np.float32)[None]
        data, vector, block = payload.tobytes(), self.blank(), self._rows * SIDE
        scales = np.frombuffer(data, SCALE, vector.size // block, KEY.itemsize).astype(np.float32)
        if not ((scales >= 0) & (scales < LARGEST_SCALE)).all():
            raise UnusableReplyError(
                "its scales hold NaN, negative, infinite or huge values; "
                "if all replies do, lower learning-rate"
            )
        codes = np.zeros(vector.size, np.uint8)
        for bit, plane in enumerate(np.split(payload[KEY.itemsize + scales.nbytes :], self.bits)):
            codes += np.unpackbits(plane) * np.uint8(1 << bit)
        levels = codes.reshape(1, block, len(scales)) - self._top
        turns = self._turns(np.frombuffer(data, KEY, 1).tolist())
        return self._restored(levels, scales[None, None], turns, vector)

    @property
    def _top(self) -> np.float32:
        """The grid is the odd halves, from minus this to this."""
        return np.float32((2**self.bits - 1) / 2)

    def _turns(self, keys: Sequence[int]) -> Singles:
        """Return a rotation for each [key, row of a block]. A Hadamard transform then mixes rows.

        Random signs and Hadamard transforms alone leave a bias of up to 40% where a few values
        dominate a block. A uniformly random rotation before them costs nothing, once multiplied in.
        """
        places = np.array(keys)[:, None, None], np.arange(self._rows)[:, None]
        draws = uniform_field(self.seed, f"{self.purpose} signs", *places) * 2**SIDE
        coins = np.unpackbits(draws.astype("<u2").view(np.uint8), axis=-1)[:, :, None]
        signed = _uniform_rotation(self.seed, self.purpose) * (1 - np.float32(2) * coins)
        return np.asarray(signed @ _hadamard(SIDE))

    def _by_row(self, vectors: Singles) -> Singles:
        """Return a view, [vector, row, block, value]."""
        rows = self._rows
        return vectors.reshape(
            len(vectors), vectors.shape[1] // (rows * SIDE), rows, SIDE
        ).swapaxes(1, 2)

    def _rounded(self, vectors: Singles, turns: Singles) -> tuple[Singles, Singles]:
        """Return the points of the grid, [vector, value, block], and the blocks' scales."""
        count, rows, blocks, _ = (by_row := self._by_row(vectors)).shape
        with np.errstate(all="ignore"):
            levels = turns.mT @ by_row.mT
            rotated = _mixed(levels).reshape(count, rows * SIDE, blocks)
            energy = np.einsum("vib,vib->vb", rotated, rotated)[:, None]
            step = np.sqrt(energy) * np.float32(STEPS[self.bits - 1] / np.sqrt(rows * SIDE))
            levels = levels.reshape(rotated.shape)
            np.multiply(rotated, np.where(energy > 0, 1 / step, 0), out=levels)
            np.floor(levels, out=levels)
            levels += np.float32(0.5)
            np.clip(levels, -self._top, self._top, out=levels)
            agreement = np.einsum("vib,vib->vb", rotated, levels)[:, None]
            return levels, np.where(energy == 0, 0, energy / agreement)

    def _restored(self, levels: Singles, scales: Singles, turns: Singles, out: Singles) -> Singles:
        count, rows, blocks, _ = (by_row := self._by_row(out)).shape
        with np.errstate(all="ignore"):
            levels *= scales
            np.matmul(_mixed(levels.reshape(count, rows, SIDE, blocks)).mT, turns.mT, out=by_row)
        return out
