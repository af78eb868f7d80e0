"""Orders a run's nodes so that each is simulated with the part of the data that it held."""

import re
from typing import NamedTuple

from dtfl_flower.config.schema import MAX_CLIENTS
from dtfl_flower.records.folder import Run


class Placement(NamedTuple):
    devices: list[str]
    """By partition. One that no node held has a device that is never online."""
    is_known: bool


def placement_of(run: Run, heard: list[str], nodes_hold_data: bool) -> Placement:
    heard = sorted(heard, key=_naturally)
    if nodes_hold_data:
        return Placement(heard, True)
    said = run.telemetry.reindex(columns=["device", "partition_id", "num_partitions"]).dropna()
    said = said.groupby("device").last().astype(int)
    held, counts = dict(said.partition_id.items()), set(said.num_partitions)
    if not held:  # In 0.1.0 only a node's default name told.
        named = (re.fullmatch(r"node-([0-9]{1,6})", name) for name in heard)
        held = {match[0]: int(match[1]) for match in named if match}
        counts = {max(run.config.get("num-clients", 0), max(held.values(), default=0) + 1)}
    holders, count = {part: str(name) for name, part in held.items()}, max(counts)
    if len(counts) > 1 or len(holders) < len(heard) or not max(holders) < count <= MAX_CLIENTS:
        return Placement(heard, False)
    return Placement([holders.get(part, f"(partition {part})") for part in range(count)], True)


def _naturally(name: str) -> list[tuple[int, str]]:
    return [(len(part) * (i % 2), part) for i, part in enumerate(re.split(r"([0-9]+)", name))]
