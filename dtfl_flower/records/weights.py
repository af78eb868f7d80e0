"""A run's `model.safetensors`: a plain `state_dict`, with a checksum in its metadata."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from twins.base.arrays import Arrays
from twins.base.errors import InputError
from twins.base.storage import array_bytes, read_arrays

if TYPE_CHECKING:
    from dtfl_flower.tasks.models.frozen import Frozen

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"
BASE_CHECKSUM = "base-checksum"
"""The entry that stands for the weights of a published model."""
CHANGED_BASE = "the pre-trained model's weights are not those that the run began with"


def to_store(frozen: "Frozen", exchanged: Arrays) -> Arrays:
    if not frozen.is_published:
        return frozen.whole(exchanged)
    return exchanged | {BASE_CHECKSUM: np.frombuffer(bytes.fromhex(frozen.checksum), np.uint8)}


def whole_state(frozen: "Frozen", path: Path) -> Arrays:
    """Read what `to_store` gave."""
    state = read_weights(path)
    if BASE_CHECKSUM not in state:
        return state
    if state.pop(BASE_CHECKSUM).tobytes().hex() != frozen.checksum:
        raise InputError(f"{path}: {CHANGED_BASE}")
    return frozen.arrays() | state


def weights_bytes(weights: Arrays) -> bytes:
    return array_bytes("model", FORMAT_VERSION, weights, None)


def read_weights(path: Path) -> Arrays:
    """Refuse a damaged file. One without our metadata, as 0.1.0 wrote it, cannot be checked."""
    return read_arrays(path, "model", FORMAT_VERSION, or_plain=True)[0]
