"""Tries a model that cannot be stacked on an example, to learn how it may be run."""

import random

import numpy as np
import torch
from torch import Tensor, nn

from dtfl_flower.tasks.models.calling import in_mode
from dtfl_flower.tasks.models.copying import copy_model
from dtfl_flower.tasks.task import Task


def generator_states() -> tuple[object, ...]:
    """Return the states of the global generators of PyTorch, Python and NumPy."""
    _, keys, *rest = np.random.get_state()
    return (
        torch.get_rng_state().numpy().tobytes(),
        random.getstate(),
        np.array(keys).tobytes(),
        rest,
    )


def draws_at_random(model: nn.Module, task: Task, example: Tensor) -> bool:
    model = in_mode(copy_model(model), True)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        before = generator_states()
        task.outputs(model, example)
        return before != generator_states()


def takes_channels_last(model: nn.Module, task: Task, example: Tensor) -> bool:
    """Convolutions are faster in that layout. But a forward pass that takes views may refuse it,
    and PyTorch's InstanceNorm gets the gradient of a single example wrong in it."""
    if not any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        return False

    def gradient(layout: torch.memory_format) -> Tensor:
        trial = in_mode(copy_model(model), False).to(memory_format=layout)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            task.outputs(in_mode(copy_model(trial), True), example)[0].sum().backward()
            task.outputs(trial, example[:1])[0].square().sum().backward()
        return torch.cat([p.grad.flatten() for p in trial.parameters() if p.grad is not None])

    try:
        usual, found = gradient(torch.contiguous_format), gradient(torch.channels_last)
    except Exception:  # A user's forward pass may raise anything.
        return False
    return bool((found - usual).norm() <= 1e-4 * usual.norm())
