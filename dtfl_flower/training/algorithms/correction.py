"""Adds each device's own constant to its gradients, ahead of any optimiser."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dtfl_flower.tasks.optimisers import Gradient, Optimiser
from dtfl_flower.training.descent import Learners
from twins.base.arrays import Arrays


class Corrected:
    def __init__(
        self, inner: Optimiser, learners: Learners, corrections: Sequence[Arrays | None]
    ) -> None:
        self._inner = inner
        self._terms = [torch.zeros_like(weight) for weight in learners.weights]
        for name, term in zip(learners.names, self._terms, strict=True):
            for own, correction in zip(term, corrections, strict=True):
                if correction:
                    own.copy_(torch.from_numpy(np.require(correction[name], requirements="W")))

    def step(self, gradients: Sequence[Gradient], devices: int) -> None:
        pairs = zip(gradients, self._terms, strict=True)
        self._inner.step([partial(_add, own, term[:devices]) for own, term in pairs], devices)


def _add(gradient: Gradient, term: Tensor, target: Tensor, factor: float) -> None:
    target.add_(term, alpha=factor)
    if callable(gradient):
        gradient(target, factor)
    elif gradient is not None:
        target.add_(gradient, alpha=factor)
