"""A checkpoint's frozen weights. They never change, so they have a file that is written once."""

from pathlib import Path
from typing import Any

from dtfl_flower.records.weights import CHANGED_BASE
from dtfl_flower.tasks.models.frozen import Frozen
from dtfl_flower.tasks.models.state import shapes_of
from twins.base.arrays import Arrays
from twins.base.errors import InputError
from twins.base.storage import read_arrays, write_arrays

FROZEN = Path("checkpoint", "frozen.safetensors")
KIND, FORMAT_VERSION = "frozen weights", 1


class FrozenStore:
    def __init__(self, frozen: Frozen, folder: Path) -> None:
        self._frozen, self._path, self._written = frozen, folder / FROZEN, False

    def save(self) -> str | None:
        """Return their checksum, for the checkpoint to hold; None if there are none."""
        if not self._frozen.tensors:
            return None
        if not (self._written or self._frozen.is_published):
            write_arrays(self._path, KIND, FORMAT_VERSION, self._frozen.arrays())
            self._written = True
        return self._frozen.checksum

    def restore(self, checksum: str | None, state: Any, arrays: Arrays) -> Any:
        """Give the model the frozen weights that the run began with, which its factory may not
        make again. Return the checkpoint's `state` without any."""
        frozen = self._frozen
        if checksum is None and frozen.tensors:  # Up to format 2, they were part of each model.
            stored = dict(state["object"]["model"]["dict"])
            frozen.adopt({name: arrays[stored[name]["array"]] for name in frozen.tensors})
            return _without(frozen, state, arrays)
        if checksum not in (None, frozen.checksum):
            if frozen.is_published:
                raise InputError(f"cannot resume, as {CHANGED_BASE}")
            frozen.adopt(read_arrays(self._path, KIND, FORMAT_VERSION)[0])
            if frozen.checksum != checksum:
                raise InputError(f"{self._path}: these are not the checkpoint's frozen weights")
        return state


def _without(frozen: Frozen, state: Any, arrays: Arrays) -> Any:
    """Strategies keep models of their own, by name or, as Flower's momentum is, by position."""
    shapes = shapes_of(frozen.model)

    def shape_of(value: Any) -> object:
        return isinstance(value, dict) and "array" in value and arrays[value["array"]].shape

    def trimmed(value: Any) -> Any:
        if isinstance(value, list):
            if list(map(shape_of, value)) == list(shapes.values()):
                return [v for n, v in zip(shapes, value, strict=True) if n not in frozen.tensors]
            return list(map(trimmed, value))
        if not isinstance(value, dict):
            return value
        if "object" in value:
            return {"object": {name: trimmed(each) for name, each in value["object"].items()}}
        if "dict" in value:
            pairs = value["dict"]
            dropped = frozen.tensors if {key for key, _ in pairs} == shapes.keys() else ()
            return {"dict": [[key, trimmed(each)] for key, each in pairs if key not in dropped]}
        return value

    return trimmed(state)
