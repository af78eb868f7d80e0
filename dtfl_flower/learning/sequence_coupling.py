"""Finds the units of embeddings and recurrent layers, which torch-pruning cannot follow.

Some of a layer's outputs are set to NaN, and the layers that receive those are its readers. One
pass for each bit of a unit's number tells which input is which unit.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from dtfl_flower.learning.coupling import Group, Member
from dtfl_flower.learning.shrinking import CONVOLUTIONS, EMBEDDINGS
from twins.state import Ints

READERS = (nn.Linear, nn.RNNBase, *CONVOLUTIONS)


def sequence_groups(model: nn.Module, example: Tensor) -> Iterator[Group]:
    """A recurrent unit is the same place in each gate, direction and stacked layer."""
    names = {layer: name for name, layer in model.named_modules()}
    for source, prefix in names.items():
        if isinstance(source, EMBEDDINGS):
            size = source.embedding_dim
        elif isinstance(source, nn.RNNBase) and not source.proj_size:
            size = source.hidden_size
        else:
            continue
        members: list[Member] = []
        for name, tensor in source.named_parameters():
            axes = [1] if isinstance(source, EMBEDDINGS) else range(tensor.ndim)
            for axis in [0] if name.startswith("weight_ih_l0") else axes:
                indices = np.arange(tensor.shape[axis])
                members.append((f"{prefix}.{name}", axis, indices, indices % size))
        with suppress(RuntimeError, ValueError, IndexError):  # The layer then stays whole.
            for reader, numbers in _readers(model, example, source, size).items():
                indices = np.flatnonzero((numbers > 0) & (numbers <= size))
                members += [
                    (f"{names[reader]}.{name}", 1, indices, numbers[indices] - 1)
                    for name, _ in reader.named_parameters()
                    if len(indices) and name in ("weight", "weight_ih_l0", "weight_ih_l0_reverse")
                ]
            yield Group(size, members)


def _readers(
    model: nn.Module, example: Tensor, source: nn.Module, size: int
) -> dict[nn.Module, Ints]:
    """Return, for each layer's inputs, the source's unit counted from 1, or else 0."""
    numbers: dict[nn.Module, Ints] = {}

    def mark(output: Tensor) -> Tensor:
        marked = (torch.arange(output.shape[-1]) % size + 1) & bit
        return output.masked_fill(marked > 0, torch.nan)

    def read(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        marked = inputs[0].data.isnan().movedim(1 if isinstance(layer, CONVOLUTIONS) else -1, 0)
        numbers[layer] = numbers.get(layer, 0) | bit * marked.flatten(1).any(1).numpy()

    with ExitStack() as hooks, torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, READERS):
                hooks.enter_context(layer.register_forward_pre_hook(read))
                hooks.enter_context(layer.register_forward_hook(partial(_change, torch.nan_to_num)))
        hooks.enter_context(source.register_forward_hook(partial(_change, mark)))
        for power in range(size.bit_length()):
            bit = 1 << power
            model(example)
    return numbers


def _change(change: Callable[[Tensor], Tensor], layer: nn.Module, inputs: Any, output: Any) -> Any:
    """A forward hook that changes every tensor of a layer's output."""
    if isinstance(output, PackedSequence):
        return output._replace(data=change(output.data))
    if isinstance(output, tuple):
        return tuple(_change(change, layer, inputs, part) for part in output)
    return change(output)
