"""A node's own examples, from the file, folder or callable that its node config names."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.learning.dataset_sources import read_source
from dtfl_flower.learning.datasets import Dataset, id_conversion, require_pairs
from dtfl_flower.learning.preprocessing import Inputs, checked_inputs, checked_labels, hold_out
from dtfl_flower.learning.settings import DataSettings, TaskSettings
from dtfl_flower.references import is_reference
from twins.errors import InputError
from twins.state import Ints
from twins.storage import Arrays

HELD_OUT_EVERY = 10


def load_own_data(
    source: str, task: TaskSettings, model: str = "", label_column: str = ""
) -> Dataset:
    """Without test arrays of its own, a node holds out a fixed random tenth of its examples."""
    found, arrays = _read(source, label_column), {}
    require_pairs(found, f"data {source}")
    as_ids = id_conversion(model, task.shape, len(task.class_names), f"data {source}")
    for split in ("train", "test") if "x_test" in found else ("train",):
        x, arrays[f"y_{split}"] = _split(found, split, task, source)
        arrays[f"x_{split}"] = (as_ids or _scaled)(x)
    if "x_test" not in arrays:
        arrays = hold_out(arrays, HELD_OUT_EVERY)
    return Dataset(arrays["x_train"], arrays["y_train"], arrays["x_test"], arrays["y_test"])


def _read(source: str, label_column: str) -> Arrays:
    path = Path(source).expanduser().absolute()
    if not is_reference(source) and not path.exists():
        raise InputError(f"data {source}: does not exist")
    name = source if is_reference(source) else str(path)
    try:
        return read_source(DataSettings(dataset=name, label_column=label_column))
    except InputError as error:  # Its message may quote a cell, and errors go to the server.
        logging.getLogger("dtfl").error("%s", error)
        raise InputError(f"data {source}: cannot be read; the node's log says why") from None


def _scaled(inputs: NDArray[Any]) -> Inputs:
    """Every node must scale alike, so nothing here depends on the node's own statistics."""
    white = 255 if inputs.dtype == np.uint8 and inputs.ndim == 4 else 1
    return np.ascontiguousarray(inputs, np.float32) / np.float32(white)


def _split(arrays: Arrays, split: str, task: TaskSettings, source: str) -> tuple[Inputs, Ints]:
    x, y = arrays[f"x_{split}"], arrays[f"y_{split}"]
    if not len(y):
        return np.zeros((0, *task.shape), np.float32), np.zeros(0, np.int64)
    checked = checked_inputs(x, f"data {source}: x_{split}")
    inputs = x if x.shape[1:] == task.shape else checked
    if inputs.shape[1:] != task.shape:
        raise InputError(
            f"data {source}: examples have shape {x.shape[1:]}, but input-shape is {task.shape}"
        )
    try:
        labels = checked_labels(y, source)
    except InputError:  # Its message may quote a label, and errors go to the server.
        raise InputError(
            f"data {source}: y_{split} needs one whole number or text for each example"
        ) from None
    return inputs, _numbered(labels, task, source)


def _numbered(labels: NDArray[Any], task: TaskSettings, source: str) -> Ints:
    texts = (labels if labels.dtype.kind in "US" else labels.astype(np.int64)).astype(str)
    positions = {name: position for position, name in enumerate(task.class_names)}
    numbered = np.array([positions.get(text, -1) for text in texts.tolist()], np.int64)
    if (numbered < 0).any():
        # This goes to the server, so it gives the row and not the label.
        raise InputError(f"data {source}: the label in row {numbered.argmin()} is not in `classes`")
    return numbered
