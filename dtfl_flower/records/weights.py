"""A run's `model.safetensors`: a plain `state_dict`, with a checksum in its metadata."""

from pathlib import Path

from twins.base.arrays import Arrays
from twins.base.storage import array_bytes, read_arrays

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"


def weights_bytes(weights: Arrays) -> bytes:
    return array_bytes("model", FORMAT_VERSION, weights, None)


def read_weights(path: Path) -> Arrays:
    """Refuse a damaged file. One without our metadata, as 0.1.0 wrote it, cannot be checked."""
    return read_arrays(path, "model", FORMAT_VERSION, or_plain=True)[0]
