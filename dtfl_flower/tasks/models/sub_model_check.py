"""Checks by numbers that a sub-model computes what the whole model does with the rest silenced.

An untrained deep model may hide a wrong column from its logits, or blow rounding up into one. So
the check goes layer by layer. In the sub-model, each dense or convolutional layer puts out noise.
In the whole model it puts out the same noise, and zero for the pruned units. Each layer must then
read the same values in both, and both must give the same logits.

A silent unit takes no part in the statistics of a LayerNorm or GroupNorm.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtfl_flower.tasks.models.calling import CONVOLUTIONS, heads_of, in_mode
from dtfl_flower.tasks.models.copying import BACKWARD_HOOKS, copy_model, gradient_hooks, has_hooks
from dtfl_flower.tasks.models.probing import probing, same_draws
from dtfl_flower.tasks.models.shrinking import cut, shrink
from dtfl_flower.tasks.models.state import tensors_of
from dtfl_flower.tasks.models.unit_tracing import PRODUCTS, argument, name_of
from strategies.submodels.masks import Mask
from twins.base.arrays import Bools

SPANNING_NORMS = {"layer_norm", "group_norm"}


class MismatchError(Exception):
    pass


def check(probe: nn.Module, x: Tensor, mask: Mask, modes: list[bool]) -> bool:
    """Raise if the sub-model is wrong in evaluation or training, whichever `modes` lists.

    Return whether it is also right when the silent units do count in norms."""
    small, whole, separable = shrink(probe, mask), _silenced(probe, mask), True
    for training in modes:
        with probing(), _Recording(small, mask) as recording:
            found = heads_of(in_mode(small, training), x)
        with probing(), _Replay(whole, mask, recording.calls) as replay:
            expected = heads_of(in_mode(whole, training), x)
        _require_close(found, expected)
        separable &= replay.separable
    if has_hooks(probe, BACKWARD_HOOKS):
        _check_hooks(probe, x, mask)
    return separable


def _silenced(model: nn.Module, mask: Mask) -> nn.Module:
    """The replay stands in for dense and convolutional layers, so their weights can stay."""
    values: dict[Tensor, Tensor] = {
        parameter: parameter.detach() for parameter in model.parameters()
    }
    for name, tensor in tensors_of(model).items():
        layer = model.get_submodule(name.rpartition(".")[0]) if tensor in values else None
        if layer is not None and not isinstance(layer, (nn.Linear, *CONVOLUTIONS)):
            values[tensor] = _padded(cut(tensor.detach(), mask.kept[name]), mask.kept[name])
    return copy_model(model, values)


def _padded(values: Tensor, kept: tuple[Bools, ...], first_axis: int = 0) -> Tensor:
    for axis, flags in enumerate(kept, first_axis):
        if not flags.all():
            whole = values.new_zeros(*values.shape[:axis], len(flags), *values.shape[axis + 1 :])
            values = whole.index_copy_(axis, torch.from_numpy(np.flatnonzero(flags)), values)
    return values


def _along(values: Tensor, axis: int, flags: Bools) -> Tensor:
    return cut(values.movedim(axis, 0), (flags,)).movedim(0, axis)


def _close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    tolerance = max(1e-3, 4 * torch.finfo(found.dtype).eps)
    found, expected = found.float().nan_to_num(0, 0, 0), expected.float().nan_to_num(0, 0, 0)
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())


def _require_close(found: list[Tensor], expected: list[Tensor]) -> None:
    if len(found) != len(expected) or not all(map(_close, found, expected)):
        raise MismatchError


class _Layers(TorchFunctionMode):
    """Steps in at each product with a weight that has lost units, and at each norm over units."""

    def __init__(self, model: nn.Module, mask: Mask) -> None:
        self._kept = {tensor: mask.kept[name] for name, tensor in tensors_of(model).items()}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in PRODUCTS or name in SPANNING_NORMS:
            weight = argument(args, kwargs, 1 if name in PRODUCTS else 2, "weight")
            kept = self._kept.get(weight, ())
            if name in SPANNING_NORMS or not all(flags.all() for flags in kept):
                x = argument(args, kwargs, 0, "input")
                return self._step_in(name, x, kept, lambda: func(*args, **kwargs))
        return func(*args, **kwargs)

    def _step_in(
        self, name: str, x: Tensor, kept: tuple[Bools, ...], run: Callable[[], Tensor]
    ) -> Tensor:
        raise NotImplementedError


class _Recording(_Layers):
    def __init__(self, model: nn.Module, mask: Mask) -> None:
        super().__init__(model, mask)
        self.calls: list[tuple[Tensor, Tensor]] = []
        """What each layer read, and what it put out."""
        self._rng = np.random.default_rng(0)

    def _step_in(
        self, name: str, x: Tensor, kept: tuple[Bools, ...], run: Callable[[], Tensor]
    ) -> Tensor:
        output = run()
        if name in PRODUCTS:  # Mostly above zero, where no activation is flat.
            output.copy_(torch.from_numpy(self._rng.random(output.shape, np.float32) * 2 - 0.5))
        self.calls.append((x.clone(), output.clone()))
        return output


class _Replay(_Layers):
    def __init__(self, model: nn.Module, mask: Mask, calls: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__(model, mask)
        self._calls, self.separable = calls, True

    def _step_in(
        self, name: str, x: Tensor, kept: tuple[Bools, ...], run: Callable[[], Tensor]
    ) -> Tensor:
        read, made = self._calls.pop(0)
        if name in PRODUCTS:
            axis, outputs = x.ndim - len(kept) + 1, kept[0]
            inputs = kept[1] if len(kept[1]) == x.shape[axis] else outputs  # Or it is depthwise.
        else:
            axis = 1 if name == "group_norm" else x.ndim - 1
            if read.shape == x.shape:
                return run()
            # With no weights to say which units a norm keeps, they are those that are not silent.
            inputs = outputs = kept[0] if kept else x.movedim(axis, 0).flatten(1).any(1).numpy()
            self.separable &= _close(made, _along(run(), axis, outputs))
        _require_close([read], [_along(x, axis, inputs)])
        return _padded(made, (outputs,), axis)


def _check_hooks(probe: nn.Module, x: Tensor, mask: Mask) -> None:
    """Hooks must do to a narrow gradient what they do to its part of a whole one."""
    small, whole = in_mode(shrink(probe, mask), True), copy_model(probe)
    with same_draws(), torch.enable_grad():
        torch.stack(heads_of(copy_model(small), x)).sum().backward()
    for name, narrow in small.named_parameters():
        if any(gradient_hooks(narrow)):
            kept, wide = mask.kept[name], whole.get_parameter(name)
            wide.detach().copy_(_padded(narrow.detach(), kept))
            with same_draws():
                gradient = torch.randn_like(narrow)
            expected = [cut(each, kept) for each in _hooked(wide, _padded(gradient, kept).clone())]
            _require_close(_hooked(narrow, gradient), expected)


def _hooked(parameter: Tensor, gradient: Tensor) -> list[Tensor]:
    """Return the gradient and the parameter as its hooks leave them."""
    with probing(), torch.enable_grad():
        (parameter * gradient).sum().backward()
    return [each.detach() for each in (parameter.grad, parameter) if each is not None]
