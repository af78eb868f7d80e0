"""Watches a model being built, to know rather than guess that its weights are new."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

DRAWS = ("uniform_", "normal_", "kaiming_uniform_", "kaiming_normal_")
"""These overwrite a tensor with random numbers, whatever it held. The other initialisers of
`torch.nn.init` that count are seen through the first two."""


def _digest(tensor: torch.Tensor) -> bytes:
    return hashlib.blake2b(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data).digest()


class _Draws(TorchFunctionMode):
    def __init__(self) -> None:
        self.digests: set[bytes] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in DRAWS and not result.is_meta:
            self.digests.add(_digest(result))
        return result


def drawn_from_seed(build: Callable[[int], nn.Module]) -> bool:
    """Say whether every layer's weights are exactly the random numbers that were drawn for it
    while `build` ran, and are others for another seed."""
    seen: set[bytes] = set()
    for seed in (0, 1):
        with _Draws() as draws:
            model = build(seed)
        weights = {_digest(each) for each in model.parameters() if each.ndim > 1}
        if not weights <= draws.digests - seen:
            return False
        seen = weights
    return True
