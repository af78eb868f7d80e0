"""Has oneDNN multiply large matrices where it is twice as fast as MKL: on AMD with AVX-512.

PyTorch hands it a product only with leave to use bfloat16. It takes that leave only on a processor
with AMX, so here the arithmetic stays float32.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

FEWEST_MULTIPLY_ADDS = 8_000_000
"""Each new shape takes a millisecond and half a megabyte to compile, which less does not repay."""
_SETTINGS: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def fastest_for(multiply_adds: int) -> AbstractContextManager[None]:
    """The setting is the whole process's, so it is not for a lane to change."""
    # A precision that the user has chosen stands.
    free = multiply_adds >= FEWEST_MULTIPLY_ADDS and _SETTINGS.fp32_precision == "none"
    return _through_one_dnn() if free and _is_exact_and_faster() else nullcontext()


@contextmanager
def _through_one_dnn() -> Iterator[None]:
    before, _SETTINGS.fp32_precision = _SETTINGS.fp32_precision, "bf16"
    try:
        yield
    finally:
        _SETTINGS.fp32_precision = before


@cache
def _is_exact_and_faster() -> bool:
    # Older PyTorch cannot tell.
    found: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    if not (found.get("cpu_name", "").startswith("AMD") and found.get("avx512_f")):
        return False
    values = torch.full((2, 256, 256), 1 + 2**-12)  # In bfloat16, these would all be 1.
    with _through_one_dnn():
        kept = values @ torch.eye(256).repeat(2, 1, 1)
    return not found.get("amx_tile") and torch.equal(kept, values)
