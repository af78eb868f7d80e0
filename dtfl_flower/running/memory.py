"""Keeps Python's and the C library's memory management out of a run's way."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES, LARGEST_KEPT_BLOCK_BYTES = 512 * 2**20, 32 * 2**20


@contextmanager
def steady_memory() -> Iterator[None]:
    # Each round frees and needs the same memory, and having it paged in anew can take a third of
    # the round. The library has no way to take this setting back.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK_BYTES)
    gc.freeze()  # The garbage collector would keep walking all of torch.
    try:
        yield
    finally:
        gc.unfreeze()
