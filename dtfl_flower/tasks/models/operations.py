"""Counts the multiply-adds of one example's forward pass, as PyTorch's kernels are asked for them.

There, each way to write a product, be it a layer, a function, `@` or `einsum`, is one of a few.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from dtfl_flower.tasks.models.calling import tensors_in

KERNEL_EFFORT = 30_000
FIRST_FACTOR = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), 1),
}
"""Products of two matrices, and where those stand among the arguments."""


class KernelWatcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports the compiler, which takes seconds.


def kernel_name(kernel: Any) -> str:
    return str(kernel.overloadpacket.__name__).rstrip("_")


class Operations(KernelWatcher):
    """Counts what runs inside it, for a batch of `batch_size`."""

    def __init__(self, model: nn.Module, batch_size: int) -> None:
        super().__init__()
        self.uses: defaultdict[Tensor, float] = defaultdict(float)
        """How often each element of a weight is multiplied."""
        self.others = 0.0
        """Multiply-adds with no stored weight, such as attention's, or a parametrised layer's."""
        self.all_products: defaultdict[Tensor | None, float] = defaultdict(float)
        self.with_gradient: defaultdict[Tensor | None, float] = defaultdict(float)
        """Multiply-adds by weight, or None: all, and those that autograd would go back through."""
        self.last_weight: Tensor | None = None
        self.effort = 0
        """The elements of all results, and `KERNEL_EFFORT` for each kernel."""
        self._batch_size = batch_size
        self._weights: defaultdict[int, dict[Tensor, Tensor]] = defaultdict(dict)
        """By their memory: the weights, and copies of them, each with the weight that it is."""
        for parameter in model.parameters():
            self._weights[parameter.untyped_storage().data_ptr()][parameter] = parameter

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.effort += KERNEL_EFFORT + sum(each.numel() for each in tensors_in(result))
        if kernel_name(func) == "_to_copy":  # Autocast multiplies by copies of the weights.
            for original in list(self._weights_behind(args[0])):
                self._weights[result.untyped_storage().data_ptr()][result] = original
        for count, *factors in _products(kernel_name(func), args, result):
            weights = (weight for factor in factors for weight in self._weights_behind(factor))
            if (weight := next(weights, None)) is None:
                self.others += count / self._batch_size
            else:
                self.uses[weight] += count / self._batch_size / weight.numel()
                self.last_weight = weight
            self.all_products[weight] += count
            self.with_gradient[weight] += count * any(map(_needs_gradient, tensors_in(args)))
        return result

    def backward_share(self, weight: Tensor | None) -> float:
        """Of the products with this weight or with none, in a pass that autograd has watched."""
        total = self.all_products[weight]
        return self.with_gradient[weight] / total if total else 1.0

    def _weights_behind(self, view: Tensor) -> Iterator[Tensor]:
        if not view.is_sparse and not view.is_sparse_csr:
            for held, weight in self._weights.get(view.untyped_storage().data_ptr(), {}).items():
                if 0 <= view.storage_offset() - held.storage_offset() < held.numel():
                    yield weight


def _needs_gradient(argument: Tensor) -> bool:
    """A bias is added after the product, so its gradient does not go through that."""
    return argument.requires_grad and not (argument.is_leaf and argument.ndim == 1)


def _products(kernel: str, args: Any, result: Any) -> Iterator[tuple[Any, ...]]:
    """Yield each product's multiply-adds, followed by the factors that may be weights."""
    if kernel in FIRST_FACTOR:
        left, right = args[FIRST_FACTOR[kernel] :][:2]
        yield left.numel() * (right.shape[-1] if right.ndim > 1 else 1), right, left
    elif kernel in ("convolution", "_convolution"):
        x, weight, transposed = args[0], args[1], args[6]
        yield (x if transposed else result).numel() * math.prod(weight.shape[1:]), weight
    elif kernel == "mkldnn_rnn_layer":
        for weight in args[1:3]:
            yield math.prod(args[0].shape[:-1]) * weight.numel(), weight
    elif kernel.startswith("_scaled_dot_product"):
        yield ((args[0].numel() + result[0].numel()) * args[1].shape[-2],)
    elif kernel == "_trilinear":
        yield len(args[0]) * args[1].numel(), args[1]
    elif kernel in ("_cdist_forward", "_euclidean_dist"):
        yield result.numel() * args[0].shape[-1], args[1]
