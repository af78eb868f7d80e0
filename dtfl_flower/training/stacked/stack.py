"""Many devices' weights, stacked, and a pass over them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtfl_flower.tasks.optimisers import Gradient
from dtfl_flower.training.stacked.program import Program
from twins.base.arrays import Arrays, Ints


class Stack:
    def __init__(
        self,
        program: Program,
        starts: Sequence[Arrays],
        processor: torch.device,
        rngs: Sequence[np.random.Generator] = (),
        shared: Mapping[str, Tensor] | None = None,
    ) -> None:
        """The `shared` tensors are frozen and the same for all, so they are not stacked."""
        self._program, self.rngs, self.shared = program, rngs, shared or {}
        distinct = {id(start): start for start in starts}
        places = {key: place for place, key in enumerate(distinct)}
        copies = torch.tensor([places[id(start)] for start in starts], device=processor)
        self._state = {
            name: _stacked(
                [s[name] for s in distinct.values()], copies, program.innermost.get(name)
            )
            for name in starts[0]
        }
        self.names = program.learning
        self.weights = [self._state[name] for name in self.names]
        self._active = self._state
        self._sources: dict[str, tuple[Tensor, Callable[[Tensor], Gradient] | None]] = {}
        self.counts = np.zeros(len(starts), int)
        """How many of each device's examples in this pass are real. The rest are padding."""

    def outputs(self, x: Tensor, counts: Ints) -> list[Tensor]:
        if len(counts) != len(self.counts):
            self._active = {name: tensor[: len(counts)] for name, tensor in self._state.items()}
        self.counts, values = counts, [x]
        for step in self._program.steps:
            inputs = [values[value.slot] for value in step.inputs]
            values.append(step.layer(self, *inputs, *step.names, **step.options))
        return [values[value.slot] for value in self._program.outputs]

    def gradients(self, loss: Tensor) -> Sequence[Gradient]:
        sources = [self._sources.pop(name) for name in self._program.learning]
        found = torch.autograd.grad(loss, [tensor for tensor, _ in sources])
        return [rule(at) if rule else at for at, (_, rule) in zip(found, sources, strict=True)]

    def arrays(self) -> Arrays:
        return {name: tensor.cpu().numpy() for name, tensor in self._state.items()}

    def stored(self, name: str) -> Tensor:
        """Return a tensor of the devices in this pass, unseen by autograd."""
        if name in self.shared:
            return self.shared[name].expand(len(self.counts), *self.shared[name].shape)
        return self._active[name]

    def watched(self, name: str) -> Tensor:
        """Return the same, but have autograd find its gradient, unless it is frozen."""
        tensor = self.stored(name).detach()
        self.derive(name, tensor, None)
        return tensor

    def derive(self, name: str, source: Tensor, rule: Callable[[Tensor], Any] | None) -> None:
        """Have a weight's gradient follow, by `rule`, from the gradient at `source`."""
        if name in self._program.learning:
            self._sources[name] = source.requires_grad_(), rule


def _stacked(parts: list[np.ndarray], copies: Tensor, innermost: int | None) -> Tensor:
    """Devices mostly share a start, which is turned and sent to the processor only once."""
    if innermost is not None:
        turned = [np.moveaxis(part, innermost, -1) for part in parts]
        return _stacked(turned, copies, None).movedim(-1, innermost + 1)
    stacked = torch.from_numpy(np.array(parts, order="C")).to(copies.device)
    return stacked if len(parts) == len(copies) else stacked.index_select(0, copies)
