"""NumPy arrays to and from Flower's ArrayRecord, which holds them as `.npy` bytes.

Flower's own conversion formats and parses a header for every array, and trusts what it says. Here
each header is handled once, and reading checks it and copies nothing.
"""

import io
import math
import os
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.common import Parameters
from numpy.lib import format as npy
from numpy.typing import NDArray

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


def encode(values: NDArray[Any]) -> Array:
    dtype, header = _header(values.dtype, values.shape)
    data = b"".join((header, np.ascontiguousarray(values).data))
    return Array(dtype, values.shape, NUMPY_STYPE, data)


def _offset(data: bytes) -> int:
    return _PREAMBLE_BYTES + int.from_bytes(data[8:_PREAMBLE_BYTES], "little")


def value_bytes(record: ArrayRecord) -> int:
    """Return the size of the arrays without their headers, as the simulated clock counts it."""
    return sum(max(len(array.data) - _offset(array.data), 0) for array in record.values())


def decode(data: bytes) -> NDArray[Any]:
    """Return a read-only view of `.npy` bytes. Raise ValueError if they are not sound."""
    offset = _offset(data)
    shape, fortran_order, dtype = _parse(data[:offset])
    if dtype.kind not in "biuf" or len(data) - offset != math.prod(shape) * dtype.itemsize:
        raise ValueError("an array's bytes do not match its header")
    if any(type(length) is not int for length in shape):  # NumPy's own check lets True through.
        raise ValueError("an array's shape is not made of numbers")
    values = np.frombuffer(data, dtype, offset=offset)
    return values.reshape(shape, order="F" if fortran_order else "C")


def to_record(arrays: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    return ArrayRecord({name: encode(values) for name, values in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    return {name: decode(array.data) for name, array in record.items()}


def stand_ins(count: int) -> ArrayRecord:
    """Return tiny arrays, unlike any others: Flower does not send again what it already holds."""
    return to_record({str(n): np.frombuffer(os.urandom(8), np.uint8) for n in range(count)})


def to_parameters(record: ArrayRecord) -> Parameters:
    return Parameters([array.data for array in record.values()], NUMPY_STYPE)


def to_named_record(parameters: Parameters, names: Iterable[str]) -> ArrayRecord:
    """Name the tensors by position. Their bytes say their own shapes and types."""
    pairs = zip(names, parameters.tensors, strict=False)
    return ArrayRecord({name: Array("", (), NUMPY_STYPE, data) for name, data in pairs})
