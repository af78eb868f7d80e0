"""Two ways to hold a cohort's weights and find their gradients.

`StackedCohort` runs many devices at once, for plain chains of layers. `SingleDevice` runs any
model. Neither updates a weight: the update rule is in `training.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dtfl_flower.tasks.models.calling import heads_of
from dtfl_flower.tasks.models.shrinking import BATCH_NORMS
from dtfl_flower.tasks.models.state import arrays_of, load_arrays
from dtfl_flower.training.jobs import Job
from dtfl_flower.training.stacked.chains import Link
from dtfl_flower.training.stacked.products import fastest_for
from strategies.submodels.masks import input_gain
from twins.base.arrays import Arrays, Shape

SIDE_HEAD_WEIGHT = 0.3
"""In the loss, as GoogLeNet was trained."""


@dataclass(frozen=True)
class Product:
    """A gradient left as `left @ right`, so that it is added without ever being stored."""

    left: Tensor
    right: Tensor


Gradient = Tensor | Product


def add_gradient(target: Tensor, gradient: Gradient, factor: float) -> None:
    if isinstance(gradient, Product):
        with fastest_for(target.numel() * gradient.right.shape[1]):
            target.baddbmm_(gradient.left, gradient.right, alpha=factor)
    else:
        target.add_(gradient, alpha=factor)


@dataclass(frozen=True)
class Batch:
    """One step's examples, [device, example], for the first devices of a cohort."""

    inputs: Tensor
    """The whole training set."""
    rows: Tensor
    y: Tensor
    shares: Tensor
    """Each example's weight in its device's loss; 0 for padding."""
    classes: Tensor | None = None
    """[device, 1, class]: the logits that count. The others become 0."""

    def x(self) -> Tensor:
        return self.inputs.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def losses(self, logits: Tensor) -> Tensor:
        kept = logits if self.classes is None else logits * self.classes
        if kept.shape[0] == 1:
            return functional.cross_entropy(kept[0], self.y[0], reduction="none")[None]
        # Examples go last, as there are too few classes to vectorise over.
        return -kept.mT.contiguous().log_softmax(1).gather(1, self.y[:, None])[:, 0]

    def total(self, losses: Tensor) -> Tensor:
        # Passing the shares to autograd instead would import SymPy, a second on every message.
        return losses.flatten().float().dot(self.shares.flatten())


class Cohort(Protocol):
    weights: list[Tensor]
    """Each with devices on its first axis."""

    def gradients(self, batch: Batch) -> tuple[Tensor, Sequence[Gradient]]:
        """Return each example's loss, and the gradients of the devices' mean losses."""

    def arrays(self) -> Arrays:
        """Return the devices' states, stacked."""


class SingleDevice:
    def __init__(self, model: nn.Module, start: Arrays, processor: torch.device) -> None:
        self._model = load_arrays(model, start).to(processor).train()
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._norms = [m for m in model.modules() if isinstance(m, BATCH_NORMS) and m.training]
        self.weights = [parameter.detach()[None] for parameter in self._parameters]

    def gradients(self, batch: Batch) -> tuple[Tensor, Sequence[Gradient]]:
        for norm in self._norms:  # One example has no batch statistics.
            norm.training = batch.y.numel() > 1
        losses, *side = (batch.losses(head[None]) for head in heads_of(self._model, batch.x()[0]))
        # Only `backward` runs every kind of hook.
        batch.total(losses + SIDE_HEAD_WEIGHT * sum(side) if side else losses).backward()
        gradients = []
        for parameter in self._parameters:
            found, parameter.grad = parameter.grad, None
            gradients.append((torch.zeros_like(parameter) if found is None else found).to_dense())
        return losses.detach(), [gradient[None] for gradient in gradients]

    def arrays(self) -> Arrays:
        return {name: values[None] for name, values in arrays_of(self._model).items()}


class StackedCohort:
    """Dense layers are one batched product, and convolutions one grouped, channels-last call."""

    def __init__(
        self,
        chain: list[Link],
        whole_shapes: Mapping[str, Shape],
        jobs: Sequence[Job],
        processor: torch.device,
    ) -> None:
        self._links, self._jobs = chain, jobs
        self._names = [name for link in chain for name in link.names]
        self.weights = [
            _stack([job.start[name] for job in jobs], processor) for name in self._names
        ]
        self._gains: list[Tensor | None] = []
        for name, weight in zip(self._names[::2], self.weights[::2], strict=True):
            gains = [input_gain(whole_shapes[name], j.start[name].shape, j.scaling) for j in jobs]
            column = weight.new_tensor(gains).view(-1, *[1] * (weight.ndim - 1))
            self._gains.append(None if set(gains) == {1} else column)

    def gradients(self, batch: Batch) -> tuple[Tensor, Sequence[Gradient]]:
        devices, examples = batch.y.shape
        learning = iter(zip(self.weights[::2], self.weights[1::2], self._gains, strict=True))
        side_by_side = False  # Whether x is [example, device x channel, height, width].
        leaves: list[Tensor] = []
        dense_inputs: list[Tensor] = []
        x = batch.x()
        links = zip(self._links, [*self._links[1:], *self._links[-1:]], strict=True)
        for link, following in links:
            if link.kind in ("convolution", "pool") and not side_by_side:
                x, side_by_side = x.permute(1, 3, 4, 0, 2).flatten(3).permute(0, 3, 1, 2), True
                x = x.contiguous(memory_format=torch.channels_last)
            if link.kind == "convolution":
                weight, bias, gain = next(learning)
                weight, bias = (part[:devices].requires_grad_() for part in (weight, bias))
                leaves += [weight, bias]
                scaled = weight if gain is None else weight * gain[:devices]
                x = link.function(x, scaled.flatten(0, 1), None, *link.arguments[:3], devices)
                # The bias commutes with max-pooling, and costs far less on what that leaves.
                if following.function is functional.max_pool2d:
                    x = next(links)[0](x)
                x = x.add_(bias.view(-1, 1, 1))
            elif link.kind == "dense":
                weight, bias, gain = next(learning)
                x = x if gain is None else x * gain[:devices]
                dense_inputs.append(x.detach())
                with fastest_for(x.numel() * weight.shape[2]):
                    x = torch.baddbmm(bias[:devices, None], x, weight[:devices])
                leaves.append(x.requires_grad_())
            elif link.kind == "dropout":
                kept = self._kept(batch, x.numel() // batch.y.numel(), link.keywords["p"])
                x = x * (kept.transpose(0, 1) if side_by_side else kept).reshape(x.shape)
            elif link.kind == "flatten":
                if side_by_side:
                    x = x.unflatten(1, (devices, -1)).transpose(0, 1)
                x, side_by_side = x.reshape(devices, examples, -1), False
            else:
                x = link(x)
        losses = batch.losses(x)

        found = torch.autograd.grad(batch.total(losses), leaves)
        first_dense = len(leaves) - len(dense_inputs)
        gradients: list[Gradient] = list(found[:first_dense])
        for at_output, inputs in zip(found[first_dense:], dense_inputs, strict=True):
            gradients += [Product(inputs.mT, at_output), at_output.sum(1)]
        return losses.detach(), gradients

    def _kept(self, batch: Batch, features: int, dropped: float) -> Tensor:
        """Each device draws for its real examples alone, so that the others do not affect it."""
        draws = np.zeros((*batch.y.shape, features), np.float32)
        counts = batch.shares.count_nonzero(1).tolist()
        for own, job, count in zip(draws, self._jobs, counts, strict=False):
            job.rng.random(dtype=np.float32, out=own[:count])
        return torch.from_numpy(draws).to(batch.y.device).ge_(dropped).div_(1 - dropped)

    def arrays(self) -> Arrays:
        stacked = {
            name: (weight.mT if weight.ndim == 3 else weight).cpu().numpy()
            for name, weight in zip(self._names, self.weights, strict=True)
        }
        return {name: stacked[name] for name in self._jobs[0].start}


def _stack(parts: list[np.ndarray], processor: torch.device) -> Tensor:
    """Stack, in the fastest layouts: [input, output], and channels last.

    Devices mostly start from the same array, which crosses to the processor once.
    """
    distinct, tensors = {id(part): part for part in parts}, {}
    shape = parts[0].shape
    order = {1: [0], 2: [1, 0], 4: [0, 2, 3, 1]}[len(shape)]
    for key, part in distinct.items():
        tensors[key] = torch.from_numpy(part.transpose(order).copy()).to(processor)
    stacked = torch.stack([tensors[id(part)] for part in parts])
    return stacked.movedim(-1, 2) if len(shape) == 4 else stacked
