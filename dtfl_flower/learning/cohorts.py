"""Two ways to hold a cohort's weights and find their gradients.

`StackedCohort` runs many devices at once, for plain stacks of layers. `SingleDevice` runs any
model. Neither updates a weight: the update rule is in `training.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dtfl_flower.learning.dual import DualLayer
from dtfl_flower.learning.shrinking import BATCH_NORMS
from strategies.masks import input_gain
from twins.storage import Arrays


@dataclass(frozen=True)
class Product:
    """A gradient left as `left @ right`, so that it is added without ever being stored."""

    left: Tensor
    right: Tensor
    factor: float


Gradient = Tensor | Product


def add_gradient(target: Tensor, gradient: Gradient, factor: float) -> None:
    if isinstance(gradient, Product):
        target.baddbmm_(gradient.left, gradient.right, alpha=factor * gradient.factor)
    else:
        target.add_(gradient, alpha=factor)


@dataclass(frozen=True)
class Batch:
    """One step's examples, [device, example], for the first devices of a cohort."""

    inputs: Tensor
    """The whole training set."""
    rows: Tensor
    positions: Tensor
    """Where each example stands in the training set, and among its device's own."""
    y: Tensor
    shares: Tensor
    """Each example's weight in its device's loss; 0 for padding."""
    classes: Tensor | None = None
    """[device, 1, class]: the logits that count. The others become 0."""

    def x(self) -> Tensor:
        return self.inputs.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def losses(self, logits: Tensor) -> Tensor:
        kept = logits if self.classes is None else logits * self.classes
        # Examples go last, as there are too few classes to vectorise over.
        return -kept.mT.contiguous().log_softmax(1).gather(1, self.y[:, None])[:, 0]

    def total(self, losses: Tensor) -> Tensor:
        # Passing the shares to autograd instead would import SymPy, a second on every message.
        return losses.flatten().dot(self.shares.flatten())


class Cohort(Protocol):
    weights: list[Tensor]
    """Each with devices on its first axis."""

    def gradients(self, batch: Batch) -> tuple[Tensor, Sequence[Gradient]]:
        """Return each example's loss, and the gradients of the devices' mean losses."""

    def arrays(self) -> list[Arrays]:
        """Return each device's state."""


class SingleDevice:
    def __init__(self, model: nn.Module, start: Arrays, processor: torch.device) -> None:
        model.load_state_dict({name: torch.tensor(values) for name, values in start.items()})
        self._model = model.to(processor).train()
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._norms = [layer for layer in model.modules() if isinstance(layer, BATCH_NORMS)]
        self.weights = [parameter.detach()[None] for parameter in self._parameters]

    def gradients(self, batch: Batch) -> tuple[Tensor, Sequence[Gradient]]:
        for norm in self._norms:  # One example has no batch statistics.
            norm.training = batch.y.numel() > 1
        losses = batch.losses(self._model(batch.x()[0])[None])
        found = torch.autograd.grad(batch.total(losses), self._parameters, materialize_grads=True)
        return losses.detach(), [gradient[None] for gradient in found]

    def arrays(self) -> list[Arrays]:
        return [{name: tensor.cpu().numpy() for name, tensor in self._model.state_dict().items()}]


def can_stack(model: nn.Module) -> bool:
    """Say whether the model is convolutions, then dense layers, with nothing else that learns."""
    if type(model) is not nn.Sequential or not all(p.requires_grad for p in model.parameters()):
        return False
    flat = not any(type(layer) is nn.Flatten for layer in model)
    for layer in model:
        if type(layer) is nn.Flatten:
            flat = supported = (layer.start_dim, layer.end_dim) == (1, -1)
        elif type(layer) is nn.Linear:
            supported = flat and layer.bias is not None
        elif type(layer) is nn.Conv2d:
            supported = layer.groups == 1 and layer.padding_mode == "zeros"
            supported = supported and not flat and layer.bias is not None
        else:
            supported = type(layer) is nn.ReLU or (type(layer) is nn.MaxPool2d and not flat)
        if not supported:
            return False
    sound_ends = type(model[0]) is not nn.ReLU and type(model[-1]) is nn.Linear
    return len(set(model)) == len(model) and sound_ends


class StackedCohort:
    """Dense layers are one batched product, and convolutions one grouped, channels-last call."""

    def __init__(
        self,
        model: nn.Module,
        starts: Sequence[Arrays],
        scaling: float,
        processor: torch.device,
        dual: DualLayer | None = None,
    ) -> None:
        self._names = list(starts[0])
        self._layers = pooling_first(list(model.children()))
        self.weights = [
            _stack([start[name] for start in starts], processor) for name in self._names
        ]
        self._gains = [
            input_gain(whole.shape, stacked.shape[1:], scaling)
            for whole, stacked in zip(model.parameters(), self.weights, strict=True)
            if whole.ndim > 1
        ]
        self._dual = dual
        if dual:
            self.weights[0] = dual.start_from(self.weights[0])
            first = next(i for i, layer in enumerate(self._layers) if isinstance(layer, nn.Linear))
            self._layers = self._layers[first + 1 :]

    def gradients(self, batch: Batch) -> tuple[Tensor, Sequence[Gradient]]:
        devices, examples = batch.y.shape
        learning = iter(zip(self.weights[::2], self.weights[1::2], self._gains, strict=True))
        side_by_side = False  # Whether x is [example, device x channel, height, width].
        leaves: list[Tensor] = []
        dense_inputs: list[tuple[Tensor, float]] = []
        if self._dual:
            x = self._dual.outputs(batch.positions) + next(learning)[1][:devices, None]
            leaves.append(x.requires_grad_())
        else:
            x = batch.x()
        for layer in self._layers:
            if isinstance(layer, nn.Conv2d | nn.MaxPool2d) and not side_by_side:
                x, side_by_side = x.permute(1, 3, 4, 0, 2).flatten(3).permute(0, 3, 1, 2), True
                x = x.contiguous(memory_format=torch.channels_last)
            if isinstance(layer, nn.Conv2d):
                weight, bias, gain = next(learning)
                weight, bias = (
                    part[:devices].flatten(0, 1).requires_grad_() for part in (weight, bias)
                )
                leaves += [weight, bias]
                scaled = weight if gain == 1 else weight * gain
                x = functional.conv2d(
                    x, scaled, bias, layer.stride, layer.padding, layer.dilation, devices
                )
            elif isinstance(layer, nn.Linear):
                weight, bias, gain = next(learning)
                dense_inputs.append((x.detach(), gain))
                x = torch.baddbmm(bias[:devices, None], x, weight[:devices].mT, alpha=gain)
                leaves.append(x.requires_grad_())
            elif isinstance(layer, nn.Flatten):
                if side_by_side:
                    x = x.unflatten(1, (devices, -1)).transpose(0, 1)
                x, side_by_side = x.reshape(devices, examples, -1), False
            else:
                x = x.relu() if isinstance(layer, nn.ReLU) else layer(x)
        losses = batch.losses(x)

        found = torch.autograd.grad(batch.total(losses), leaves)
        first_dense = len(leaves) - len(dense_inputs)
        gradients: list[Gradient]
        if self._dual:
            gradients = [self._dual.gradient(batch.positions, found[0]), found[0].sum(1)]
        else:
            gradients = [g.unflatten(0, (devices, -1)) for g in found[:first_dense]]
        for at_output, (inputs, gain) in zip(found[first_dense:], dense_inputs, strict=True):
            gradients += [Product(at_output.mT, inputs, gain), at_output.sum(1)]
        return losses.detach(), gradients

    def arrays(self) -> list[Arrays]:
        first = self._dual.weight() if self._dual else self.weights[0]
        stacked = [weight.cpu().numpy() for weight in (first, *self.weights[1:])]
        return [dict(zip(self._names, own, strict=True)) for own in zip(*stacked, strict=True)]


def _stack(parts: list[np.ndarray], processor: torch.device) -> Tensor:
    """Stack on the processor. Devices mostly start from the same array, which crosses once."""
    distinct = {id(part): part for part in parts}
    tensors = {key: torch.tensor(part, device=processor) for key, part in distinct.items()}
    if parts[0].ndim < 4:
        return torch.stack([tensors[id(part)] for part in parts])
    channels_last = {key: tensor.movedim(1, -1).contiguous() for key, tensor in tensors.items()}
    return torch.stack([channels_last[id(part)] for part in parts]).movedim(-1, 2)


def pooling_first(layers: list[nn.Module]) -> list[nn.Module]:
    """ReLU and max-pooling commute, and pooling first leaves ReLU a quarter of the work."""
    for position in range(len(layers) - 1):
        first, second = layers[position : position + 2]
        if isinstance(first, nn.ReLU) and isinstance(second, nn.MaxPool2d):
            layers[position : position + 2] = second, first
    return layers
