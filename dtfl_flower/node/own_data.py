"""A node's own examples, from the file or callable that its node config names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.learning.dataset_files import read_npz
from dtfl_flower.learning.datasets import Dataset, as_array
from dtfl_flower.learning.preprocessing import Inputs, checked_inputs, checked_labels
from dtfl_flower.learning.settings import TaskSettings
from dtfl_flower.references import is_reference, load_callable
from twins.errors import InputError
from twins.state import Ints
from twins.storage import Arrays

HELD_OUT_EVERY = 10
NAMES = ("x_train", "y_train", "x_test", "y_test")


def load_own_data(source: str, task: TaskSettings) -> Dataset:
    """Without test arrays of its own, a node holds out a fixed random tenth of its examples."""
    arrays = _read(source)
    x, y = _split(arrays, "train", task, source)
    if "x_test" in arrays or "y_test" in arrays:
        return Dataset(x, y, *_split(arrays, "test", task, source))
    held_out = np.random.default_rng(0).permutation(len(y)) < len(y) // HELD_OUT_EVERY
    return Dataset(x[~held_out], y[~held_out], x[held_out], y[held_out])


def _read(source: str) -> Arrays:
    if not is_reference(source):
        found: Any = read_npz(Path(source).expanduser(), required=())
    elif not isinstance(found := load_callable("data", source)(), Mapping):
        found = dict(zip(NAMES, found, strict=False))
    renamed = {"x": "x_train", "y": "y_train"}
    return {renamed.get(k, k): as_array(v, f"data {source}: {k}") for k, v in found.items()}


def _split(arrays: Arrays, split: str, task: TaskSettings, source: str) -> tuple[Inputs, Ints]:
    x, y = (arrays.get(f"{part}_{split}") for part in "xy")
    if x is None or y is None or 0 in (x.ndim, y.ndim) or len(x) != len(y):
        raise InputError(f"data {source}: needs x_{split} and y_{split}, of the same length")
    if not len(y):
        return np.zeros((0, *task.shape), np.float32), np.zeros(0, np.int64)
    checked = checked_inputs(x, f"data {source}: x_{split}")
    inputs = x if x.shape[1:] == task.shape else checked
    if inputs.shape[1:] != task.shape:
        raise InputError(
            f"data {source}: examples have shape {x.shape[1:]}, but input-shape is {task.shape}"
        )
    # Every node must scale alike, so nothing here depends on the node's own statistics.
    white = 255 if inputs.dtype == np.uint8 and inputs.ndim == 4 else 1
    try:
        labels = checked_labels(y, source)
    except InputError:  # Its message may quote a label, and errors go to the server.
        raise InputError(
            f"data {source}: y_{split} needs one whole number or text for each example"
        ) from None
    labels = _numbered(labels, task, source)
    return np.ascontiguousarray(inputs, np.float32) / np.float32(white), labels


def _numbered(labels: NDArray[Any], task: TaskSettings, source: str) -> Ints:
    texts = (labels if labels.dtype.kind in "US" else labels.astype(np.int64)).astype(str)
    positions = {name: position for position, name in enumerate(task.class_names)}
    numbered = np.array([positions.get(text, -1) for text in texts.tolist()], np.int64)
    if (numbered < 0).any():
        # This goes to the server, so it gives the row and not the label.
        raise InputError(f"data {source}: the label in row {numbered.argmin()} is not in `classes`")
    return numbered
