"""Imported once by the process that workers are forked from. It must start no thread, nor CUDA."""

import gc
from contextlib import suppress
from importlib import import_module

LIBRARIES = ("dtfl_flower.node.warm.serving", "torch", "pydantic.main", "psutil", "safetensors")

for _name in LIBRARIES:
    # A library that is missing or broken is the concern of an app that needs it.
    with suppress(Exception):
        import_module(_name)
# Otherwise each worker's collector would write to, and so copy, the pages that they share.
gc.freeze()
