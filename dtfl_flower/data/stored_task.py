"""A run's `task.json`: what its model takes and gives, so that the model outlives the data."""

from pathlib import Path

from pydantic import ValidationError

from dtfl_flower.config.schema import Config
from dtfl_flower.data.census import Stated
from dtfl_flower.data.schema import Schema
from twins.base.errors import InputError

FORMAT_VERSION = 1
TASK = "task.json"
RULES = 3
"""How data is read. Version 1 took identifiers for inputs and any first row for a header, and
gave clients to devices in order. Until version 3, all labels were classes. A run keeps the version
that it began with."""


class StoredTask(Stated):
    format_version: int = FORMAT_VERSION
    rules: int = RULES
    on_nodes: bool = False
    data: Schema

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"


def read_task(folder: Path) -> StoredTask | None:
    """Return None for a run that has not begun, or is from before there was this file."""
    path = folder / TASK
    try:
        task = StoredTask.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".lstrip(": ")
        raise InputError(f"{path}: is damaged, or from a newer dtfl-flower ({cause})") from None
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: cannot be read ({error})") from error
    if task.format_version > FORMAT_VERSION or task.rules > RULES:
        raise InputError(f"{path}: written by a newer dtfl-flower; upgrade to open it")
    return task


def has_begun(folder: Path) -> bool:
    """Say whether resuming would go on from something, rather than start again."""
    return any(
        (folder / name).exists() for name in ("checkpoint/state.safetensors", "summary.json")
    )


def rules_of(config: Config) -> int:
    if not (config.resume and has_begun(Path(config.resume))):
        return RULES
    task = read_task(Path(config.resume))
    return task.rules if task else 1
