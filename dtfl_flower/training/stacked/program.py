"""A model's forward pass, as a list of steps that many devices can take at once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from twins.base.arrays import Shape


@dataclass(frozen=True)
class Value:
    """The input, which is in slot 0, or a step's result. Each step fills the next slot."""

    slot: int
    shape: Shape
    """Of one example."""


@dataclass(frozen=True)
class Step:
    layer: Callable[..., Tensor]
    """Takes the stack, the inputs' tensors, the names, and the options."""
    inputs: tuple[Value, ...]
    names: tuple[str | None, ...] = ()
    """Of the tensors that it reads from the model's state."""
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    steps: list[Step]
    outputs: list[Value]
    learning: list[str]
    """The names of the weights that are not frozen."""
    innermost: dict[str, int]
    """For some weights, the axis that is fastest when it comes last in memory."""
    convolves: bool
    example_bytes: int
    """Of one example's input and activations."""
