"""One device's copy of a model, which may be any model at all."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dtfl_flower.tasks.models.calling import in_mode
from dtfl_flower.tasks.models.shrinking import BATCH_NORMS
from dtfl_flower.tasks.models.state import arrays_of, load_arrays, tensors_of
from dtfl_flower.tasks.optimisers import Gradient
from dtfl_flower.tasks.task import Task
from twins.base.arrays import Arrays, Ints


class SingleDevice:
    def __init__(
        self, model: nn.Module, task: Task, start: Arrays, processor: torch.device
    ) -> None:
        """`model` holds already what `start` lacks."""
        load_arrays(model, start, held=tensors_of(model).keys() - start.keys())
        self._model, self._task = in_mode(model.to(processor), True), task
        self._names = list(start)
        learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.names, self._parameters = list(learning), list(learning.values())
        self._norms = [m for m in model.modules() if isinstance(m, BATCH_NORMS) and m.training]
        self.weights = [parameter.detach()[None] for parameter in self._parameters]

    def outputs(self, x: Tensor, counts: Ints) -> list[Tensor]:
        for norm in self._norms:  # One example has no batch statistics.
            norm.training = bool(counts[0] > 1)
        return [output[None] for output in self._task.outputs(self._model, x[0])]

    def gradients(self, loss: Tensor) -> Sequence[Gradient]:
        loss.backward()  # Only this runs every kind of hook.
        gradients: list[Gradient] = []
        for parameter, weight in zip(self._parameters, self.weights, strict=True):
            if parameter.data_ptr() != weight.data_ptr():  # The model has set `weight.data` anew.
                parameter.data = weight[0].copy_(parameter.detach())
            found, parameter.grad = parameter.grad, None
            gradients.append(None if found is None else found.to_dense()[None])
        return gradients

    def arrays(self) -> Arrays:
        return {name: values[None] for name, values in arrays_of(self._model, self._names).items()}
