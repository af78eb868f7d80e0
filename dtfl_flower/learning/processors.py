"""The CPU or GPU that training runs on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from twins.errors import InputError


def processor_named(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError('device: "cuda" was asked for, but PyTorch sees no GPU')
    return torch.device("cuda")


@contextmanager
def full_precision() -> Iterator[None]:
    """Make a GPU's convolutions float32 and repeatable, which by default they are not."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@contextmanager
def seeded(processor: torch.device, seed: int) -> Iterator[None]:
    """Borrow the global generator, which dropout draws from, and put it back."""
    on_gpu = processor.type == "cuda"
    with torch.random.fork_rng(devices=[processor] if on_gpu else []):
        (torch.cuda if on_gpu else torch.default_generator).manual_seed(seed)
        yield
