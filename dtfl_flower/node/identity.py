"""What a node says of itself. It is free of torch, so that a query is answered quickly."""

import difflib
import socket
import uuid
from contextlib import suppress
from typing import Any

from flwr.app import ConfigRecord, Context

from dtfl_flower.config.references import load_callable
from strategies.protocol.contract import NODE_LIMITS, Abilities, Introduction, UnusableReplyError
from twins.base.errors import InputError
from twins.probes import read_sensors
from twins.state import ABILITIES

READING_KEYS = [name.replace("_", "-") for name in NODE_LIMITS]
ABILITY_KEYS = [name.replace("_", "-") for name in ABILITIES]
NODE_KEYS = [
    "name",
    "data",
    "partition-id",
    "num-partitions",
    "telemetry",
    "share-hook",
    "cost-hook",
    "frequency-hook",
    *READING_KEYS,
    *ABILITY_KEYS,
]
MEMORY = "dtfl"


def partition_of(context: Context) -> tuple[int, int]:
    """Return which part of the run's data set this node holds, and how many parts there are."""
    own, total = (context.node_config.get(key) for key in ("partition-id", "num-partitions"))
    if not (isinstance(own, int) and isinstance(total, int) and 0 <= own < total):
        raise InputError(
            "the node config needs `data`, or integers 0 <= partition-id < num-partitions"
        )
    return own, total


def name_of(context: Context) -> str:
    if "name" in context.node_config:
        return str(context.node_config["name"])
    return (
        socket.gethostname()
        if "data" in context.node_config
        else f"node-{partition_of(context)[0]}"
    )


def abilities_of(context: Context, most: Abilities | None = None) -> Abilities:
    """The node config can take away from what the node's code can do, but not add to it."""
    allowed = []
    for key, able in zip(ABILITY_KEYS, most or Abilities(), strict=True):
        if not isinstance(value := context.node_config.get(key, True), bool):
            raise InputError(f"node config: {key} is true or false, not {value!r}")
        allowed.append(able and value)
    return Abilities(*allowed)


def describe_node(context: Context) -> dict[str, Any]:
    """Introduce a node that runs this project's ClientApp."""
    for key in context.node_config:
        # Other keys may be for other apps on the same SuperNode, so only near misses are errors.
        if key not in NODE_KEYS and (close := difflib.get_close_matches(key, NODE_KEYS, 1, 0.8)):
            raise InputError(f"node config: unknown key {key!r}; did you mean {close[0]!r}?")
    said = introduce(context, name_of(context), abilities_of(context))
    if "data" not in context.node_config:
        with suppress(InputError):  # Its first training says what is wrong.
            said["partition-id"], said["num-partitions"] = partition_of(context)
    return said


def _plausible(measured: dict[str, float]) -> dict[str, float]:
    """A faulty sensor is a missing one. It must not keep the node out of the run."""
    return {
        name: value
        for name, value in measured.items()
        if NODE_LIMITS[name][0] <= value <= NODE_LIMITS[name][1]
    }


def introduce(context: Context, name: str | None, abilities: Abilities) -> dict[str, Any]:
    """Measure, then let the node config and its `telemetry` callable add or override readings."""
    settings = context.node_config
    readings: dict[str, Any] = _plausible(read_sensors())
    readings |= {key.replace("-", "_"): settings[key] for key in READING_KEYS if key in settings}
    if reference := settings.get("telemetry"):
        for key, value in load_callable("telemetry", str(reference))().items():
            if key.replace("_", "-") not in READING_KEYS:
                raise InputError(f"telemetry: {key!r} is not one of {', '.join(READING_KEYS)}")
            readings[key.replace("-", "_")] = None if value is None else float(value)
    # Flower forgets a node's state when it restarts, which is how the server can tell.
    memory = context.state.config_records.get(MEMORY) or ConfigRecord({"session": uuid.uuid4().hex})
    context.state[MEMORY] = memory
    try:
        said = Introduction(name, str(memory["session"]), **readings, **abilities._asdict())
    except UnusableReplyError as error:
        raise InputError(f"node config or telemetry: {error}") from None
    return said.to_scalars()
