"""Finds out what a model takes: measurements, or ids that it looks up and that must stay whole."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dtfl_flower.tasks.models.calling import in_mode
from twins.base.errors import InputError

LOOKUPS = (functional.embedding, functional.embedding_bag, functional.one_hot)


class _Lookups(TorchFunctionMode):
    def __init__(self) -> None:
        self.indices: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in LOOKUPS and args:
            self.indices.append(args[0].detach().double())
        elif func is Tensor.__getitem__ and isinstance(args[0], nn.Parameter):
            self.indices += [index.double() for index in args[1:] if isinstance(index, Tensor)]
        return func(*args, **(kwargs or {}))


def takes_ids(model: nn.Module, input_shape: tuple[int, ...]) -> bool:
    """Say whether some lookup's index follows the input, as that of a position does not."""
    for dtype in (torch.int64, torch.float32):
        passes = _Lookups(), _Lookups()
        for value, lookups in enumerate(passes):
            with lookups:
                _failure(model, torch.full((2, *input_shape), value, dtype=dtype))
        for low, high in zip(passes[0].indices, passes[1].indices, strict=False):
            if low.shape != high.shape or (high - low == 1).any():
                return True
    ones = torch.ones(2, *input_shape)
    return bool(_failure(model, ones)) and not _failure(model, ones.long())


def example_for(model: nn.Module, input_shape: tuple[int, ...]) -> Tensor:
    """Return a batch of two. It holds ones, as a sequence of zeros may be all padding."""
    ids = torch.ones(2, *input_shape, dtype=torch.int64)
    if takes_ids(model, input_shape) and not _failure(model, ids):
        return ids
    own_types = (each.dtype for each in model.parameters() if each.is_floating_point())
    types = list(dict.fromkeys([torch.float32, *own_types]))
    taken = (
        ids.to(dtype) for dtype in types if len(types) == 1 or not _failure(model, ids.to(dtype))
    )
    return next(taken, ids.float())


def as_ids(model: nn.Module, inputs: NDArray[Any], source: str) -> NDArray[Any]:
    """Return unscaled inputs: integers, unless measurements stand beside the ids."""
    whole = (inputs % 1 == 0).all(0)
    integers = whole.all() and not example_for(model, inputs.shape[1:]).is_floating_point()
    inputs = np.array(inputs, np.int64 if integers else np.float32, order="C")
    if not len(inputs):
        return inputs
    # The lowest values together may be all padding, so try a real example that holds the lowest.
    extremes = np.stack([inputs[inputs.argmin() // inputs[0].size], inputs.max(0)])
    if error := _failure(model, torch.from_numpy(extremes)) if whole.any() else "none is whole":
        raise InputError(
            f"{source}: the model looks its inputs up, so they must be whole numbers from 0 "
            f"to below the size of its embedding ({error})"
        )
    return inputs


def _failure(model: nn.Module, batch: Tensor) -> str:
    modes = {layer: layer.training for layer in model.modules()}
    try:
        with torch.no_grad():
            in_mode(model, False)(batch.clone())
    except Exception as error:  # A user's forward pass may raise anything.
        return repr(error)
    finally:
        for layer, training in modes.items():
            layer.training = training
    return ""
