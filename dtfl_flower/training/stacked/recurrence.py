"""A GRU for many devices at once.

On small states, time goes into starting operations and not into their arithmetic. So each position
takes few of them, and the backward pass is written out."""

from typing import Any

import torch
from torch import Tensor

from dtfl_flower.training.stacked.layers import dense
from dtfl_flower.training.stacked.stack import Stack


def gru(stack: Stack, x: Tensor, w_in: str, w_state: str, b_in: str, b_state: str) -> Tensor:
    """One layer, from a first state of zeros. `x` is [device, example, position, feature]."""
    from_inputs = dense(stack, x.transpose(1, 2), w_in, b_in)
    states: Tensor = _Gru.apply(from_inputs, stack.watched(w_state), stack.watched(b_state))
    return states.transpose(1, 2)


class _Gru(torch.autograd.Function):
    """Tensors are [device, position, example, ...]. The gates are reset, update and new."""

    @staticmethod
    def forward(ctx: Any, from_inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        (devices, length, examples, _), size = from_inputs.shape, weight.shape[2]
        states = from_inputs.new_empty(devices, length + 1, examples, size)
        both, new = (states.new_empty(devices, length, examples, n * size) for n in (2, 1))
        turned, bias, state = weight.mT.contiguous(), bias[:, None], states[:, 0].zero_()
        inputs = from_inputs.split([2 * size, size], 3)
        columns, recalled = (*inputs, both, *both.chunk(2, 3), new, states[:, 1:]), []
        for to_both, to_new, gates, reset, update, fresh, following in _by_position(*columns):
            from_state, own = torch.baddbmm(bias, state, turned).split_with_sizes(
                [2 * size, size], 2
            )
            torch.add(to_both, from_state, out=gates).sigmoid_()
            torch.addcmul(to_new, reset, own, out=fresh).tanh_()
            state = torch.lerp(fresh, state, update, out=following)
            recalled.append(own)
        ctx.save_for_backward(weight, states, both, new, torch.stack(recalled, 1))
        return states[:, 1:]

    @staticmethod
    def backward(ctx: Any, at_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weight, states, both, new, recalled = ctx.saved_tensors
        (reset, update), before = both.chunk(2, 3), states[:, :-1]
        # How each state changes with what the state before it adds to each gate.
        gates = new.new_empty(*new.shape[:3], 3, new.shape[3])
        by_new = torch.ops.aten.tanh_backward(1 - update, new)
        torch.ops.aten.sigmoid_backward(by_new * recalled, reset, grad_input=gates[..., 0, :])
        torch.ops.aten.sigmoid_backward(before - new, update, grad_input=gates[..., 1, :])
        torch.mul(by_new, reset, out=gates[..., 2, :])
        totals, flat = at_states.clone(memory_format=torch.contiguous_format), gates.flatten(3)
        columns = totals[:, 1:], totals[:, :-1], gates[:, 1:], flat[:, 1:], update[:, 1:]
        for total, earlier, own, own_flat, kept in reversed(_by_position(*columns)):
            own.mul_(total.unsqueeze(2))
            earlier.addcmul_(total, kept).add_(own_flat.bmm(weight))
        gates[:, 0].mul_(totals[:, 0].unsqueeze(2))
        rows = flat.flatten(1, 2)
        at_weight, at_bias = rows.mT.bmm(before.flatten(1, 2)), rows.sum(1)
        torch.mul(totals, by_new, out=gates[..., 2, :])  # The input is not behind the reset gate.
        return flat, at_weight, at_bias


def _by_position(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.unbind(1) for tensor in tensors), strict=True))
