"""Brings settings that an earlier version stored up to date."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

TWIN_START_WIDTH = 0.25
OLD_CLOCK = {"latency-s": 0.0, "link-sensor": True}
"""What 0.1.0 simulated, which had neither key."""
EARLIER_WAYS = {
    "compression.up-bits": 32,
    "compression.down-bits": 32,
    "averaging": 0.0,
    "fedcs.uploads": "parallel",
}
"""What runs did before there were these keys."""
KEPT = {*OLD_CLOCK, *EARLIER_WAYS}
"""A resumed run keeps its own values of these, although their defaults have changed."""
STOPPING_KEYS = {
    "twin.stop-in-time": ("twin", "twin-paper", "oracle"),
    "fedcs.stop-in-time": ("fedcs",),
}
"""What `stop-in-time` replaces, with the strategies that read each."""


def grows_by_default(values: Mapping[str, Any]) -> bool:
    """Say whether this is `twin` or `oracle`, with nested sub-models of sizes that may change."""
    paper = values.get("strategy") == "twin-paper"
    return (
        values.get("strategy", "twin") in ("twin", "twin-paper", "oracle")
        and values.get("pruning.mode", "after-training" if paper else "structured") == "structured"
        and values.get("pruning.units", "magnitude") in ("magnitude", "prefix")
        and values.get("pruning.min-width") != 1
        and (
            values.get("predictor.features", "seven" if paper else "full") == "full"
            or values.get("strategy") == "oracle"
        )
    )


def upgraded(values: Mapping[str, Any]) -> dict[str, Any]:
    """Runs stored a strategy's keys whether or not it was theirs."""
    values = dict(values)
    for key, readers in STOPPING_KEYS.items():
        if (stops := values.pop(key, None)) is not None and values.get(
            "strategy", "twin"
        ) in readers:
            values.setdefault("stop-in-time", stops)
    if (width := values.pop("twin.start-width", None)) is not None:
        carried = grows_by_default(values) and width != TWIN_START_WIDTH
        values.setdefault("start-width", width if carried else 0.0)
    return values


def earlier_defaults(values: Mapping[str, Any], is_first_release: bool = False) -> dict[str, Any]:
    """Return what the version that stored these settings did, where it had no key for that."""
    if is_first_release or "twin.start-width" in values:
        return EARLIER_WAYS | (OLD_CLOCK if values.get("fleet") != "real" else {})
    return EARLIER_WAYS if "twin.stop-in-time" in values else {}


def as_stored(values: Mapping[str, Any], folder: Path | None = None) -> dict[str, Any]:
    """If a user has shortened the config of a run of 0.1.0, the run is still known by its `folder`,
    in which later versions store a task."""
    is_first_release = bool(
        folder
        and any(folder.glob("checkpoint/*.safetensors"))
        and not (folder / "task.json").exists()
    )
    return upgraded({**earlier_defaults(values, is_first_release), **values})
