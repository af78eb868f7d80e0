"""Follows each layer's units through a forward pass, to propose which must be pruned together.

Each index of a weight's axis has a label, and a value carries labels along one of its axes.
Labels that meet are tied. Those that go where they cannot be followed are tied to `WHOLE`.
Where a rule here is too hopeful, `sub_model_check` finds out.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dtfl_flower.tasks.models.calling import CONVOLUTIONS, tensors_in
from dtfl_flower.tasks.models.shrinking import EMBEDDINGS, NORMS
from dtfl_flower.tasks.models.state import tensors_of
from twins.base.arrays import Ints

WHOLE = 0
SHRINKABLE = (nn.Linear, *CONVOLUTIONS, *NORMS, *EMBEDDINGS, nn.RNNBase)

PRODUCTS = {"linear", "conv1d", "conv2d", "conv3d"}
"""These sets hold the names of PyTorch's functions and methods, less any underscores."""
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
SPLITS = {"chunk", "split", "split_with_sizes", "tensor_split"}
MOVES = {
    *("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT"),
    *("cat", "concat", "concatenate", "hstack", "stack", "expand", "repeat", "tile", "flip"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("getitem", "select", "narrow", "unbind", "repeat_interleave", *SPLITS),
}
REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "std", "var", "logsumexp", "median"}
MIXES = {"multi_head_attention_forward", "scaled_dot_product_attention", "channel_shuffle"}
ONLY_THE_TYPE = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}


class Mark(NamedTuple):
    axis: int
    labels: Ints


class _LostError(Exception):
    """The labels cannot be followed through an operation."""


def name_of(function: Callable[..., Any]) -> str:
    asked = getattr(function, "__self__", function) if function.__name__ == "__get__" else function
    return asked.__name__.strip("_")


def argument(args: Any, kwargs: Any, position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)


class UnitTracer(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        self.axes: dict[tuple[Tensor, int], Ints] = {}
        """The labels of each axis of a parameter or buffer that a pass has reached."""
        self.sources: dict[nn.Module, Ints] = {}
        """The labels that each layer puts out."""
        self.layer_norms: list[Ints] = []
        self.group_norms: list[tuple[Ints, int, bool]] = []
        """Of each: the labels of its channels, its number of groups, and whether it has weights."""
        self._ties: list[tuple[Ints, Ints]] = []
        self._count, self._lost = WHOLE + 1, set[Tensor]()
        self._marks: Any = WeakIdKeyDictionary()
        stored = set(tensors_of(model).values())
        self._owners = {
            tensor: layer
            for layer in model.modules()
            if isinstance(layer, SHRINKABLE) and not getattr(layer, "proj_size", 0)
            for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
            if tensor in stored
        }

    def keep_whole(self, tensors: Any) -> None:
        for tensor in tensors_in(tensors):
            if tensor in self._owners:
                self._lost.add(tensor)
            elif mark := self._marks.get(tensor):
                self._tie(mark.labels, WHOLE)

    def units(self) -> Ints:
        """Return for each label the lowest one that it is tied to."""
        for (tensor, _), labels in self.axes.items():
            if tensor in self._lost:
                self._tie(labels, WHOLE)
        lowest = np.arange(self._count)
        left, right = np.concatenate([np.zeros((2, 0), int), *self._ties], 1)
        while (differ := lowest[left] != lowest[right]).any():
            ends = np.sort([lowest[left[differ]], lowest[right[differ]]], 0)
            np.minimum.at(lowest, ends[1], ends[0])
            while (lowest != lowest[lowest]).any():
                lowest = lowest[lowest]
        return lowest

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name, given = name_of(func), list(tensors_in([args, kwargs]))
        outputs = list(tensors_in(args[0] if name == "setitem" else result))
        if name in ("to", "type_as", "expand_as"):
            given = given[:1]
        followed = any(tensor in self._owners or tensor in self._marks for tensor in given)
        if outputs and followed and name not in ONLY_THE_TYPE:
            try:
                marks = self._follow(name, func, args, kwargs, given, outputs)
            except (_LostError, RuntimeError, TypeError, ValueError, IndexError, AttributeError):
                self.keep_whole(given)
                marks = []
            for output, mark in zip(outputs, marks, strict=False):
                if mark and len(mark.labels) > 1 and mark.labels.any():
                    self._marks[output] = mark
        return result

    def _follow(
        self, name: str, func: Any, args: Any, kwargs: Any, given: list[Tensor], made: list[Tensor]
    ) -> Sequence[Mark | None]:
        if name in PRODUCTS:
            return [self._product(name, args, kwargs, made[0])]
        if name in ("batch_norm", "layer_norm", "group_norm"):
            return [self._norm(name, args, kwargs, given)]
        if name in ("embedding", "embedding_bag"):
            return [self._source(given[1], 1, made[0].ndim - 1)]
        if name in RECURRENT:
            return self._recurrent(given, made)
        if name in MIXES or any(tensor in self._owners for tensor in given):
            raise _LostError
        if name in MOVES:
            return self._moved(name, func, args, kwargs)
        if name in REDUCTIONS and len(given) == 1:
            return [self._reduced(given[0], argument(args, kwargs, 1, "dim"), made[0])] * 2
        if name in ("matmul", "mm", "bmm", "einsum"):
            return [self._contracted(args[0] if name == "einsum" else None, given, made[0])]
        if name in ("pack_padded_sequence", "pad_packed_sequence", "index_select", "gather"):
            given = given[:1]  # The others say which examples or steps.
        return [self._elementwise(given, made[0])]

    def _tie(self, labels: Ints, others: Ints | int) -> None:
        self._ties.append((labels, np.broadcast_to(others, labels.shape)))

    def _axis(self, tensor: Tensor, axis: int) -> Ints:
        if tensor not in self._owners:
            raise _LostError
        if (tensor, axis) not in self.axes:
            self.axes[tensor, axis] = self._count + np.arange(tensor.shape[axis])
            self._count += tensor.shape[axis]
        return self.axes[tensor, axis]

    def _along(self, x: Tensor, axis: int) -> Ints:
        """Return the labels on an axis that is being read. Any others are lost in the reading."""
        mark = self._marks.get(x)
        if mark and mark.axis == axis % x.ndim:
            return np.asarray(mark.labels)
        self.keep_whole(x)
        return np.full(x.shape[axis], WHOLE)

    def _source(self, weight: Tensor, own_axis: int, output_axis: int) -> Mark:
        labels = self._axis(weight, own_axis)
        self.sources[self._owners[weight]] = labels
        return Mark(output_axis, labels)

    def _product(self, name: str, args: Any, kwargs: Any, output: Tensor) -> Mark:
        x, weight, bias = (
            argument(args, kwargs, *at) for at in enumerate(("input", "weight", "bias"))
        )
        axis = x.ndim - weight.ndim + 1
        inputs, groups = self._along(x, axis), x.shape[axis] // weight.shape[1]
        if groups == 1:
            self._tie(self._axis(weight, 1), inputs)
            mark = self._source(weight, 0, axis)
        elif groups == len(inputs) == len(weight):
            mark = Mark(axis, self._axis(weight, 0))
            self._tie(mark.labels, inputs)
        else:  # Losing channels would move others into the wrong group.
            raise _LostError
        if bias is not None:
            self._tie(self._axis(bias, 0), mark.labels)
        return mark

    def _norm(self, name: str, args: Any, kwargs: Any, given: list[Tensor]) -> Mark:
        x, *own = given
        if any(tensor.ndim != 1 for tensor in own) or (name == "layer_norm" and not own):
            raise _LostError
        axis = x.ndim - 1 if name == "layer_norm" else 1
        labels = self._along(x, axis)
        for tensor in own:
            self._tie(self._axis(tensor, 0), labels)
        if name == "layer_norm":
            self.layer_norms.append(labels)
        elif name == "group_norm":
            self.group_norms.append((labels, argument(args, kwargs, 1, "num_groups"), bool(own)))
        return Mark(axis, labels)

    def _recurrent(self, given: list[Tensor], made: list[Tensor]) -> list[Mark]:
        """A recurrent unit is the same place in each gate, direction and stacked layer."""
        first, *others = (tensor for tensor in given if tensor in self._owners)
        layer: Any = self._owners[first]
        if first is not layer.weight_ih_l0 or len(others) + 1 != sum(map(len, layer.all_weights)):
            raise _LostError
        units = self._source(others[0], 1, 0).labels
        inputs = self._along(given[0], -1)
        for name, weight in layer.named_parameters():
            for axis, length in enumerate(weight.shape):
                reads_input = axis == 1 and name.startswith("weight_ih_l0")
                self._tie(
                    self._axis(weight, axis), inputs if reads_input else np.resize(units, length)
                )
        for state in given[1:]:  # One that is made in `forward` may follow the layer's size.
            if state in self._marks:
                self._tie(self._along(state, -1), units)
        return [Mark(each.ndim - 1, np.resize(units, each.shape[-1])) for each in made]

    def _moved(self, name: str, func: Any, args: Any, kwargs: Any) -> list[Mark]:
        """Move the labels themselves as the values were moved."""
        held, *rest = args
        values = [held] if isinstance(held, Tensor) else list(held)
        if any(tensor in self._marks for tensor in tensors_in([rest, kwargs])):
            raise _LostError
        spread = [self._spread(value) for value in values]
        func = Tensor.reshape if name == "view" else func
        moved = func(spread[0] if isinstance(held, Tensor) else spread, *rest, **kwargs)
        before = [self._marks[value] for value in values if value in self._marks]
        free_axis = _free_axis(name, rest, kwargs, before[0].axis, values[0].ndim)
        marks = [self._gathered(each.numpy(), free_axis) for each in tensors_in(moved)]
        came = np.concatenate([mark.labels for mark in before])
        if free_axis is None and not all(np.isin(came, mark.labels).all() for mark in marks):
            if name not in SPLITS:  # It picks some units by their place.
                raise _LostError
            for mark in marks[1:]:  # Equal parts stay equal if they lose the same places.
                self._tie(mark.labels, marks[0].labels)
        return marks

    def _spread(self, value: Tensor) -> Tensor:
        axis, labels = self._marks.get(value) or (value.ndim - 1, np.array([WHOLE]))
        column = torch.from_numpy(labels.astype(np.int32))
        return column.view(-1, *[1] * (value.ndim - axis - 1)).expand(value.shape)

    def _gathered(self, labels: Ints, free_axis: int | None) -> Mark:
        """Undo `_spread`. Labels that lie over several axes are tied along all but the free one."""
        for axis in range(labels.ndim):
            first = labels[(slice(None),) * axis + (slice(1),)]
            if not labels.strides[axis] or (labels == first).all():
                labels = first
        varying = np.flatnonzero(np.array(labels.shape) > 1).tolist()
        if len(varying) > 1 and free_axis in varying:
            rows = np.moveaxis(labels, free_axis, -1).reshape(-1, labels.shape[free_axis])
            self._tie(rows.ravel(), np.tile(rows[0], len(rows)))
            return Mark(free_axis, rows[0])
        if len(varying) != 1:
            raise _LostError
        return Mark(varying[0], labels.ravel())

    def _reduced(self, x: Tensor, dim: Any, output: Tensor) -> Mark:
        axis, labels = self._marks[x]
        gone = np.array(range(x.ndim) if dim is None else dim, ndmin=1) % x.ndim
        if axis in gone:
            raise _LostError
        return Mark(axis if output.ndim == x.ndim else axis - int((gone < axis).sum()), labels)

    def _contracted(self, equation: str | None, given: list[Tensor], output: Tensor) -> Mark:
        """Only the units of one factor, on an axis that no other has, come through a product."""
        (x,) = (tensor for tensor in given if tensor in self._marks)
        axis, labels = self._marks[x]
        if equation:
            terms, kept = equation.replace(" ", "").split("->")
            letter = terms.split(",")[[each is x for each in given].index(True)][axis]
            if "." in equation or terms.count(letter) > 1:
                raise _LostError
            return Mark(kept.index(letter), labels)
        from_the_end = 1 if x is given[1] else 2
        if axis != x.ndim - from_the_end or given[0] is given[1] or given[1].ndim < 2:
            raise _LostError
        return Mark(output.ndim - from_the_end, labels)

    def _elementwise(self, given: list[Tensor], output: Tensor) -> Mark:
        """Take any other operation to keep the units apart, as activations and pooling do."""
        marks = [(x.ndim, self._marks[x]) for x in given if x in self._marks]
        (from_the_end,) = {ndim - mark.axis for ndim, mark in marks}
        labels = marks[0][1].labels
        fixed = [x for x in given if isinstance(x, nn.Parameter) and len(labels) in x.shape]
        if fixed or output.shape[-from_the_end] != len(labels):
            raise _LostError
        for x in given:
            spans = x.ndim >= from_the_end and x.shape[-from_the_end] > 1
            if spans and (own := self._along(x, -from_the_end)) is not labels:
                self._tie(labels, own)
        return Mark(output.ndim - from_the_end, labels)


def _free_axis(name: str, rest: list[Any], kwargs: Any, axis: int, ndim: int) -> int | None:
    """Return the result's axis whose length follows that of the input's `axis`, if it is plain."""
    if name == "stack":
        return axis + int((argument(rest, kwargs, 0, "dim") or 0) % (ndim + 1) <= axis)
    if name in ("view", "reshape") and rest:
        shape = list(rest[0] if isinstance(rest[0], Sequence) else rest)
        return shape.index(-1) if -1 in shape else None
    return None
