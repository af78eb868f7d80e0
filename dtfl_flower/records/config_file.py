"""Writes a run's `config.toml`, and keeps the comments and layout that a user has given it."""

from pathlib import Path
from typing import Any

import tomli_w
import tomlkit

from dtfl_flower.config.migration import upgraded
from dtfl_flower.config.schema import Config, read_values
from twins.base.storage import replacing


def write_config(config: Config, path: Path) -> None:
    before = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
    text = _updated(before, config, path) if before else _new(config, path.parent)
    if text != before:
        with replacing(path) as scratch:
            scratch.write_bytes(text.encode())


def _new(config: Config, folder: Path) -> str:
    """A file in the run's own folder is named from there, so that the folder can be moved."""
    values = config.model_dump()
    for key in ("fleet", "dataset"):
        if Path(values[key]).parent == folder.resolve():
            values[key] = Path(values[key]).name
    return tomli_w.dumps(values)


def _updated(text: str, config: Config, path: Path) -> str:
    document, saved = tomlkit.parse(text), upgraded(read_values(path))
    for key, value in config.values().items():
        if saved.get(key) != value:
            topic, dot, name = key.rpartition(".")
            table: Any = document
            if dot and key not in document:
                table = document.setdefault(topic, {})
            table[key if table is document else name] = value
    return tomlkit.dumps(document)
