"""A dense first layer, held as its start plus a combination of the device's own examples.

Every gradient of that layer is such a combination, so SGD can work on the coefficients. Where a
device passes over a few examples many times, this is the same result for half the arithmetic.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from twins.base.arrays import Ints

FEWEST_PASSES = 3
MOST_EXAMPLES = 640
CACHED_GRAMS = 256  # At most 420 MB.

Grams = Callable[[bytes], Tensor]


def pays_off(examples: int, features: int, passes: float) -> bool:
    return passes >= FEWEST_PASSES and examples <= min(MOST_EXAMPLES, 0.8 * features)


def gram_cache(inputs: Tensor) -> Grams:
    """Return a function from the bytes of some row numbers to those rows' inner products."""

    @lru_cache(CACHED_GRAMS)
    def gram(rows: bytes) -> Tensor:
        x = inputs[np.frombuffer(rows, np.int64).copy()].flatten(1)
        return x @ x.T

    return gram


class DualLayer:
    """Tensors have devices on their first axis, padded to the largest number of examples."""

    def __init__(self, inputs: Tensor, examples: Sequence[Ints], grams: Grams) -> None:
        most = max(map(len, examples))
        rows = torch.from_numpy(np.concatenate([np.resize(own, most) for own in examples]))
        self._x = inputs.index_select(0, rows.to(inputs.device)).view(len(examples), most, -1)
        self._gram = inputs.new_zeros(len(examples), most, most)
        for device, own in enumerate(examples):
            self._gram[device, : len(own), : len(own)] = grams(own.astype(np.int64).tobytes())
        self._in_order = torch.arange(most, device=inputs.device)
        self._moved = False

    def start_from(self, weight: Tensor) -> Tensor:
        """Return the coefficients [device, example, unit], which the optimiser updates."""
        self._start, self._first_outputs = weight, self._x @ weight
        self._coefficients = torch.zeros_like(self._first_outputs)
        return self._coefficients

    def outputs(self, positions: Tensor) -> Tensor:
        devices = len(positions)
        rows = ... if self._is_whole(positions) else (torch.arange(devices)[:, None], positions)
        first = self._first_outputs[:devices][rows]
        if not self._moved:
            return first
        return torch.baddbmm(first, self._gram[:devices][rows], self._coefficients[:devices])

    def gradient(self, positions: Tensor, at_output: Tensor) -> Tensor:
        self._moved = True
        if self._is_whole(positions):
            return at_output
        gradient = torch.zeros_like(self._coefficients[: len(positions)])
        rows = (
            positions
            + gradient.shape[1] * torch.arange(len(positions), device=positions.device)[:, None]
        )
        gradient.flatten(0, 1).index_add_(0, rows.flatten(), at_output.flatten(0, 1))
        return gradient

    def _is_whole(self, positions: Tensor) -> bool:
        return positions.shape[1] == len(self._in_order) and bool(
            (positions == self._in_order).all()
        )

    def weight(self) -> Tensor:
        return self._start.baddbmm_(self._x.mT, self._coefficients)
