"""What a node says of itself. It is free of torch, so that a query is answered quickly."""

from typing import Any

from flwr.app import Context

from strategies.directory import introduction
from twins.errors import InputError
from twins.probes import read_sensors


def partition_of(context: Context) -> tuple[int, int]:
    """Return which part of the training set this node holds, and how many parts there are."""
    own, total = (context.node_config.get(key) for key in ("partition-id", "num-partitions"))
    if not (isinstance(own, int) and isinstance(total, int) and 0 <= own < total):
        raise InputError("the node config needs integers 0 <= partition-id < num-partitions")
    return own, total


def describe_node(context: Context, samples: int | None = None) -> dict[str, Any]:
    name = context.node_config.get("name") or f"node-{partition_of(context)[0]}"
    return introduction(str(name), read_sensors(), samples)
