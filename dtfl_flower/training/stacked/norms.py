"""Normalising layers for many devices at once."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from dtfl_flower.training.stacked.layers import aligned, apart, side_by_side
from dtfl_flower.training.stacked.stack import Stack
from twins.base.arrays import Shape


def layer_norm(
    stack: Stack, x: Tensor, weight: str | None, bias: str | None, shape: Shape, eps: float
) -> Tensor:
    y = functional.layer_norm(x, shape, eps=eps)
    y = y * aligned(stack.watched(weight), x) if weight else y
    return y + aligned(stack.watched(bias), x) if bias else y


def group_norm(
    stack: Stack, x: Tensor, weight: str | None, bias: str | None, groups: int, eps: float
) -> Tensor:
    scale, shift = (stack.watched(name).flatten() if name else None for name in (weight, bias))
    # With channels last, PyTorch finds the variance less exactly.
    images = side_by_side(x).contiguous()
    return apart(functional.group_norm(images, groups * len(x), scale, shift, eps), x)


def batch_norm(
    stack: Stack,
    x: Tensor,
    weight: str | None,
    bias: str | None,
    mean: str | None,
    variance: str | None,
    counter: str | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """A device that has one example uses its running statistics, and leaves them as they are."""
    scale, shift = (stack.watched(name).flatten() if name else None for name in (weight, bias))
    means, variances = (stack.stored(name).view(-1) if name else None for name in (mean, variance))
    images = side_by_side(x)
    if counter:
        stack.stored(counter).add_(torch.from_numpy(stack.counts > 1).to(x.device))
    if not training or stack.counts.min() == len(images) > 1:
        y = functional.batch_norm(images, means, variances, scale, shift, training, momentum, eps)
        return apart(y, x)

    counts = torch.from_numpy(stack.counts.repeat(x.shape[2])).to(x.device)
    values = counts * math.prod(x.shape[3:])
    shares = (torch.arange(len(images), device=x.device)[:, None] < counts) / values
    centre = (images.sum((2, 3)) * shares).sum(0)
    if means is not None:
        centre = centre.where(counts > 1, means)
    centred = images - centre[:, None, None]
    spread = ((centred * centred).sum((2, 3)) * shares).sum(0)
    if means is not None and variances is not None:
        spread = spread.where(counts > 1, variances)
        unbiased = (spread.detach() * values / (values - 1)).where(counts > 1, variances)
        means.lerp_(centre.detach(), momentum)
        variances.lerp_(unbiased, momentum)
    gain = (spread + eps).rsqrt()
    y = centred * (gain if scale is None else gain * scale)[:, None, None]
    return apart(y if shift is None else y + shift[:, None, None], x)
