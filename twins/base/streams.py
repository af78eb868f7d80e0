"""Random streams that depend on (seed, purpose, keys) alone, never on the order of calls."""

import zlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def stream(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    """Return the generator for one purpose and, usually, one round and device."""
    words = [seed, zlib.crc32(purpose.encode()), len(keys), *keys]
    fit = 0 <= min(words) <= max(words) < 2**32  # The same entropy, which NumPy then reads faster.
    return np.random.Generator(np.random.PCG64(np.array(words, np.uint32) if fit else words))


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser (Steele, Lea and Flood, 2014)."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _hash(seed: int, purpose: str, keys: tuple[ArrayLike, ...]) -> NDArray[np.uint64]:
    bits = _mix(np.array([seed << 32 | zlib.crc32(purpose.encode())], np.uint64))
    for key in keys:
        bits = _mix(bits + _GOLDEN + np.asarray(key, np.int64).astype(np.uint64))
    return bits


def uniform_field(seed: int, purpose: str, *keys: ArrayLike) -> NDArray[np.float64]:
    """Return one U(0, 1) draw for each element of the broadcast integer keys."""
    return ((_hash(seed, purpose, keys) >> np.uint64(11)) + 0.5) / 2.0**53


def normal_field(seed: int, purpose: str, *keys: ArrayLike) -> NDArray[np.float64]:
    """Return one N(0, 1) draw for each element of the broadcast integer keys."""
    bits = _hash(seed, purpose, keys)
    radius = np.sqrt(-2 * np.log(((bits >> np.uint64(32)) + 0.5) / 2.0**32))
    return radius * np.cos((bits & np.uint64(0xFFFFFFFF)) * (2 * np.pi / 2.0**32))
