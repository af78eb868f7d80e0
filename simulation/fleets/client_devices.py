"""Gives each client that the data names the fleet's device of that name."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from simulation.fleets.trace_logs import some_of
from twins.base.arrays import Ints
from twins.base.errors import InputError


def device_order(path: Path, devices: list[str], clients: Sequence[object]) -> Ints | None:
    """Return each client's device and then the other devices, or None if no name matches."""
    names = [str(client) for client in clients]
    found: dict[str, int] = {}
    for spelling in (str, _plain):
        taken = set(found.values())
        free: dict[str, list[int]] = {}
        for device, name in enumerate(devices):
            if device not in taken:
                free.setdefault(spelling(name), []).append(device)
        for name in names:
            if name not in found and len(free.get(spelling(name), ())) == 1:
                (found[name],) = free.pop(spelling(name))
    if not found:
        pairs = [f"{client} is on {device}" for client, device in zip(names, devices, strict=False)]
        logging.getLogger("dtfl").warning(
            "No client of client-column names a device of %s, so they are matched in order: %s",
            path,
            some_of(pairs, 3),
        )
        return None
    order = [found[name] for name in names if name in found]
    others = np.delete(np.arange(len(devices)), order)
    if lost := [name for name in names if name not in found]:
        spare = some_of([devices[device] for device in others]) or "none"
        raise InputError(
            f"client-column: {path} has devices named as {len(found):,} of the {len(names):,} "
            f"clients, but none named {some_of(lost)} (its other devices: {spare}); "
            "give every client a device of its name"
        )
    return np.append(order, others)


def _plain(name: str) -> str:
    """Data may hold `007` as the number 7 or 7.0, and file systems decompose accents."""
    number = re.fullmatch(r"0*([0-9]+)(\.0*)?", name.strip())
    return number[1] if number else unicodedata.normalize("NFC", name.strip())
