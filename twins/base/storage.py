"""Versioned array files with checksums, written atomically. They are safetensors, never pickles."""

import hashlib
import json
import logging
import os
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from twins.base.arrays import Arrays
from twins.base.errors import InputError


class WriteError(OSError):
    """A full disk, say. The system's own error names no file, or only a scratch one."""

    def __str__(self) -> str:
        return f"{self.filename}: cannot be written ({self.strerror})"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in any error of the system's within the block."""
    try:
        yield
    except OSError as error:
        raise WriteError(error.errno, error.strerror or str(error), str(path)) from None


def sync_file(path: Path) -> None:
    """Return once the file would survive a power cut."""
    with writing(path), path.open("ab") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block succeeds."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            sync_file(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def write_arrays(
    path: Path, kind: str, version: int, arrays: Mapping[str, NDArray[Any]], details: Any = None
) -> None:
    """Save arrays with JSON `details`."""
    with replacing(path) as scratch:
        scratch.write_bytes(array_bytes(kind, version, arrays, details))


def array_bytes(kind: str, version: int, arrays: Mapping[str, NDArray[Any]], details: Any) -> bytes:
    header = {"kind": kind, "format_version": version, "details": details}
    stored = {
        name: np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        for name, array in arrays.items()
    }
    # One entry, since the library writes several in no fixed order.
    return save(stored, {"dtfl": json.dumps({**header, "checksum": _checksum(header, stored)})})


def read_arrays(path: Path, kind: str, version: int, or_plain: bool = False) -> tuple[Arrays, Any]:
    """Return what `write_arrays` saved, or say why the file is not that.

    With `or_plain`, a safetensors file that has no header of ours is taken as it is.
    """
    try:
        with safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {}).get("dtfl", "{}"))
            if header != {} or not or_plain:
                _check_header(path, header, kind, version)
            arrays = {name: file.get_tensor(name) for name in sorted(file.keys())}
    except (OSError, SafetensorError, ValueError, TypeError) as error:
        raise InputError(f"{path}: not a readable {kind} file ({_cause(path, error)})") from error
    has_checksum = header.keys() - {"kind", "format_version", "details"}  # 0.1.0 wrote none.
    if has_checksum and header.pop("checksum", None) != _checksum(header, arrays):
        raise InputError(f"{path}: not a readable {kind} file (it is damaged: wrong checksum)")
    return arrays, header.get("details")


def _checksum(header: Mapping[str, Any], arrays: Arrays) -> str:
    names = sorted(arrays)
    forms = [(name, arrays[name].dtype.str, arrays[name].shape) for name in names]
    total = zlib.crc32(json.dumps([header, forms]).encode())
    for name in names:
        total = zlib.crc32(arrays[name].data, total)
    return f"{total:08x}"


def _check_header(path: Path, header: Any, kind: str, version: int) -> None:
    found = header.get("kind") if isinstance(header, dict) else None
    if found != kind:
        cause = f"it is a {found} file" if found else "it holds other arrays"
        raise InputError(f"{path}: not a {kind} file ({cause})")
    if not isinstance(header.get("format_version"), int):
        raise InputError(f"{path}: not a readable {kind} file (it has no format version)")
    if header["format_version"] > version:
        raise InputError(f"{path}: written by a newer dtfl-flower; upgrade to open it")


def _cause(path: Path, error: Exception) -> str:
    """Put the library's errors, such as "header too large", in a user's terms."""
    try:
        with path.open("rb") as file:
            start = file.read(9)  # Eight bytes of length, then JSON.
    except OSError as unreadable:
        return str(unreadable.strerror)
    if not start:
        return "it is empty"
    if start[8:] not in (b"{", b""):
        return "it is not in the safetensors format"
    return f"it is cut short or damaged: {error}"


def cached_arrays(folder: Path, kind: str, key: Any, build: Callable[[], Arrays]) -> Arrays:
    """Return `build()`, computed once for each JSON `key`. A damaged entry is built again."""
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]
    path = folder / f"{kind}-{digest}.safetensors"
    with suppress(InputError):
        return read_arrays(path, f"cached {kind}", 1)[0]
    with ExitStack() as turn:
        # Processes that want the same entry take turns, so that only the first one builds it.
        with suppress(OSError, InputError):
            turn.enter_context(FileLock(path.with_suffix(".lock")))
            return read_arrays(path, f"cached {kind}", 1)[0]
        arrays = build()
        try:
            write_arrays(path, f"cached {kind}", 1, arrays)
        except OSError as error:
            logging.getLogger("dtfl").warning(
                "Could not cache the %s in %s: %s", kind, folder, error.strerror
            )
        return arrays
