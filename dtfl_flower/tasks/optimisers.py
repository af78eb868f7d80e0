"""Local update rules, for the weights of many devices at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from dtfl_flower.config.training import TrainingSettings

Gradient = Tensor | Callable[[Tensor, float], None] | None
"""A function adds a multiple of the gradient to a tensor, so that it need never be stored.
With None, the loss did not depend on the weight, which then stays as it is."""

Factory = Callable[[list[Tensor], float], torch.optim.Optimizer]
"""From one device's parameters and the learning rate, to a PyTorch optimiser of them."""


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


class WholeGradients:
    """Writes gradients out, for the rules that need more than to add them to something.

    They are those of the loss with FedProx's term, and are clipped as `clip_grad_norm_` does."""

    def __init__(self, weights: list[Tensor], clip_norm: float, proximal_mu: float) -> None:
        self._weights, self._clip_norm, self._mu = weights, clip_norm, proximal_mu
        self._buffers = [torch.empty_like(weight) for weight in weights]
        self._starts = [weight.clone() for weight in weights if proximal_mu]

    def __call__(self, gradients: Sequence[Gradient], devices: int) -> dict[int, Tensor]:
        """Return those that there are, by position. Each lies in memory as its weight does."""
        found = {}
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            found[index] = whole = _first(self._buffers[index], devices)
            if callable(gradient):
                gradient(whole.zero_(), 1.0)
            else:
                whole.copy_(gradient)
            if self._mu:
                moved = self._weights[index][:devices] - self._starts[index][:devices]
                whole.add_(moved, alpha=self._mu)
        if self._clip_norm and found:
            _clip([_rows(whole) for whole in found.values()], self._clip_norm)
        return found


def _first(tensor: Tensor, devices: int) -> Tensor:
    return tensor if devices == tensor.shape[0] else tensor[:devices]


def _rows(dense: Tensor) -> Tensor:
    """View each device's values as one row, in the order in which they are stored."""
    size = dense.numel() // dense.shape[0]
    return dense.as_strided((dense.shape[0], size), (size, 1))


def _clip(parts: list[Tensor], most: float) -> None:
    norms = torch.stack([torch.linalg.vector_norm(part, dim=1) for part in parts], 1)
    shares = (most / (torch.linalg.vector_norm(norms, dim=1, keepdim=True) + 1e-6)).clamp_(max=1)
    if shares.is_cuda or (shares < 1).any():  # To look would make a GPU wait.
        for part in parts:
            part.mul_(shares)


class ClippedSgd:
    def __init__(
        self, weights: list[Tensor], settings: TrainingSettings, proximal_mu: float
    ) -> None:
        self._whole = WholeGradients(weights, settings.clip_norm, proximal_mu)
        self._sgd = Sgd(weights, settings, 0.0)

    def step(self, gradients: Sequence[Gradient], devices: int) -> None:
        found = self._whole(gradients, devices)
        self._sgd.step([found.get(index) for index in range(len(gradients))], devices)


class AdamW:
    """PyTorch's own. It treats each value alone, so a stack of devices is one large model to it."""

    def __init__(
        self, weights: list[Tensor], settings: TrainingSettings, proximal_mu: float
    ) -> None:
        self._settings = settings
        self._whole = WholeGradients(weights, settings.clip_norm, proximal_mu)
        self._state = [(w, torch.zeros_like(w), torch.zeros_like(w)) for w in weights]
        self._steps = [torch.zeros((), device=weight.device) for weight in weights]
        # The fused kernel walks through memory, so it needs weights without gaps.
        self._fused = all(
            weight.is_floating_point() and weight[0].stride() == mean[0].stride()
            for weight, mean, _ in self._state
        )

    def step(self, gradients: Sequence[Gradient], devices: int) -> None:
        found, settings = self._whole(gradients, devices), self._settings
        weights, means, squares = (
            [_first(self._state[index][part], devices) for index in found] for part in range(3)
        )
        adamw(
            weights,
            list(found.values()),
            means,
            squares,
            [],
            [self._steps[index] for index in found],
            fused=self._fused,
            amsgrad=False,
            beta1=settings.momentum or 0.9,
            beta2=0.999,
            lr=settings.learning_rate,
            weight_decay=settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )


class _OneEach:
    """A user's optimiser may look at whole tensors, so each device has one for its own slices."""

    def __init__(
        self, factory: Factory, weights: list[Tensor], settings: TrainingSettings, mu: float
    ) -> None:
        self._whole = WholeGradients(weights, settings.clip_norm, mu)
        self._decay = settings.weight_decay
        self._parameters = [
            [weight.detach().requires_grad_() for weight in own]
            for own in zip(*weights, strict=True)
        ]
        self._optimisers = [factory(list(own), settings.learning_rate) for own in self._parameters]

    def step(self, gradients: Sequence[Gradient], devices: int) -> None:
        found = self._whole(gradients, devices)
        for device, parameters in enumerate(self._parameters[:devices]):
            for index, parameter in enumerate(parameters):
                parameter.grad = found[index][device] if index in found else None
                if self._decay and parameter.grad is not None:
                    parameter.grad.add_(parameter.detach(), alpha=self._decay)
            self._optimisers[device].step()


def local_optimiser(
    weights: list[Tensor], settings: TrainingSettings, proximal_mu: float
) -> Optimiser:
    if settings.optimiser == "adamw":
        return AdamW(weights, settings, proximal_mu)
    return (ClippedSgd if settings.clip_norm else Sgd)(weights, settings, proximal_mu)


def own_optimiser(factory: Factory) -> Callable[[list[Tensor], TrainingSettings, float], Optimiser]:
    """Return a `Task.optimiser`. It takes the place of the keys `optimiser` and `momentum`.

    `weight-decay` is added to the gradient, as an L2 penalty."""
    return partial(_OneEach, factory)
