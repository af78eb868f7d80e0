"""Copies a model with all that `copy.deepcopy` refuses, drops or leaves tied to the original."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", *BACKWARD_HOOKS)

Hook = Callable[..., Any]


def gradient_hooks(parameter: Tensor) -> tuple[list[Hook], list[Hook]]:
    """Return the hooks that see its gradient, and those that run once that is in `grad`."""
    kinds: Any = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    before, after = ([*hooks.values()] if hooks else [] for hooks in kinds)
    return before, after


def has_hooks(model: nn.Module, kinds: tuple[str, ...] = MODULE_HOOKS) -> bool:
    """Say whether any parameter has a hook, or any layer one of these kinds."""
    on_layers = any(getattr(layer, hooks) for layer in model.modules() for hooks in kinds)
    return on_layers or any(any(gradient_hooks(each)) for each in model.parameters())


def copy_model(model: nn.Module, values: Mapping[Tensor, Tensor] | None = None) -> nn.Module:
    """Return a copy in which each tensor in `values` is replaced, without being copied first."""
    copies: dict[int, Any] = {
        id(old): nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        for old, new in (values or {}).items()
    }
    try:
        copied = copy.deepcopy(model, attempt := dict(copies))
    except RuntimeError:
        with _Detaching():  # It triples the time, so it is only for the models that need it.
            copied = copy.deepcopy(model, attempt := dict(copies))
    for layer in copied.modules():
        for holder in (vars(layer), *(vars(layer).get(hooks, {}) for hooks in MODULE_HOOKS)):
            functions = [key for key, value in holder.items() if type(value) is FunctionType]
            holder.update({key: _rebound(holder[key], attempt) for key in functions})
    for old, new in zip(model.parameters(), copied.parameters(), strict=True):
        if not new.is_leaf:  # TorchScript's copy would pass its gradients on to the original.
            new.detach_().requires_grad_()
        before, after = gradient_hooks(old) if old.requires_grad else ([], [])
        for hook in before:
            new.register_hook(_rebound(hook, attempt))
        for hook in after:
            new.register_post_accumulate_grad_hook(_rebound(hook, attempt))
    return copied


class _Detaching(TorchFunctionMode):
    """Lets computed tensors be copied, such as the weight that the older `weight_norm` keeps."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _rebound(function: Hook, copies: dict[int, Any]) -> Hook:
    """Make a function that refers to parts of the model refer to their copies."""
    if not isinstance(function, FunctionType):
        return copy.deepcopy(function, copies)
    cells = list(function.__closure__ or ())
    for position, cell in enumerate(cells):
        with suppress(KeyError, ValueError):  # It holds something else, or nothing yet.
            cells[position] = CellType(copies[id(cell.cell_contents)])
    defaults = tuple(copies.get(id(value), value) for value in function.__defaults__ or ())
    rebound = FunctionType(function.__code__, function.__globals__, None, defaults, tuple(cells))
    rebound.__kwdefaults__, rebound.__dict__ = function.__kwdefaults__, function.__dict__
    return rebound
