"""A cell's `cell.json`, which marks a run as made by a sweep, and says from what."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from dtfl_flower.config.migration import as_stored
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


def has_old_clock(sweep_folder: Path) -> bool:
    """Say whether 0.1.0 began this sweep, whose cells must then all keep its clock."""
    receipts = map(read_receipt, sweep_folder.glob(f"{CELLS}/*"))
    return any(receipt and receipt.phase is None for receipt in receipts)


def read_receipt(folder: Path) -> Receipt | None:
    try:
        saved = json.loads((folder / RECEIPT).read_bytes())
        return Receipt(as_stored(saved["config"]), dict(saved["digests"]), saved.get("phase"))
    except (OSError, ValueError, KeyError, TypeError):
        return None
