"""Readers of IDX, CIFAR-10 and NumPy files. None of them unpickles."""

import gzip
import math
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import open_memmap
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from twins.base.arrays import Arrays
from twins.base.errors import InputError

MAX_NPZ_BYTES = 16 * 2**30
IDX_UNSIGNED_BYTE = 0x08
CIFAR_SHAPE = (3, 32, 32)
CIFAR_CLASSES = 10


def read_idx(folder: Path) -> Arrays:
    """Read the four files in which MNIST and Fashion-MNIST are published."""
    return {
        "x_train": _read_idx_file(folder, "train-images", 3),
        "y_train": _read_idx_file(folder, "train-labels", 1),
        "x_test": _read_idx_file(folder, "t10k-images", 3),
        "y_test": _read_idx_file(folder, "t10k-labels", 1),
    }


def read_cifar10(folder: Path) -> Arrays:
    """Read CIFAR-10's binary version, from the unpacked folder or the one above it."""
    if (folder / "cifar-10-batches-bin").is_dir():
        folder /= "cifar-10-batches-bin"
    train = np.concatenate([_read_cifar_batch(folder / f"data_batch_{n}.bin") for n in range(1, 6)])
    test = _read_cifar_batch(folder / "test_batch.bin")
    return {
        "x_train": train[:, 1:].reshape(-1, *CIFAR_SHAPE),
        "y_train": train[:, 0],
        "x_test": test[:, 1:].reshape(-1, *CIFAR_SHAPE),
        "y_test": test[:, 0],
    }


def read_npz(path: Path, wanted: Callable[[str], bool]) -> Arrays:
    """Read what `numpy.savez` wrote. Arrays whose name is not `wanted` are empty."""
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            members = archive.zip.infolist() if archive.zip else []
            if sum(member.file_size for member in members) > MAX_NPZ_BYTES:
                raise InputError(f"dataset: {path} unpacks to over {MAX_NPZ_BYTES >> 30} GiB")
            return {name: np.asarray(archive[name] if wanted(name) else ()) for name in archive}
    except (OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"dataset: {path} is not a readable .npz file ({error})") from error
    except ValueError as error:
        raise InputError(
            f"dataset: {path} must hold plain arrays of numbers or text; "
            f"save text labels with .astype(str) ({error})"
        ) from error


def read_npy(path: Path) -> NDArray[Any]:
    try:
        return np.asarray(open_memmap(path, "r"))
    except (OSError, EOFError, ValueError) as error:
        raise InputError(f"{path}: not a readable .npy file of numbers ({error})") from error


def _read_idx_file(folder: Path, stem: str, dimensions: int) -> NDArray[np.uint8]:
    # Some mirrors and archivers put a dot before "idx".
    names = [f"{stem}{mark}idx{dimensions}-ubyte{end}" for mark in "-." for end in ("", ".gz")]
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        raise InputError(f"data-dir: {folder} holds neither {names[0]} nor {names[1]}")
    content = _read_bytes(path)
    header = struct.Struct(f">4s{dimensions}I")
    magic = bytes([0, 0, IDX_UNSIGNED_BYTE, dimensions])
    if len(content) < header.size or not content.startswith(magic):
        raise InputError(f"data-dir: {path} is not a {dimensions}-dimensional IDX file of bytes")
    shape = header.unpack_from(content)[1:]
    values = np.frombuffer(content, np.uint8, offset=header.size)
    if len(values) != math.prod(shape):
        raise InputError(
            f"data-dir: {path} is truncated or damaged: "
            f"it holds {len(values):,} values, and its header says {math.prod(shape):,}"
        )
    return values.reshape(shape)


def _read_cifar_batch(path: Path) -> NDArray[Any]:
    """Return records [example, byte]: a label, then the pixels."""
    if not path.is_file():
        raise InputError(
            f"data-dir: {path} is missing; unpack CIFAR-10's binary version, cifar-10-binary.tar.gz"
            " (the Python version is pickled, so it is never read)"
        )
    values = np.frombuffer(_read_bytes(path), np.uint8)
    record_bytes = 1 + math.prod(CIFAR_SHAPE)
    if (
        not len(values)
        or len(values) % record_bytes
        or max(values[::record_bytes]) >= CIFAR_CLASSES
    ):
        raise InputError(f"data-dir: {path} is truncated, or is not a binary CIFAR-10 batch")
    return values.reshape(-1, record_bytes)


def _read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        return gzip.decompress(content) if path.suffix == ".gz" else content
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"data-dir: cannot read {path} ({error})") from error
