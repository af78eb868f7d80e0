"""Turns the state of a tree of objects into JSON and arrays, and back.

A class lists the attributes that change during a run in `STATE`, and inherits its bases' lists.
An attribute holds plain data (scalars, arrays, lists, dicts), or another such object.
`RENAMED` maps the names that earlier versions saved to today's.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from twins.base.arrays import Arrays


class UnsavableError(Exception):
    """Part of the state is not plain data, so the run cannot be resumed."""


def _attributes(owner: object) -> list[str] | None:
    if not hasattr(owner, "STATE"):
        return None
    return [name for kind in type(owner).__mro__[::-1] for name in vars(kind).get("STATE", ())]


def capture(value: Any, arrays: Arrays) -> Any:
    """Return JSON that describes `value`, and add the arrays that it refers to to `arrays`."""
    if (names := _attributes(value)) is not None:
        return {"object": {name: capture(getattr(value, name), arrays) for name in names}}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        arrays[key := str(len(arrays))] = value
        return {"array": key}
    if isinstance(value, list | tuple):
        return [capture(item, arrays) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, int | str) for key in value):
        return {"dict": [[key, capture(item, arrays)] for key, item in value.items()]}
    raise UnsavableError(f"the state of a {type(value).__name__} cannot be saved")


def restore(owner: Any, saved: Any, arrays: Arrays) -> None:
    """Give a newly built object the state that `capture` described."""
    for saved_name, value in saved["object"].items():
        name = getattr(owner, "RENAMED", {}).get(saved_name, saved_name)
        if name not in (_attributes(owner) or ()):
            raise KeyError(name)
        if isinstance(value, dict) and "object" in value:
            restore(getattr(owner, name), value, arrays)
        else:
            setattr(owner, name, _data(value, arrays))


def _data(saved: Any, arrays: Arrays) -> Any:
    if isinstance(saved, list):
        return [_data(item, arrays) for item in saved]
    if not isinstance(saved, dict):
        return saved
    if "array" in saved:
        return arrays[saved["array"]].copy()
    return {key: _data(item, arrays) for key, item in saved["dict"]}
