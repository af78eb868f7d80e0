"""Reads examples that need no labels: a table, an array, an image or a folder of images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dtfl_flower.config.learning import TABLE_SUFFIXES
from dtfl_flower.data.identifiers import has_identifying_title
from dtfl_flower.data.schema import Schema
from dtfl_flower.data.sources.columns import listed
from dtfl_flower.data.sources.files import read_npy, read_npz
from dtfl_flower.data.sources.images import IMAGE_SUFFIXES, pixels_like
from dtfl_flower.data.sources.reading import part_of
from dtfl_flower.data.sources.table_files import read_table
from dtfl_flower.data.table import Table
from twins.base.errors import InputError
from twins.base.folders import visible_files

IMAGES_AT_ONCE = 256
TITLES_TRIED = 3

Batch = tuple[NDArray[Any] | Table, pd.DataFrame]
"""Examples, and the columns that say where each is from."""


def read_examples(path: Path, schema: Schema) -> Iterator[Batch]:
    name = path.name.lower()
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if name.endswith(TABLE_SUFFIXES):
        yield _table(path, schema)
    elif path.is_dir() or name.endswith(IMAGE_SUFFIXES):
        yield from _images(path, schema)
    elif name.endswith((".npy", ".npz")):
        array = read_npy(path) if name.endswith(".npy") else _inputs_of(path)
        yield array, pd.DataFrame({"row": range(len(np.atleast_1d(array)))})
    else:
        raise InputError(f"{path}: is not a CSV, Parquet, .npy or .npz file, an image or a folder")


def _table(path: Path, schema: Schema) -> Batch:
    used = [schema.text.column] if schema.text else list(schema.columns)
    table, _ = read_table(path, used[:TITLES_TRIED], used=used)
    if table.is_numbered and not all(name.isdecimal() for name in used):
        raise InputError(f"{path}: needs a header that names the columns {listed(used)}")
    titled = (name for name, cells in table.columns.items() if has_identifying_title(cells))
    origins: dict[str, Any] = {"row": table.rows}
    for name in titled if schema.text else schema.identifiers:
        if (cells := table.columns.get(name)) and not table.is_numbered:
            texts, codes = cells.spellings
            origins[cells.title] = np.array(texts, object)[codes]
    return table, pd.DataFrame(origins)


def _inputs_of(path: Path) -> NDArray[Any]:
    arrays = read_npz(path, lambda name: False)
    names = [name for name in arrays if (part := part_of(name)) and part[0] == "x"] or list(arrays)
    if len(names) != 1:
        raise InputError(f"{path}: cannot tell which of {listed(names)} to use; keep one, as x")
    return read_npz(path, names[0].__eq__)[names[0]]


def _images(path: Path, schema: Schema) -> Iterator[Batch]:
    root, files = (path, visible_files(path)) if path.is_dir() else (path.parent, [path])
    if not (files := [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]):
        raise InputError(f"{path}: holds no images")
    if len(schema.input_shape) == 1:
        raise InputError(f"{path}: holds images, but the run's model takes the rows of a table")
    for start in range(0, len(files), IMAGES_AT_ONCE):
        some = files[start : start + IMAGES_AT_ONCE]
        names = [file.relative_to(root).as_posix() for file in some]
        origins = pd.DataFrame({"file": names}, dtype=object)
        yield pixels_like(some, schema.input_shape), origins
