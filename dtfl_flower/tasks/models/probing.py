"""A copy of a model to experiment on, and a way to run it that is repeatable and quick."""

import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dtfl_flower.tasks.models.calling import study
from dtfl_flower.tasks.models.copying import copy_model
from dtfl_flower.tasks.models.examples import example_for
from dtfl_flower.tasks.models.operations import KernelWatcher, kernel_name
from dtfl_flower.tasks.models.shrinking import NORMS
from dtfl_flower.tasks.processors import seeded

DRAWS = {"bernoulli", "normal", "uniform", "rand", "rand_like", "randn", "randn_like"}
LARGE_PRODUCT = 10**8
"""A product of about this many multiply-adds takes longer than all else that its layer does."""


def probe_of(model: nn.Module, input_shape: tuple[int, ...]) -> tuple[nn.Module, Tensor]:
    """Return a copy in which no two channels are alike, as they are in a new norm or gate, and a
    batch that it takes."""
    probe, generator = copy_model(model), torch.Generator().manual_seed(0)
    with probing():
        study(probe, example := example_for(probe, input_shape))
    norms = [layer for layer in probe.modules() if isinstance(layer, NORMS)]
    vectors = [each for each in probe.parameters() if each.numel() in (1, *each.shape)]
    for tensor in (*vectors, *(buffer for norm in norms for buffer in norm.buffers(recurse=False))):
        if tensor.is_floating_point():
            tensor.detach().uniform_(0.5, 1, generator=generator)
    return probe, example


@contextmanager
def probing() -> Iterator[None]:
    # Under any mode, such as a device's, transformer layers leave their opaque fused kernels.
    with same_draws(), _uncompiled(), torch.no_grad(), torch.device("cpu"), _Shortcuts():
        yield


def _uncompiled() -> AbstractContextManager[Any]:
    """Asking for that imports the compiler, so ask only if someone else has done so."""
    in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if in_use else nullcontext()


@contextmanager
def same_draws(seed: int = 0) -> Iterator[None]:
    """Borrow the global generators of PyTorch, Python and NumPy, and put them back."""
    saved = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with seeded(torch.device("cpu"), seed):
            yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])


class _Shortcuts(KernelWatcher):
    """Draws of different shapes cannot be matched, so dropout keeps all and noise is constant.
    Large products give ones: of a product, only its shape and its inputs are of interest."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = kernel_name(func)
        if shape := _large_product(kernel, args):
            return args[1].new_ones(shape)
        result = func(*args, **(kwargs or {}))
        return result.fill_(1 if kernel == "bernoulli" else 0.5) if kernel in DRAWS else result


def _large_product(kernel: str, args: Any) -> tuple[int, ...] | None:
    """Return its shape. Factors that do not fit are left for the kernel to refuse."""
    shape: tuple[int, ...]
    if kernel in ("mm", "addmm"):
        x, weight = args[-2:]
        fits, positions = x.shape[1] == len(weight), len(x)
        shape = len(x), weight.shape[1]
    elif kernel == "convolution" and not args[6]:
        x, weight, _, *spacing, _, _, groups = args
        fits, positions = x.shape[1] == weight.shape[1] * groups, x.numel() // x.shape[1]
        stride, padding, dilation = map(np.array, spacing)
        spans = dilation * (np.array(weight.shape[2:]) - 1) + 1
        shape = len(x), len(weight), *((x.shape[2:] + 2 * padding - spans) // stride + 1).tolist()
    else:
        return None
    large = positions * weight.numel() >= LARGE_PRODUCT and x.layout == weight.layout
    return shape if large and fits and x.dtype == weight.dtype else None
