"""Tries a model that cannot be stacked on an example, to learn how it may be run."""

import copy
import random

import numpy as np
import torch
from torch import Tensor, nn


def generator_states() -> tuple[object, ...]:
    """Return the states of the global generators of PyTorch, Python and NumPy."""
    _, keys, *rest = np.random.get_state()
    return (
        torch.get_rng_state().numpy().tobytes(),
        random.getstate(),
        np.array(keys).tobytes(),
        rest,
    )


def draws_at_random(model: nn.Module, example: Tensor) -> bool:
    model = copy.deepcopy(model).train()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        before = generator_states()
        model(example.clone())
        return before != generator_states()


def takes_channels_last(model: nn.Module, example: Tensor) -> bool:
    """Convolutions are faster in that layout, but a forward pass that takes views may refuse it."""
    if not any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        return False
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            trial = copy.deepcopy(model).train().to(memory_format=torch.channels_last)
            trial(example.clone()).sum().backward()
    except RuntimeError:
        return False
    return True
