"""Random examples in place of those that stayed on the nodes. They cost the same time."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dtfl_flower.data.schema import Schema
from twins.base.errors import InputError
from twins.base.storage import replacing
from twins.base.streams import stream

CLIENTS = "client"
MOST_VALUES = 5 * 10**8


def write_stand_in(path: Path, schema: Schema, examples: Mapping[str, float]) -> None:
    """Each device is a client, with as many examples as it had or else the usual number."""
    counts = np.array(list(examples.values()), float)
    usual = np.nanmedian(counts) if np.isfinite(counts).any() else 1
    counts = np.ceil(np.nan_to_num(counts, nan=usual)).astype(int)
    total, classes, shape = int(counts.sum()), len(schema.classes), schema.input_shape
    if total * math.prod(shape) > MOST_VALUES:
        raise InputError(
            f"the nodes held {total:,} examples, which are too many to stand in for; "
            "name a data set of the same shape with --set dataset=..."
        )
    # Zeros and ones serve as numbers, as pixels and as token ids.
    x = stream(0, "stand-in").integers(0, 2, (total + classes, *shape), np.uint8)
    y = np.arange(total + classes) % classes
    arrays = {"x_train": x[:total], "y_train": y[:total], "x_test": x[total:], "y_test": y[total:]}
    arrays[CLIENTS] = np.repeat(list(examples), counts)
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)
