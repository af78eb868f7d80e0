"""Counts the multiply-adds of one example's forward pass."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dtfl_flower.learning.shrinking import CONVOLUTIONS

RECURRENT = (nn.RNNBase, nn.RNNCellBase)
COUNTED = (nn.Linear, nn.ConvTranspose1d, nn.ConvTranspose2d, *CONVOLUTIONS, *RECURRENT)
PRODUCTS = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.bmm, Tensor.__matmul__)


class Operations(TorchFunctionMode):
    """Runs `model` on the batch `example`, and holds what it counted."""

    def __init__(self, model: nn.Module, example: Tensor) -> None:
        self.uses: defaultdict[Tensor, float] = defaultdict(float)
        """How often each element of a weight is multiplied."""
        self.attention = 0.0
        """Multiply-adds outside any layer's weights: attention's scores and weighted sums."""
        self.last_layer: nn.Module | None = None
        self._batch = len(example)
        layers = [layer for layer in model.modules() if isinstance(layer, COUNTED)]
        hooks = [layer.register_forward_hook(self._count_layer) for layer in layers]
        try:
            with torch.no_grad(), self:
                self.output = model(example)
        finally:
            for hook in hooks:
                hook.remove()

    def _count_layer(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        if isinstance(layer, RECURRENT):
            positions = inputs[0].data.numel() // layer.input_size  # It may be a packed sequence.
        elif getattr(layer, "transposed", False):
            positions = inputs[0].numel() // inputs[0].shape[1]
        else:
            positions = output.numel() // len(layer.get_parameter("weight"))
        for parameter in layer.parameters():
            if parameter.ndim > 1:
                self.uses[parameter] += positions / self._batch
        self.last_layer = layer

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            self._count_heads(inspect.signature(func).bind(*args, **kwargs).arguments)
        elif func is functional.scaled_dot_product_attention:
            given = dict(zip(("query", "key"), args, strict=False)) | kwargs
            keys = given["key"].shape[-2]
            self.attention += (given["query"].numel() + result.numel()) * keys / self._batch
        elif func in PRODUCTS:
            self.attention += result.numel() * args[0].shape[-1] / self._batch
        elif func is torch.einsum and len(args) == 3:
            terms, _, kept = args[0].replace(" ", "").partition("->")
            before, _, after = terms.split(",")[0].partition("...")
            shape = args[1].shape
            sizes = dict(zip(before, shape, strict=False))
            sizes |= zip(after[::-1], shape[::-1], strict=False)
            summed = math.prod(size for axis, size in sizes.items() if axis not in kept)
            self.attention += result.numel() * summed / self._batch
        return result

    def _count_heads(self, given: dict[str, Any]) -> None:
        query, key = given["query"], given["key"]
        queries, keys = (math.prod(each.shape[:-1]) / self._batch for each in (query, key))
        positions = {
            "in_proj_weight": (queries + 2 * keys) / 3,
            "q_proj_weight": queries,
            "k_proj_weight": keys,
            "v_proj_weight": keys,
            "out_proj_weight": queries,
        }
        for name, count in positions.items():
            if given.get(name) is not None:
                self.uses[given[name]] += count
        self.attention += 2 * query.numel() * len(key) / self._batch
