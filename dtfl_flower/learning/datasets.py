"""Loads the data set that the settings name."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.cache import cache_dir
from dtfl_flower.learning.dataset_files import ARRAY_NAMES, read_cifar10, read_idx, read_npz
from dtfl_flower.learning.dataset_hub import read_hub
from dtfl_flower.learning.preprocessing import Inputs, encode_labels, prepare_inputs
from dtfl_flower.learning.settings import BUILT_IN_DATASETS, DataSettings
from dtfl_flower.references import is_reference, load_callable
from twins.errors import InputError
from twins.state import Ints
from twins.storage import Arrays, cached_arrays

HUB_NAMES = {
    "mnist": "ylecun/mnist",
    "fashion-mnist": "zalando-datasets/fashion_mnist",
    "cifar10": "uoft-cs/cifar10",
}
FOLDER_READERS = {"mnist": read_idx, "fashion-mnist": read_idx, "cifar10": read_cifar10}


@dataclass(frozen=True)
class Dataset:
    """Images [example, channel, height, width] or tables [example, feature], with labels from 0."""

    x_train: Inputs
    y_train: Ints
    x_test: Inputs
    y_test: Ints

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.x_train.shape[1:]

    @property
    def num_classes(self) -> int:
        return int(max(self.y_train.max(), self.y_test.max())) + 1


def load_dataset(settings: DataSettings) -> Dataset:
    """Read, check and scale a data set."""
    arrays = _read_source(settings)
    source = f"dataset {settings.dataset!r}"
    for split in ("train", "test"):
        inputs, labels = arrays[f"x_{split}"], arrays[f"y_{split}"]
        if 0 in (inputs.ndim, inputs.size, labels.ndim) or len(inputs) != len(labels):
            raise InputError(
                f"{source}: x_{split} has shape {inputs.shape} and y_{split} {labels.shape}; "
                "they need the same number of examples, at least one"
            )
    y_train, y_test = encode_labels(arrays["y_train"], arrays["y_test"], source)
    x_train, x_test = prepare_inputs(
        arrays["x_train"], arrays["x_test"], settings.standardise, source
    )
    return Dataset(x_train, y_train, x_test, y_test)


def shared_dataset(config: DataSettings) -> Dataset:
    """Load the data once per process, and again if its file has changed."""
    settings = DataSettings.part_of(config)
    source = Path(config.data_dir or config.dataset)
    return _dataset(settings, source.stat().st_mtime_ns if source.exists() else 0)


@lru_cache(maxsize=1)
def _dataset(settings: DataSettings, modified_ns: int) -> Dataset:
    return load_dataset(settings)


def _read_source(settings: DataSettings) -> Arrays:
    name = settings.dataset
    if name == "digits":
        return cached_arrays(cache_dir(), "digits", 1, _read_digits)
    if name.lower().endswith(".npz"):
        return read_npz(Path(name).expanduser())
    if is_reference(name):
        return _call_loader(name)
    if name not in BUILT_IN_DATASETS:
        if name and Path(name).expanduser().is_dir():
            return read_hub(str(Path(name).expanduser()))
        _require_hub_name(name)
    if not settings.data_dir:
        hub_name = HUB_NAMES.get(name, name)
        return cached_arrays(cache_dir(), "dataset", hub_name, lambda: read_hub(hub_name))
    folder = Path(settings.data_dir).expanduser()
    if not folder.is_dir():
        raise InputError(f"data-dir: {folder} is not a folder")
    return FOLDER_READERS[name](folder) if name in FOLDER_READERS else read_hub(str(folder))


def _require_hub_name(name: str) -> None:
    """Catch slips here: the hub takes seconds to refuse them, and far longer when offline."""
    close = difflib.get_close_matches(name.lower(), BUILT_IN_DATASETS, n=1, cutoff=0.75)
    if close and "/" not in name:
        raise InputError(
            f"dataset: unknown name {name!r}; did you mean {close[0]!r}? "
            "Write a Hugging Face name in full, as owner/name"
        )
    if not name or name[0] in "./~" or name.count("/") > 1 or Path(name).is_file():
        raise InputError(
            f"dataset: {name!r} is not one of {', '.join(BUILT_IN_DATASETS)}, a .npz file, "
            "a folder, a Hugging Face name or module:callable"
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


def _call_loader(reference: str) -> Arrays:
    loader = load_callable("dataset", reference)
    try:
        result = loader()
    except Exception as error:
        raise InputError(f"dataset: calling {reference!r} failed ({error!r})") from error
    if isinstance(result, Dataset):
        result = vars(result)
    if isinstance(result, Mapping):
        result = [result[name] for name in ARRAY_NAMES if name in result]
    if not isinstance(result, tuple | list) or len(result) != len(ARRAY_NAMES):
        raise InputError(f"dataset: {reference!r} must return {', '.join(ARRAY_NAMES)}")
    return {
        name: as_array(values, f"dataset {reference!r}: {name}")
        for name, values in zip(ARRAY_NAMES, result, strict=True)
    }


def as_array(values: Any, source: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
        # pandas hands over text, and columns of mixed types, as Python objects.
        return np.array(array.tolist()) if array.dtype == object else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{source} is not an array ({error})") from error
