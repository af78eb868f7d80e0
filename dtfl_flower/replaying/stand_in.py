"""Random examples in place of those that stayed on the nodes. They cost the same time."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from dtfl_flower.data.datasets import HELD_OUT_EVERY
from dtfl_flower.data.schema import Schema
from twins.base.errors import InputError
from twins.base.storage import replacing
from twins.base.streams import stream

CLIENTS = "client"
MOST_VALUES = 5 * 10**8
FIRST_SIGN = 0x4E00
"""Thousands of letters follow it, and none of them is a space or a digit."""


def write_stand_in(folder: Path, schema: Schema, examples: Mapping[str, float]) -> Path:
    """Each device is a client, with as many examples as it had or else the usual number."""
    counts = np.array(list(examples.values()), float)
    usual = np.nanmedian(counts) if np.isfinite(counts).any() else 1
    counts = np.ceil(np.nan_to_num(counts, nan=usual)).astype(int)
    total, classes, shape = int(counts.sum()), max(2, len(schema.classes)), schema.input_shape
    if total * math.prod(shape) > MOST_VALUES:
        raise InputError(
            f"the nodes held {total:,} examples, which are too many to stand in for; "
            "name a data set of the same shape with --set dataset=..."
        )
    if schema.text:
        return _write_texts(
            folder / "stand-in.csv", schema, dict(zip(examples, counts, strict=True))
        )
    # Zeros and ones serve as numbers, as pixels and as token ids.
    x = stream(0, "stand-in").integers(0, 2, (total + classes, *shape), np.uint8)
    y: np.ndarray = np.arange(total + classes) % classes
    if schema.targets:
        y = stream(0, "stand-in targets").normal(size=(len(y), len(schema.targets)))
    arrays = {"x_train": x[:total], "y_train": y[:total], "x_test": x[total:], "y_test": y[total:]}
    arrays[CLIENTS] = np.repeat(list(examples), counts)
    with replacing(path := folder / "stand-in.npz") as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)
    return path


def _write_texts(path: Path, schema: Schema, counts: Mapping[str, int]) -> Path:
    """Each text is one example of the usual length. There are more, as some will be held out."""
    assert schema.text
    clients = np.repeat(list(counts), [n + n // (HELD_OUT_EVERY - 1) for n in counts.values()])
    rows, length = np.arange(len(clients)), schema.text.usual_length
    # The number of characters decides the model's size. A tokeniser has a token for "a ".
    signs = np.array([chr(FIRST_SIGN + n) for n in range(len(schema.text.characters))] or ["a "])
    texts = ["".join(signs[(row * length + np.arange(length)) % len(signs)]) for row in rows]
    table = pd.DataFrame({CLIENTS: clients, "text": texts})
    if schema.classes:
        table["label"] = [f"class {row % len(schema.classes)}" for row in rows]
    for name in target_columns(schema):
        table[name] = stream(0, f"stand-in {name}").normal(size=len(rows))
    with replacing(path) as scratch:
        table.to_csv(scratch, index=False)
    return path


def target_columns(schema: Schema) -> list[str]:
    """Return the columns that a stand-in for text has for regression's targets."""
    return [f"y{place}" for place in range(len(schema.targets))] if schema.text else []
