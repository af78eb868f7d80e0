"""Local update rules, for the weights of many devices at once."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from dtfl_flower.config.training import TrainingSettings

Gradient = Tensor | Callable[[Tensor, float], None] | None
"""A function adds a multiple of the gradient to a tensor, so that it need never be stored.
With None, the loss did not depend on the weight, which then stays as it is."""


class Optimiser(Protocol):
    def step(self, gradients: Sequence[Gradient], devices: int) -> None:
        """Update the first `devices` devices' weights in place."""


class Sgd:
    """PyTorch's SGD with momentum and weight decay, plus FedProx's pull towards the start."""

    def __init__(
        self, weights: list[Tensor], settings: TrainingSettings, proximal_mu: float
    ) -> None:
        self._weights, self._settings, self._mu = weights, settings, proximal_mu
        self._velocities = [torch.zeros_like(w) for w in weights if settings.momentum]
        self._starts = [weight.clone() for weight in weights if proximal_mu]

    def step(self, gradients: Sequence[Gradient], devices: int) -> None:
        rate, momentum = self._settings.learning_rate, self._settings.momentum
        pull = self._settings.weight_decay + self._mu
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            weight = self._weights[index]
            if devices < weight.shape[0]:
                weight = weight[:devices]
            # Without momentum, the terms go straight into the weights.
            target, factor = weight, -rate
            if momentum:
                target, factor = self._velocities[index][:devices].mul_(momentum), 1.0
            if pull:
                target.add_(weight, alpha=factor * pull)
            if self._mu:
                target.add_(self._starts[index][:devices], alpha=-factor * self._mu)
            if callable(gradient):
                gradient(target, factor)
            else:
                target.add_(gradient, alpha=factor)
            if momentum:
                weight.add_(target, alpha=-rate)


def local_optimiser(
    weights: list[Tensor], settings: TrainingSettings, proximal_mu: float
) -> Optimiser:
    return Sgd(weights, settings, proximal_mu)
