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
    text = _updated(before, config, path) if before else tomli_w.dumps(config.model_dump())
    if text != before:
        with replacing(path) as scratch:
            scratch.write_bytes(text.encode())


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
