"""The PyTorch functions that can be stacked, and the step that each becomes.

A rule takes the call, then the function's own arguments: a `Value` for each activation, and a name
for each tensor of the model's state. It raises for any use that it cannot take.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dtfl_flower.training.stacked import layers, norms, recurrence
from dtfl_flower.training.stacked.program import Step, Value


class Unstackable(Exception):
    pass


def require(condition: object) -> None:
    if not condition:
        raise Unstackable


@dataclass(frozen=True)
class Call:
    name: str
    """Of the function, without the mark of working in place."""
    result: Tensor
    counter: str | None
    """The tensor that was counted up just before, as a BatchNorm layer does."""

    @property
    def function(self) -> Callable[..., Tensor]:
        found: Callable[..., Tensor] = getattr(functional, self.name, None) or getattr(
            Tensor, self.name
        )
        return found


def _plain(function: Callable[..., Tensor], x: Value, *arguments: Any, **keywords: Any) -> Step:
    return Step(layers.plain, (x,), (), {"function": function, "arguments": arguments, **keywords})


def _from_end(x: Value, dim: int) -> int:
    """Count an axis from the end, where stacking does not move it. It may not be the examples'."""
    require(dim := dim % (len(x.shape) + 1))
    return dim - len(x.shape) - 1


def _in_2d(setting: Any, x: Value, fill: int) -> Any:
    """A sequence is an image of one row."""
    require(len(x.shape) in (2, 3))
    if len(x.shape) == 3 or isinstance(setting, str):
        return setting
    return (fill, setting) if isinstance(setting, int) else (fill, *setting)


def _elementwise(
    call: Call, x: Value, *arguments: Any, inplace: bool = False, **named: Any
) -> Step:
    return _plain(call.function, x, *arguments, **named)


def _arithmetic(call: Call, x: Value | str, other: Value | str | float) -> Step:
    if isinstance(x, str) and call.name in ("add", "mul"):
        x, other = other, x  # type: ignore[assignment]
    if not isinstance(x, Value):
        raise Unstackable
    require(len(x.shape) + 1 == call.result.ndim)
    if isinstance(other, Value):
        require(len(other.shape) == len(x.shape))
        return Step(layers.plain, (x, other), (), {"function": call.function})
    if isinstance(other, str):
        return Step(layers.with_stored, (x,), (other,), {"function": call.function})
    return _plain(call.function, x, other)


def _cast(call: Call, x: Value, *_: Any, **__: Any) -> Step:
    return _plain(Tensor.to, x, call.result.dtype)


def _reshape(call: Call, x: Value, *_: Any, **__: Any) -> Step | Value:
    shape = tuple(call.result.shape[1:])
    return x if shape == x.shape else Step(layers.reshape, (x,), (), {"shape": shape})


def _transpose(call: Call, x: Value, dim0: int, dim1: int) -> Step:
    return _plain(Tensor.transpose, x, _from_end(x, dim0), _from_end(x, dim1))


def _permute(call: Call, x: Value, *dims: Any) -> Step:
    _, *rest = dims if len(dims) > 1 else dims[0]
    return _plain(Tensor.permute, x, 0, 1, *(_from_end(x, dim) for dim in rest))


def _index(call: Call, x: Value, index: tuple[Any, ...]) -> Step:
    require(all(each in (None, ...) or type(each) in (int, slice) for each in index))
    require(index[0] == slice(None) or (index[0] is ... and len(index) <= len(x.shape) + 1))
    return _plain(Tensor.__getitem__, x, (slice(None), *index))


def _reduce(call: Call, x: Value, dim: Any, keepdim: bool = False) -> Step:
    require(dims := [_from_end(x, each) for each in ([dim] if isinstance(dim, int) else dim)])
    options = {"function": call.function, "dims": dims, "keepdim": keepdim}
    return Step(layers.reduce, (x,), (), options)


def _softmax(call: Call, x: Value, dim: int, _stacklevel: int = 0, dtype: Any = None) -> Step:
    return _plain(call.function, x, _from_end(x, dim), dtype=dtype)


def _concatenate(call: Call, parts: list[Value], dim: int) -> Step:
    return Step(layers.concatenate, tuple(parts), (), {"dim": _from_end(parts[0], dim)})


def _dropout(call: Call, x: Value, p: float, training: bool, inplace: bool) -> Step | Value:
    if not (training and p):
        return x
    require(call.name == "dropout" and p < 1)
    return Step(layers.dropout, (x,), (), {"dropped": p})


def _dense(call: Call, x: Value, weight: str, bias: str | None = None) -> Step:
    require(x.shape and len(x.shape) + 1 == call.result.ndim)
    return Step(layers.dense, (x,), (weight, bias))


def _embedding(call: Call, ids: Value, weight: str, padding_idx: int | None, **named: Any) -> Step:
    require(named["max_norm"] is None and not named["scale_grad_by_freq"])
    return Step(layers.embedding, (ids,), (weight,), {"padding_idx": padding_idx})


def _has_its_axes(call: Call, x: Value) -> None:
    """With one axis fewer, PyTorch would take the examples for channels."""
    require(len(x.shape) == 1 + int(call.name[-2]))


def _convolution(
    call: Call,
    x: Value,
    weight: str,
    bias: str | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Step:
    _has_its_axes(call, x)
    geometry = _in_2d(stride, x, 1), _in_2d(padding, x, 0), _in_2d(dilation, x, 1)
    return Step(layers.convolution, (x,), (weight, bias), {"geometry": geometry, "groups": groups})


def _pool(call: Call, x: Value, function: Callable[..., Tensor], *arguments: Any) -> Step:
    _has_its_axes(call, x)
    return Step(layers.pool, (x,), (), {"function": function, "arguments": arguments})


def _window(x: Value, size: Any, stride: Any, padding: Any) -> tuple[Any, ...]:
    return _in_2d(size, x, 1), _in_2d(stride or size, x, 1), _in_2d(padding, x, 0)


def _max_pool(
    call: Call,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Step:
    window = _window(x, kernel_size, stride, padding)
    return _pool(call, x, functional.max_pool2d, *window, _in_2d(dilation, x, 1), ceil_mode)


def _mean_pool(
    call: Call, x: Value, kernel_size: Any, stride: Any = None, padding: Any = 0, *rest: Any
) -> Step:
    return _pool(call, x, functional.avg_pool2d, *_window(x, kernel_size, stride, padding), *rest)


def _adaptive_pool(call: Call, x: Value, output_size: Any, return_indices: bool = False) -> Step:
    if "avg" in call.name and call.result[0, 0].numel() == 1:
        _has_its_axes(call, x)
        return _reduce(replace(call, name="mean"), x, range(2, call.result.ndim), keepdim=True)
    function = getattr(functional, call.name.replace("1d", "2d"))
    return _pool(call, x, function, (1, *call.result.shape[2:])[-2:])


def _layer_norm(
    call: Call, x: Value, shape: Any, weight: str | None, bias: str | None, eps: float
) -> Step:
    require(len(shape) <= len(x.shape))
    return Step(norms.layer_norm, (x,), (weight, bias), {"shape": shape, "eps": eps})


def _group_norm(
    call: Call, x: Value, groups: int, weight: str | None, bias: str | None, eps: float
) -> Step:
    require(len(x.shape) <= 3)
    return Step(norms.group_norm, (x,), (weight, bias), {"groups": groups, "eps": eps})


def _batch_norm(
    call: Call,
    x: Value,
    mean: str | None,
    variance: str | None,
    weight: str | None,
    bias: str | None,
    **options: Any,
) -> Step:
    # Only PyTorch's own layers, which count, use running statistics on a single example.
    require(len(x.shape) <= 3 and bool(call.counter) == bool(mean and options["training"]))
    return Step(norms.batch_norm, (x,), (weight, bias, mean, variance, call.counter), options)


def _gru(call: Call, x: Value, first: Value | None, weights: list[str], *options: Any) -> Step:
    has_biases, depth, _, _, is_bidirectional, batch_first = options
    require(first is None and has_biases and depth == 1 and batch_first and not is_bidirectional)
    return Step(recurrence.gru, (x,), tuple(weights))


_NAMES: dict[Callable[..., Step | Value], str] = {
    _elementwise: "relu relu6 leaky_relu elu selu celu gelu silu mish softplus tanh sigmoid "
    "hardtanh hardsigmoid hardswish abs neg exp square clamp",
    _arithmetic: "add sub mul div __rsub__",
    _cast: "to float long",
    _reshape: "view reshape flatten unflatten squeeze unsqueeze contiguous clone",
    _transpose: "transpose",
    _permute: "permute",
    _index: "__getitem__",
    _reduce: "mean sum amax",
    _softmax: "softmax log_softmax",
    _concatenate: "cat",
    _dropout: "dropout dropout1d dropout2d",
    _dense: "linear",
    _embedding: "embedding",
    _gru: "gru",
    _convolution: "conv1d conv2d",
    _max_pool: "max_pool1d max_pool2d",
    _mean_pool: "avg_pool1d avg_pool2d",
    _adaptive_pool: "adaptive_avg_pool1d adaptive_avg_pool2d "
    "adaptive_max_pool1d adaptive_max_pool2d",
    _layer_norm: "layer_norm",
    _group_norm: "group_norm",
    _batch_norm: "batch_norm",
}
RULES = {
    getattr(home, spelling): (name, rule)
    for rule, names in _NAMES.items()
    for name in names.split()
    for spelling in ((name, f"{name}_") if rule in (_elementwise, _arithmetic) else (name,))
    for home in (torch, functional, Tensor)
    if hasattr(home, spelling)
}
