"""Reads the source that the settings name into arrays, as it gives them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.cache import cache_dir
from dtfl_flower.config import suggestion
from dtfl_flower.learning.dataset_columns import CLIENTS, COLUMNS, NOTES, find_column
from dtfl_flower.learning.dataset_files import read_cifar10, read_idx, read_npz
from dtfl_flower.learning.dataset_hub import read_hub
from dtfl_flower.learning.dataset_images import is_image_folder, read_images
from dtfl_flower.learning.dataset_splits import choose_splits, split_of
from dtfl_flower.learning.settings import BUILT_IN_DATASETS, TABLE_SUFFIXES, DataSettings
from dtfl_flower.references import is_reference, load_callable
from twins.errors import InputError
from twins.storage import Arrays, cached_arrays

ARRAY_NAMES = ("x_train", "y_train", "x_test", "y_test")
TEXT = ":text"
HUB_NAMES = {
    "mnist": "ylecun/mnist",
    "fashion-mnist": "zalando-datasets/fashion_mnist",
    "cifar10": "uoft-cs/cifar10",
}
FOLDER_READERS = {"mnist": read_idx, "fashion-mnist": read_idx, "cifar10": read_cifar10}


def read_source(settings: DataSettings) -> Arrays:
    """Return `x_train` and `y_train`, and the test arrays and clients if there are any."""
    name, path = settings.dataset, Path(settings.dataset).expanduser()
    if name == "digits":
        return cached_arrays(cache_dir(), "digits", 1, _read_digits)
    if name.lower().endswith(".npz"):
        client = settings.client_column.lower()
        return _named(read_npz(path, lambda n: bool(_part_of(n)) or n.lower() == client), settings)
    if name.lower().endswith(TABLE_SUFFIXES):
        from dtfl_flower.learning.dataset_table import read_csv  # pandas is slow to import.

        return read_csv(path, settings)
    if is_reference(name):
        return _named(_call_loader(name), settings)
    if name not in BUILT_IN_DATASETS:
        if name and path.is_dir():
            return _read_folder(path, settings)
        _require_hub_name(name)
    if not settings.data_dir:
        return _download(HUB_NAMES.get(name, name), settings)
    folder = Path(settings.data_dir).expanduser()
    if not folder.is_dir():
        raise InputError(f"data-dir: {folder} is not a folder")
    if name in FOLDER_READERS:
        return FOLDER_READERS[name](folder)
    return _read_folder(folder, settings)


def _read_folder(folder: Path, settings: DataSettings) -> Arrays:
    if is_image_folder(folder):
        return read_images(folder, settings)
    return read_hub(str(folder), settings)


def _download(name: str, settings: DataSettings) -> Arrays:
    def build() -> Arrays:  # The cache holds numbers only, so text goes in as code points.
        arrays = read_hub(name, settings)
        for key in [key for key, values in arrays.items() if values.dtype.kind == "U"]:
            arrays[key + TEXT] = arrays.pop(key)[:, None].view(np.uint32)
        return arrays

    columns = [settings.label_column, settings.client_column]
    cached = cached_arrays(
        cache_dir(), "dataset", [name, *columns] if any(columns) else name, build
    )
    return {
        key.removesuffix(TEXT): values.view(f"U{values.shape[1]}")[:, 0] if TEXT in key else values
        for key, values in cached.items()
    }


def _require_hub_name(name: str) -> None:
    """Catch slips here: the hub takes seconds to refuse them, and far longer when offline."""
    if not name or name[0] in "./~" or name.count("/") > 1 or Path(name).is_file():
        raise InputError(
            f"dataset: {name!r} is not one of {', '.join(BUILT_IN_DATASETS)}, a .npz or .csv "
            "file, a folder, a Hugging Face name or module:callable"
        )
    if "/" not in name:
        raise InputError(
            f"dataset: unknown name {name!r}{suggestion(name, BUILT_IN_DATASETS) or '.'} "
            "Write a Hugging Face name in full, as owner/name"
        )


def _read_digits() -> Arrays:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    images = (digits.images / 16).astype(np.float32)
    x_train, x_test, y_train, y_test = train_test_split(
        images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    return {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}


def _call_loader(reference: str) -> Mapping[str, Any]:
    loader = load_callable("dataset", reference)
    try:
        result = loader()
    except Exception as error:
        raise InputError(f"dataset: calling {reference!r} failed ({error!r})") from error
    if isinstance(result, tuple | list) and len(result) in (2, 4):
        return dict(zip(ARRAY_NAMES, result, strict=False))
    if is_dataclass(result):
        return vars(result)
    if not isinstance(result, Mapping):
        raise InputError(f"dataset: {reference!r} must return x, y or {', '.join(ARRAY_NAMES)}")
    return result


def _part_of(name: str) -> tuple[str, str] | None:
    """Return (`x`, `val`) for `X_val`, `xval` or `val_x`. A bare `x` is for training."""
    match = re.fullmatch("([xy])_?(.*)|(.+)_([xy])", name.lower())
    return (match[1] or match[4], match[2] or match[3] or "train") if match else None


def _named(found: Mapping[str, Any], settings: DataSettings) -> Arrays:
    source = f"dataset {settings.dataset!r}"
    held = ", ".join(map(str, found)) or "nothing"
    client = find_column("client-column", settings.client_column, found, source)
    given: dict[tuple[str, str], Any] = {}
    for name in found:
        if name != client and (part := _part_of(str(name))):
            if part in given:
                raise InputError(f"{source} holds {'_'.join(part)} twice, among {held}")
            given[part] = found[name]
    # A pair is a split whatever its name, but a lone `y_names` is not.
    names = sorted({n for _, n in given if split_of(n) or {("x", n), ("y", n)} <= given.keys()})
    splits, notes = choose_splits(names, source)
    parts = {f"{p}_{s}": (p, n) for s, n in ({"train": "train"} | splits).items() for p in "xy"}
    if missing := ["_".join(part) for part in parts.values() if part not in given]:
        raise InputError(f"{source} lacks {', '.join(missing)}; it holds {held}")
    stray = [n for n in found if n != client and split_of(str(n)) in ("test", "validation")]
    if stray and "test" not in splits:
        raise InputError(f"{source}: name the test set x_test and y_test, not {', '.join(stray)}")
    chosen = {name: given[part] for name, part in parts.items()} | {NOTES: notes}
    if client:
        chosen[CLIENTS] = found[client]
    if columns := _titles(chosen["x_train"]):
        chosen[COLUMNS] = columns
        if "x_test" in chosen:
            chosen["x_test"] = by_name(chosen["x_test"], columns, f"{source}: x_test")
    return {name: as_array(values, f"{source}: {name}") for name, values in chosen.items()}


def _titles(values: Any) -> list[str]:
    """Return a DataFrame's titles, unless they only number the columns."""
    titles = list(getattr(values, "columns", ()))
    return [] if titles == list(range(len(titles))) else list(map(str, titles))


def by_name(values: Any, columns: Sequence[str], source: str) -> Any:
    """Return these columns of a DataFrame, in order. Anything without titles stays as it is."""
    titles = _titles(values)
    if not (columns and titles) or titles == list(columns):
        return values
    from simulation.table_file import column_name

    if not set(columns) <= set(titles):
        titles, columns = list(map(column_name, titles)), list(map(column_name, columns))
    if wrong := [name for name in columns if titles.count(name) != 1]:
        raise InputError(f"{source} must have exactly one column for each of {', '.join(wrong)}")
    return as_array(values[[values.columns[titles.index(name)] for name in columns]], source)


def as_array(values: Any, source: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
        # pandas hands over text, and columns of mixed types, as Python objects.
        return np.array(array.tolist()) if array.dtype == object else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{source} is not an array ({error})") from error
