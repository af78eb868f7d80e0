"""A cell's `cell.json`, which marks a run as made by a sweep, and says from what."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dtfl_flower.config.migration import as_stored, earlier_defaults
from dtfl_flower.config.schema import Values

RECEIPT = "cell.json"
CELLS, SWEEP_STATE = "cells", ".sweep"
"""The folders in a sweep's own."""


@dataclass(frozen=True)
class Receipt:
    config: Values
    digests: dict[str, str]
    """Of the files and the code that the cell used, by key."""
    phase: str | None
    """0.1.0 did not record it."""

    def write(self, folder: Path) -> None:
        (folder / RECEIPT).write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")


def kept_defaults(sweep_folder: Path) -> Values:
    """Return the defaults of the earlier version that began this sweep, which all cells keep."""
    kept: Values = {}
    for folder in sweep_folder.glob(f"{CELLS}/*"):
        kept |= earlier_defaults(_saved(folder).get("config", {}))
    return kept


def _saved(folder: Path) -> dict[str, Any]:
    try:
        saved = json.loads((folder / RECEIPT).read_bytes())
        return saved | {"config": dict(saved["config"]), "digests": dict(saved["digests"])}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def read_receipt(folder: Path) -> Receipt | None:
    if saved := _saved(folder):
        return Receipt(as_stored(saved["config"]), saved["digests"], saved.get("phase"))
    return None
