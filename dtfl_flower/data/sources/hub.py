"""Reads Hugging Face data sets, from the hub or a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.config.learning import DataSettings
from dtfl_flower.data.preprocessing import require_room, with_gaps
from dtfl_flower.data.sources.columns import (
    CLIENTS,
    ID_COLUMNS,
    LABEL,
    NOTES,
    Examples,
    roles_of,
)
from dtfl_flower.data.sources.images import stack_pictures
from dtfl_flower.data.sources.splits import TEST_SPLITS
from simulation.tables.errors import DataError
from twins.base.errors import InputError


def read_hub(name: str, settings: DataSettings) -> Examples:
    """Return the inputs and labels of the data set at a hub name or folder."""
    source, found = f"dataset {name!r}", _splits(name)
    from datasets import ClassLabel, Image, Value, concatenate_datasets

    if "train" not in found:
        raise InputError(f"{source}: has no train split, only {', '.join(found)}")
    splits = {"train": (train := found["train"])}
    typed = [name for name, feature in train.features.items() if isinstance(feature, ClassLabel)]
    roles = roles_of(train.features, settings, source, typed[0] if len(typed) == 1 else None)
    for test in (found[name] for name in TEST_SPLITS if name in found):
        # Benchmarks that keep their test labels secret publish -1 in their place.
        if roles.label not in typed or test.unique(roles.label) != [-1]:
            splits.setdefault("test", test)
    if "test" not in splits and (others := sorted(found.keys() - {"train", *TEST_SPLITS})):
        raise InputError(
            f"{source}: cannot tell whether {', '.join(others)} is the test set; "
            "choose the splits with module:callable"
        )
    images = [name for name in roles.inputs if isinstance(train.features[name], Image)]
    ids = [name for name in roles.inputs if name == "input_ids"]
    roles = replace(roles, inputs=images[:1] or ids or roles.inputs)
    arrays: Examples = {LABEL: roles.label}
    for name, split in splits.items():
        labels = roles.joined([_column(split, each, source) for each in roles.labels], len(split))
        secret = roles.label in typed and (labels == -1).any()
        arrays[f"y_{name}"] = np.where(labels == -1, np.nan, labels) if secret else labels
    if roles.client:
        arrays[CLIENTS] = _column(train, roles.client, source)
    if roles.inputs and all(
        isinstance(train.features[n], Value | ClassLabel) for n in roles.inputs
    ):
        frames = {
            f"x_{n}": each.select_columns(roles.inputs).to_pandas() for n, each in splits.items()
        }
        return arrays | frames | {NOTES: [roles.note(train.features)]}
    roles = replace(roles, inputs=[name for name in roles.inputs if name.lower() not in ID_COLUMNS])
    try:  # Read as one, so that both splits end up grey or both in colour.
        inputs = _inputs(concatenate_datasets(list(splits.values())), roles.inputs, source)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{source}: inputs must be numbers, or images of one size ({error}); "
            "prepare other data with module:callable"
        ) from error
    arrays[NOTES] = [roles.note(train.features)]
    parts = np.split(inputs, [len(train)])
    return arrays | {f"x_{name}": part for name, part in zip(splits, parts, strict=False)}


@contextmanager
def quiet_datasets() -> Iterator[None]:
    """Keep Hugging Face's progress bars off the console, and its usage counts off the network."""
    import datasets

    was_enabled = datasets.is_progress_bar_enabled()
    counted = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        yield
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counted
        if was_enabled:
            datasets.enable_progress_bars()


def _splits(name: str) -> dict[str, Any]:
    """flwr-datasets' loader would report the name, or a folder's path, to Flower's telemetry."""
    try:
        import datasets
    except ImportError:
        raise DataError(
            f"dataset {name!r}: a Hugging Face data set needs the full install"
        ) from None
    try:
        with quiet_datasets():
            if any(Path(name, mark).is_file() for mark in ("dataset_dict.json", "state.json")):
                saved = datasets.load_from_disk(name)
                return saved if isinstance(saved, dict) else {"train": saved}
            if Path(name).is_file():
                return {"train": datasets.Dataset.from_parquet(name)}
            return dict(datasets.load_dataset(path=name))
    except Exception as error:  # The hub, its HTTP client and each file format have their own.
        advice = ". Check the name and the connection, or set data-dir to a folder of its files"
        cause = error.__cause__ or error
        raise InputError(
            f"dataset: could not read {name!r} ({str(cause) or 'a file is empty or damaged'})"
            + ("" if Path(name).exists() else advice)
        ) from error


def _column(split: Any, name: str, source: str) -> NDArray[Any]:
    try:
        values = np.array(with_gaps(split.select_columns(name)[:][name]))
    except ValueError as error:
        raise InputError(f"{source}: column {name} needs rows of one length; pad them") from error
    if values.dtype == object:
        raise InputError(f"{source}: column {name} must hold numbers or text")
    return values


def _inputs(split: Any, names: list[str], source: str) -> NDArray[Any]:
    """Return a column of images, or else the columns side by side."""
    from datasets import Image

    if names and isinstance(split.features[names[0]], Image):
        rows = enumerate(split.select_columns(names[0]))
        return stack_pictures(((f"{source}, image {n}", r[names[0]]) for n, r in rows), len(split))
    require_room(len(split) * sum(_column(split.take(1), n, source).size for n in names), source)
    columns = [_column(split, name, source) for name in names]
    for name, column in zip(names, columns, strict=True):
        if column.dtype.kind not in "biuf":
            raise ValueError(f"column {name} holds text")
    return np.column_stack(columns)
