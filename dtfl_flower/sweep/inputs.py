"""The files and code that a cell uses, digests that notice when they change, and their packing."""

import hashlib
import io
import tempfile
import zipfile
from functools import lru_cache
from pathlib import Path

from dtfl_flower.config.learning import PRETRAINED
from dtfl_flower.config.references import references_in
from dtfl_flower.config.schema import Values
from dtfl_flower.config.user_code import code_digest
from twins.base.folders import visible_files
from twins.base.storage import replacing

INPUT_KEYS = ("fleet", "dataset", "data-dir", "predictor.file", "incentive.validation-data")
DATA_FILE_PATTERNS = {"mnist": "*ubyte*", "fashion-mnist": "*ubyte*", "cifar10": "*.bin"}
"""Other files in a `data-dir` come and go without changing these data sets."""


def input_paths(values: Values) -> dict[str, Path]:
    """Return the files and folders that a checked config names; its paths are absolute."""
    return {key: path for key in INPUT_KEYS if (path := Path(values[key])).is_absolute()}


def input_digests(values: Values) -> dict[str, str]:
    patterns = {"data-dir": DATA_FILE_PATTERNS.get(values["dataset"], "*")}
    paths = input_paths(values)
    if values["dataset"] == "digits" or "dataset" in paths:
        paths.pop("data-dir", None)  # These never read it.
    if (base := Path(values["model"].removeprefix(PRETRAINED))).is_absolute():
        paths["model"] = base
    files = {
        key: _folder_digest(path, patterns.get(key, "*")) if path.is_dir() else _file_digest(path)
        for key, path in paths.items()
    }
    return files | {key: code_digest(key, name) for key, name in references_in(values).items()}


def packed(path: Path) -> bytes:
    """Return a file's bytes, or a folder's as a zip archive."""
    if path.is_file():
        return path.read_bytes()
    with zipfile.ZipFile(content := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for file in visible_files(path):
            archive.write(file, file.relative_to(path))
    return content.getvalue()


def unpack(content: bytes, path: Path, is_folder: bool) -> None:
    """Undo `packed`. Nothing appears at `path` until all of it is there."""
    if not is_folder:
        with replacing(path) as scratch:
            scratch.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as parent:
        (folder := Path(parent, path.name)).mkdir()
        zipfile.ZipFile(io.BytesIO(content)).extractall(folder)
        folder.rename(path)


def _folder_digest(folder: Path, pattern: str) -> str:
    files = [path for path in visible_files(folder) if path.match(pattern)]
    listing = [(path.relative_to(folder).as_posix(), _file_digest(path)) for path in files]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    status = path.stat()
    return _contents_digest(path, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=100_000)
def _contents_digest(path: Path, size: int, changed_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
