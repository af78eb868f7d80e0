"""Reads Hugging Face data sets, from the hub or a folder, through flwr-datasets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.learning.preprocessing import encode_labels
from twins.errors import InputError
from twins.storage import Arrays

LABEL_COLUMNS = ("label", "labels", "fine_label", "target", "class")
ID_COLUMNS = ("id", "idx", "index", "unnamed: 0", "__index_level_0__")
TEST_SPLITS = ("test", "validation", "valid")
HELD_OUT_SHARE = 0.2


def read_hub(name: str) -> Arrays:
    """Return the inputs and labels of the classification data set at a hub name or folder."""
    from datasets import concatenate_datasets
    from flwr_datasets import FederatedDataset

    source = f"dataset {name!r}"
    federated = FederatedDataset(
        dataset=name,
        partitioners={},
        preprocessor=lambda splits: _train_and_test(splits, source),
        shuffle=False,
    )
    try:
        with quiet_datasets():
            train, test = federated.load_split("train"), federated.load_split("test")
    except InputError:
        raise
    except Exception as error:  # The hub, its HTTP client and each file format have their own.
        raise InputError(
            f"dataset: could not download or read {name!r} ({error.__cause__ or error}). "
            "Check the name and the connection, or set data-dir to a folder that holds its files"
        ) from error
    label = _label_column(train, source)
    y_train, y_test = encode_labels(_column(train, label), _column(test, label), source)
    # Read as one, so that both splits end up grey or both in colour.
    inputs = _inputs(concatenate_datasets([train, test]), label, source)
    x_train, x_test = np.split(inputs, [len(train)])
    return {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}


@contextmanager
def quiet_datasets() -> Iterator[None]:
    """Keep Hugging Face's progress bars off the console."""
    import datasets

    was_enabled = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if was_enabled:
            datasets.enable_progress_bars()


def _train_and_test(splits: Any, source: str) -> Any:
    from datasets import ClassLabel, DatasetDict

    if "train" not in splits:
        raise InputError(f"{source}: has no train split, only {', '.join(splits)}")
    train = splits["train"]
    label = _label_column(train, source)
    for test in (splits[name] for name in TEST_SPLITS if name in splits):
        # Benchmarks that keep their test labels secret publish -1 in their place.
        if not (isinstance(test.features[label], ClassLabel) and test.unique(label) == [-1]):
            return DatasetDict(train=train, test=test)
    return train.train_test_split(HELD_OUT_SHARE, seed=0)


def _label_column(split: Any, source: str) -> str:
    from datasets import ClassLabel

    named = [name for known in LABEL_COLUMNS for name in split.features if name.lower() == known]
    typed = [name for name, feature in split.features.items() if isinstance(feature, ClassLabel)]
    if not named and len(typed) != 1:
        raise InputError(
            f"{source}: cannot tell which of {', '.join(split.features)} is the label; "
            "name it label, or load the data with module:callable"
        )
    return str((named or typed)[0])


def _column(split: Any, name: str) -> NDArray[Any]:
    return np.array(split.select_columns(name)[:][name])


def _inputs(split: Any, label: str, source: str) -> NDArray[Any]:
    """Return the image column or, without one, every column but the label and row numbers."""
    from datasets import Image

    images = [name for name, feature in split.features.items() if isinstance(feature, Image)]
    names = [name for name in split.features if name != label and name.lower() not in ID_COLUMNS]
    try:
        return _pixels(split, images[0]) if images else _table(split, names)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{source}: inputs must be numbers, or images of one size ({error}); "
            "prepare other data with module:callable"
        ) from error


def _table(split: Any, names: list[str]) -> NDArray[Any]:
    columns = [_column(split, name) for name in names]
    for name, column in zip(names, columns, strict=True):
        if column.dtype.kind not in "biuf":
            raise ValueError(f"column {name} holds text or empty values")
    return np.column_stack(columns)


def _pixels(split: Any, name: str) -> NDArray[Any]:
    pictures = (row[name] for row in split.select_columns(name))
    pixels = [
        np.asarray(picture if picture.mode in ("L", "I;16") else picture.convert("RGB"))
        for picture in pictures
    ]
    if any(image.ndim == 3 for image in pixels):
        # Collections of photographs often hold a few grey ones.
        pixels = [image if image.ndim == 3 else np.dstack([image] * 3) for image in pixels]
    return np.stack(pixels)
