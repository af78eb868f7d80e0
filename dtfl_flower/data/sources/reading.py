"""Reads the source that the settings name into arrays and tables, as it gives them."""

import io
import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.config.cache import cache_dir
from dtfl_flower.config.leaf_folders import leaf_splits
from dtfl_flower.config.learning import BUILT_IN_DATASETS, TABLE_SUFFIXES, DataSettings
from dtfl_flower.config.references import called, is_reference
from dtfl_flower.config.schema import suggestion
from dtfl_flower.config.task_kinds import kind_of
from dtfl_flower.data.preprocessing import with_gaps
from dtfl_flower.data.sources.columns import CLIENTS, LABEL, NOTES, Examples, find_column
from dtfl_flower.data.sources.files import read_cifar10, read_idx, read_npz
from dtfl_flower.data.sources.hub import read_hub
from dtfl_flower.data.sources.images import is_image_folder, read_images
from dtfl_flower.data.sources.leaf import read_leaf
from dtfl_flower.data.sources.splits import choose_splits, split_of
from twins.base.arrays import Arrays
from twins.base.errors import InputError
from twins.base.storage import cached_arrays

if TYPE_CHECKING:
    from dtfl_flower.data.table import Table

ARRAY_NAMES = ("x_train", "y_train", "x_test", "y_test")
TEXT, FRAME = ":text", ":frame"
HUB_NAMES = {
    "mnist": "ylecun/mnist",
    "fashion-mnist": "zalando-datasets/fashion_mnist",
    "cifar10": "uoft-cs/cifar10",
}
FOLDER_READERS = {"mnist": read_idx, "fashion-mnist": read_idx, "cifar10": read_cifar10}


def read_source(settings: DataSettings, always_header: bool = False) -> Examples:
    """Return `x_train` and `y_train`, and the test set and clients if there are any."""
    found, source = _read(settings, always_header), f"dataset {settings.dataset!r}"
    return found | {n: as_inputs(found[n], f"{source}: {n}") for n in found if n.startswith("x_")}


def _read(settings: DataSettings, always_header: bool) -> Examples:
    name, path = settings.dataset, Path(settings.dataset).expanduser()
    if name == "digits":
        return cached_arrays(cache_dir(), "digits", 1, _read_digits)
    if name.lower().endswith(".npz"):
        client = settings.client_column.lower()
        return _named(read_npz(path, lambda n: bool(part_of(n)) or n.lower() == client), settings)
    if name.lower().endswith(TABLE_SUFFIXES):
        # pandas is slow to import.
        from dtfl_flower.data.sources.table_files import needs_hub_reader, read_labelled

        if needs_hub_reader(path):
            return read_hub(str(path), settings)
        return read_labelled(path, settings, always_header)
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


def _read_folder(folder: Path, settings: DataSettings) -> Examples:
    if splits := leaf_splits(folder):
        return read_leaf(splits, settings)
    if is_image_folder(folder):
        return read_images(folder, settings)
    return read_hub(str(folder), settings)


def _download(name: str, settings: DataSettings) -> Examples:
    def build() -> Arrays:  # The cache holds numbers only.
        stored = {}
        for key, values in read_hub(name, settings).items():
            if hasattr(values, "to_parquet"):
                stored[key + FRAME] = np.frombuffer(values.to_parquet(), np.uint8)
            elif (array := np.atleast_1d(values)).dtype.kind == "U":
                stored[key + TEXT] = array[:, None].view(np.uint32)
            else:
                stored[key] = array
        return stored

    # Earlier versions kept a table's columns without their names, but images as they are now.
    columns = [settings.label_column, settings.client_column]
    columns += ["no label"] * (kind_of(settings) == "next-token")
    key = name if name in HUB_NAMES.values() and not any(columns) else [name, *columns, FRAME]
    found: Examples = {}
    for stored, values in cached_arrays(cache_dir(), "dataset", key, build).items():
        if stored.endswith(FRAME):
            import pandas as pd

            found[stored.removesuffix(FRAME)] = pd.read_parquet(io.BytesIO(values.tobytes()))
        elif stored.endswith(TEXT):
            found[stored.removesuffix(TEXT)] = values.view(f"U{values.shape[1]}")[:, 0]
        else:
            found[stored] = values
    return found | {LABEL: str(found.get(LABEL, [""])[0])}


def _require_hub_name(name: str) -> None:
    """Catch slips here: the hub takes seconds to refuse them, and far longer when offline."""
    if not name or name[0] in "./~" or name.count("/") > 1 or Path(name).is_file():
        raise InputError(
            f"dataset: {name!r} is not one of {', '.join(BUILT_IN_DATASETS)}, a .npz, .csv or "
            ".parquet file, a folder, a Hugging Face name or module:callable"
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
    result = called("dataset", reference)
    if isinstance(result, tuple | list) and len(result) in (2, 4):
        return dict(zip(ARRAY_NAMES, result, strict=False))
    if is_dataclass(result):
        return vars(result)
    if not isinstance(result, Mapping):
        raise InputError(f"dataset: {reference!r} must return x, y or {', '.join(ARRAY_NAMES)}")
    return result


def part_of(name: str) -> tuple[str, str] | None:
    """Return (`x`, `val`) for `X_val`, `xval` or `val_x`. A bare `x` is for training."""
    match = re.fullmatch("([xy])_?(.*)|(.+)_([xy])", name.lower())
    return (match[1] or match[4], match[2] or match[3] or "train") if match else None


def _named(found: Mapping[str, Any], settings: DataSettings) -> Examples:
    source = f"dataset {settings.dataset!r}"
    held = ", ".join(map(str, found)) or "nothing"
    client = find_column("client-column", settings.client_column, found, source)
    given: dict[tuple[str, str], Any] = {}
    for name in found:
        if name != client and (part := part_of(str(name))):
            if part in given:
                raise InputError(f"{source} holds {'_'.join(part)} twice, among {held}")
            given[part] = found[name]
    if kind_of(settings) == "next-token":  # It needs no labels.
        given |= {("y", n): np.zeros(len(x), int) for (p, n), x in given.items() if p == "x"}
    # A pair is a split whatever its name, but a lone `y_names` is not.
    names = sorted({n for _, n in given if split_of(n) or {("x", n), ("y", n)} <= given.keys()})
    splits, notes = choose_splits(names, source)
    parts = {f"{p}_{s}": (p, n) for s, n in ({"train": "train"} | splits).items() for p in "xy"}
    if missing := ["_".join(part) for part in parts.values() if part not in given]:
        raise InputError(f"{source} lacks {', '.join(missing)}; it holds {held}")
    stray = [n for n in found if n != client and split_of(str(n)) in ("test", "validation")]
    if stray and "test" not in splits:
        raise InputError(f"{source}: name the test set x_test and y_test, not {', '.join(stray)}")
    chosen = {name: given[part] for name, part in parts.items()}
    if client:
        chosen[CLIENTS] = found[client]
    arrays = {n: as_array(v, f"{source}: {n}") for n, v in chosen.items() if not n.startswith("x_")}
    titles = [str(title) for title in getattr(chosen["y_train"], "columns", ())]
    return chosen | arrays | {NOTES: notes} | ({LABEL: ", ".join(titles)} if titles[1:] else {})


def as_inputs(values: Any, source: str) -> "NDArray[Any] | Table":
    """A DataFrame becomes a table, unless it holds only numbers and only numbers its columns."""
    if not hasattr(values, "iloc") or values.ndim != 2:
        return values if hasattr(values, "is_numbered") else as_array(values, source)
    numbered = list(values.columns) == list(range(values.shape[1]))
    if numbered and all(kind.kind in "biuf" for kind in values.dtypes):
        return as_array(values, source)
    from dtfl_flower.data.table import Table

    return Table.from_frame(values, source)


def as_array(values: Any, source: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
        # pandas hands over text, and columns of mixed types, as Python objects.
        return np.array(with_gaps(array.tolist())) if array.dtype == object else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{source} is not an array ({error})") from error
