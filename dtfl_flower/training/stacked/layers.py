"""Layers for many devices at once. Every tensor that they pass on is [device, example, ...]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dtfl_flower.training.stacked.stack import Stack
from twins.base.arrays import Shape

Function = Callable[..., Tensor]


def side_by_side(x: Tensor) -> Tensor:
    """Return [example, device x channel, height, width], with channels last in memory.

    What `apart` returns is already stored so, and costs no copy."""
    while x.ndim < 5:
        x = x.unsqueeze(3)
    return x.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)


def apart(images: Tensor, like: Tensor) -> Tensor:
    sides = images.shape[7 - like.ndim :]
    return images.view(len(images), len(like), -1, *sides).transpose(0, 1)


def aligned(weight: Tensor, x: Tensor) -> Tensor:
    """Let each device's weight broadcast against the last axes of its own examples."""
    return weight.view(len(weight), *[1] * (x.ndim - weight.ndim), *weight.shape[1:])


def plain(
    stack: Stack, *inputs: Tensor, function: Function, arguments: Any = (), **keywords: Any
) -> Tensor:
    """For a function of single values, or of axes that are counted from the end."""
    return function(*inputs, *arguments, **keywords)


def unchanged(stack: Stack, x: Tensor) -> Tensor:
    return x


def with_stored(stack: Stack, x: Tensor, name: str, function: Function) -> Tensor:
    return function(x, aligned(stack.watched(name), x))


def reshape(stack: Stack, x: Tensor, shape: Shape) -> Tensor:
    return x.reshape(*x.shape[:2], *shape)


def reduce(stack: Stack, x: Tensor, function: Function, dims: list[int], keepdim: bool) -> Tensor:
    """It takes the axes in their order in memory, so that the gradient is stored as `x` is."""
    order = sorted(range(x.ndim), key=x.stride, reverse=True)
    places = [order.index(axis) for axis in range(x.ndim)]
    y = function(x.permute(order), [places[dim] for dim in dims], True).permute(places)
    return y if keepdim else y.squeeze(dims)


def concatenate(stack: Stack, *parts: Tensor, dim: int) -> Tensor:
    return torch.cat(parts, dim)


def dense(stack: Stack, x: Tensor, weight: str, bias: str | None) -> Tensor:
    rows = x if x.ndim == 3 else x.flatten(1, -2)
    y = (
        rows @ stack.shared[weight].mT
        if weight in stack.shared
        else rows.bmm(stack.stored(weight).mT)
    )
    if bias:
        y.add_(stack.stored(bias).unsqueeze(1))
        stack.derive(bias, y, lambda at_output: at_output.sum(1))
    stack.derive(weight, y, lambda at_output: partial(_add_product, rows.detach(), at_output))
    return y if x.ndim == 3 else y.unflatten(1, x.shape[1:-1])


def _add_product(rows: Tensor, at_output: Tensor, target: Tensor, factor: float) -> None:
    target.mT.baddbmm_(rows.mT, at_output, alpha=factor)


def embedding(stack: Stack, ids: Tensor, weight: str, padding_idx: int | None) -> Tensor:
    table, rows = stack.stored(weight), ids.flatten(1).long()
    devices = torch.arange(len(ids), device=ids.device)[:, None]
    y = table[devices, rows]

    def add_rows(at_output: Tensor, target: Tensor, factor: float) -> None:
        if padding_idx is not None:
            at_output = at_output * (rows != padding_idx % table.shape[1])[..., None]
        if target.is_cuda:  # Each of the two sums in a fixed order on one processor only.
            target.index_put_((devices, rows), factor * at_output, accumulate=True)
        else:
            places = (rows + devices * table.shape[1]).flatten()
            target.flatten(0, 1).index_add_(0, places, at_output.flatten(0, 1), alpha=factor)

    stack.derive(weight, y, lambda at_output: partial(add_rows, at_output))
    return y.view(*ids.shape, -1)


def pool(stack: Stack, x: Tensor, function: Function, arguments: tuple[Any, ...]) -> Tensor:
    return apart(function(side_by_side(x), *arguments), x)


def convolution(
    stack: Stack,
    x: Tensor,
    weight: str,
    bias: str | None,
    geometry: tuple[Any, Any, Any],
    groups: int,
    pooling: tuple[Any, ...] = (),
) -> Tensor:
    """`geometry` is the stride, padding and dilation. `pooling` is for `max_pool2d`, after it."""
    if weight in stack.shared:
        return _shared_convolution(stack, x, weight, bias, geometry, groups, pooling)
    kernels = stack.watched(weight).flatten(0, 1)
    kernels = kernels if kernels.ndim == 4 else kernels.unsqueeze(2)
    biases = stack.watched(bias).flatten() if bias else None
    images, groups = side_by_side(x), groups * len(x)
    if not pooling:
        return apart(functional.conv2d(images, kernels, biases, *geometry, groups), x)
    y = functional.max_pool2d(functional.conv2d(images, kernels, None, *geometry, groups), *pooling)
    # The bias commutes with max-pooling, and costs far less on what that leaves.
    return apart(y if biases is None else y.add_(biases.view(-1, 1, 1)), x)


def _shared_convolution(
    stack: Stack,
    x: Tensor,
    weight: str,
    bias: str | None,
    geometry: tuple[Any, Any, Any],
    groups: int,
    pooling: tuple[Any, ...],
) -> Tensor:
    """With the same kernels for all, the devices' examples are one batch."""
    kernels, images = stack.shared[weight], x.flatten(0, 1)
    if x.ndim == 4:
        kernels, images = kernels.unsqueeze(2), images.unsqueeze(2)
    images = images.contiguous(memory_format=torch.channels_last)
    y = functional.conv2d(images, kernels, None, *geometry, groups)
    y = (functional.max_pool2d(y, *pooling) if pooling else y).unflatten(0, x.shape[:2])
    y = y + stack.watched(bias)[:, None, :, None, None] if bias else y
    return y.squeeze(3) if x.ndim == 4 else y


def dropout(stack: Stack, x: Tensor, dropped: float) -> Tensor:
    """Each device draws for its real examples alone, so that the others do not affect it."""
    draws = np.zeros(x.shape, np.float32)
    for own, rng, count in zip(draws, stack.rngs, stack.counts, strict=False):
        rng.random(dtype=np.float32, out=own[:count])
    return x * torch.from_numpy(draws).to(x.device).ge_(dropped).div_(1 - dropped)
