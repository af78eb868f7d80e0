"""NumPy arrays to and from Flower's ArrayRecord, which holds them as `.npy` bytes.

Flower's own conversion formats and parses a header for every array, which would take most of a
round on the batched engine. Here each header is handled once, and reading copies nothing.
"""

import io
import math
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.lib import format as npy
from numpy.typing import NDArray

from strategies.protocol.records import entries, filled
from twins.base.arrays import Arrays

NUMPY_STYPE = "numpy.ndarray"
_PREAMBLE_BYTES = 10  # The magic string, the version and the header's length.


@lru_cache(maxsize=4096)
def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[str, bytes]:
    buffer = io.BytesIO()
    description = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(buffer, description)
    return str(dtype), buffer.getvalue()


@lru_cache(maxsize=4096)
def _parse(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    buffer = io.BytesIO(header)
    try:
        npy.read_magic(buffer)
        return npy.read_array_header_1_0(buffer)
    except Exception as error:  # NumPy lets the tokenizer's own errors through.
        raise ValueError("an array's header is unreadable") from error


def _bytes_of(values: NDArray[Any]) -> bytes:
    return b"".join((_header(values.dtype, values.shape)[1], np.ascontiguousarray(values).data))


def encode(values: NDArray[Any]) -> Array:
    dtype, _ = _header(values.dtype, values.shape)
    return Array(dtype, values.shape, NUMPY_STYPE, _bytes_of(values))


class LocalArray(Array):
    """An array that stays in this process, and becomes bytes only if someone asks for them."""

    def __init__(self, values: NDArray[Any]) -> None:
        values, (dtype, _) = values.view(), _header(values.dtype, values.shape)
        values.setflags(write=False)
        self.__dict__.update(dtype=dtype, shape=values.shape, stype=NUMPY_STYPE, values=values)

    @cached_property
    def data(self) -> bytes:  # type: ignore[override]
        return _bytes_of(self.__dict__["values"])


def decode(data: bytes) -> NDArray[Any]:
    """Return a read-only view of `.npy` bytes. Raise ValueError if they are not sound."""
    offset = _PREAMBLE_BYTES + int.from_bytes(data[8:_PREAMBLE_BYTES], "little")
    shape, fortran_order, dtype = _parse(data[:offset])
    if dtype.kind not in "biuf" or len(data) - offset != math.prod(shape) * dtype.itemsize:
        raise ValueError("an array's bytes do not match its header")
    if any(type(length) is not int for length in shape):  # NumPy's own check lets True through.
        raise ValueError("an array's shape is not made of numbers")
    values = np.frombuffer(data, dtype, offset=offset)
    return values.reshape(shape, order="F" if fortran_order else "C")


def to_record(arrays: Mapping[str, NDArray[Any]], local: bool = False) -> ArrayRecord:
    """A `local` record shares the arrays' memory, and must not be sent to another process."""
    convert = LocalArray if local else encode
    return filled(ArrayRecord, {name: convert(values) for name, values in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    held = ((name, vars(array)) for name, array in entries(record).items())
    return {name: decode(own["data"]) if "data" in own else own["values"] for name, own in held}
