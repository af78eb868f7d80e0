"""Recognises the folders that LEAF's scripts write, quickly enough for checking a config."""

from contextlib import suppress
from pathlib import Path

KEYS = (b'"users"', b'"user_data"', b'"num_samples"', b'"hierarchies"')


def leaf_splits(folder: Path) -> dict[str, list[Path]]:
    """Return the JSON files of `train` and perhaps `test`, or nothing if this is not LEAF."""
    for root in (folder, folder / "data"):
        for name in ("train", "all_data", "."):
            if train := _leaf_files(root / name):
                test = _leaf_files(root / "test") or _leaf_files(root / "val")
                return {"train": train} | ({"test": test} if test and name == "train" else {})
    return {}


def _leaf_files(folder: Path) -> list[Path]:
    """One sound start is enough, so that a damaged file beside it is read and named."""
    with suppress(OSError):
        files = sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]"))
        return files if any(map(_starts_as_leaf, files)) else []
    return []


def _starts_as_leaf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(100).lstrip(b"\xef\xbb\xbf \t\r\n{").startswith(KEYS)
