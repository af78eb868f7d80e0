"""Reads LEAF's JSON files (Caldas et al., 2018), whose users are the clients."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.config.learning import DataSettings
from dtfl_flower.data.preprocessing import require_room, with_gaps
from dtfl_flower.data.sources.columns import CLIENTS, NOTES, Examples
from dtfl_flower.data.sources.images import IMAGE_SUFFIXES
from simulation.tables.errors import DataError
from twins.base.errors import InputError

FEMNIST_SHAPE = (28, 28)
CHARACTERS = 128


def read_leaf(splits: dict[str, list[Path]], settings: DataSettings) -> Examples:
    if settings.label_column not in ("", "y") or settings.client_column not in (
        "",
        "user",
        "users",
    ):
        raise DataError("label-column and client-column: in LEAF's files they are y and users")
    found: Examples = {}
    for split, files in splits.items():
        inputs: list[NDArray[Any]] = []
        users, labels, size = [], [], 0
        for path in files:
            for user, x, y in _users(path):
                if inputs and x.shape[1:] != inputs[0].shape[1:]:
                    raise InputError(f"{path}, user {user}: its examples differ from the others'")
                require_room(size := size + x.size, str(path.parent))
                users += [user] * len(y)
                inputs.append(x)
                labels += y
        if not inputs:
            raise DataError(f"{files[0].parent}: holds no examples")
        found |= {f"x_{split}": np.concatenate(inputs), f"y_{split}": np.array(with_gaps(labels))}
        found.setdefault(CLIENTS, np.array(users))
    return found | {NOTES: [f"LEAF's {len(set(found[CLIENTS])):,} users are the clients."]}


def _users(path: Path) -> list[tuple[str, NDArray[Any], list[Any]]]:
    try:
        users = sorted(json.loads(path.read_bytes())["user_data"].items())
        pairs = [(user, own["x"], own["y"]) for user, own in users if len(own["y"])]
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not a readable JSON file ({error})") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path}: needs user_data, with x and y for each user") from error
    return [(user, _inputs(x, y, f"{path}, user {user}"), y) for user, x, y in pairs]


def _inputs(x: Any, y: Any, source: str) -> NDArray[Any]:
    """Return numbers as they are, FEMNIST's as images, and text as character codes."""
    if not (isinstance(x, list) and isinstance(y, list) and len(x) == len(y)):
        raise InputError(f"{source}: x and y need to be lists of one length")
    try:
        if all(isinstance(each, str) and not each.lower().endswith(IMAGE_SUFFIXES) for each in x):
            return np.array([list(map(ord, text)) for text in x]).clip(max=CHARACTERS - 1)
        np.array(y)
        inputs = np.array(x, np.float32)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{source}: examples must be numbers, or texts of one length, with one label each; "
            "prepare others with module:callable"
        ) from error
    is_image = inputs.shape[1:] == (np.prod(FEMNIST_SHAPE),)
    return inputs.reshape(-1, *FEMNIST_SHAPE) if is_image else inputs
