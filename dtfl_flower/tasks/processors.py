"""The CPU or GPU that training runs on."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

import torch

from twins.base.errors import InputError

MOST_LANES = 4
PIECES_AHEAD = 2
LANE = "dtfl-lane"

Piece = TypeVar("Piece")
Done = TypeVar("Done")


def processor_named(name: str) -> torch.device:
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise InputError("model: use torch.autocast inside its forward, not around the whole run")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError('device: "cuda" was asked for, but PyTorch sees no GPU')
    return torch.device("cuda")


@contextmanager
def full_precision() -> Iterator[None]:
    """Make a GPU's convolutions repeatable, and float32 unless the user has chosen a precision.

    `cudnn.flags` reads PyTorch's older switches, which raise once anyone has set the newer ones.
    """
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as restore:

        def borrow(holder: Any, name: str, value: object) -> None:
            restore.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)

        borrow(cudnn, "deterministic", True)
        borrow(cudnn, "benchmark", False)
        if cudnn.fp32_precision == "none":
            borrow(cudnn, "fp32_precision", "ieee")
            for kind in (cudnn.conv, cudnn.rnn):  # In older PyTorch, these do not follow it.
                if kind.fp32_precision == "tf32":
                    borrow(kind, "fp32_precision", "ieee")
        yield


@contextmanager
def seeded(processor: torch.device, seed: int) -> Iterator[None]:
    """Borrow the global generator, which dropout draws from, and put it back."""
    on_gpu = processor.type == "cuda"
    with torch.random.fork_rng(devices=[processor] if on_gpu else []):
        (torch.cuda if on_gpu else torch.default_generator).manual_seed(seed)
        yield


def lanes(processor: torch.device) -> int:
    """Return how many stacks to train at once. More would only wait for Python's lock."""
    return min(torch.get_num_threads(), MOST_LANES) if processor.type == "cpu" else 1


def in_lanes(work: Callable[[Piece], Done], pieces: Sequence[Piece], count: int) -> Iterator[Done]:
    """Give each lane its own cores. That beats sharing out each small operation among them all.

    Results come in order, and the lanes work only a little ahead of their reader."""
    if min(count, len(pieces)) < 2:
        yield from map(work, pieces)
        return
    pool = _pool(count, torch.get_num_threads(), os.getpid())
    ahead: deque[Future[Done]] = deque()
    try:
        for piece in pieces:
            ahead.append(pool.submit(work, piece))
            if len(ahead) == PIECES_AHEAD * count:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        wait([future for future in ahead if not future.cancel()])


@cache
def _pool(count: int, cores: int, process: int) -> ThreadPoolExecutor:
    """The threads live on, as each keeps its own compiled convolutions. A fork has none of them."""
    pool, started = ThreadPoolExecutor(count, LANE), threading.Barrier(count)

    def take_cores(lane: int) -> None:
        torch.get_num_threads()  # Its first call in a thread would undo the next line.
        torch.set_num_threads(cores // count)
        started.wait()

    list(pool.map(take_cores, range(count)))
    torch.set_num_threads(cores)  # The lanes have changed the default for new threads.
    return pool
