"""The settings under which a real run is simulated."""

from collections.abc import Mapping
from typing import Any

from dtfl_flower.config.metrics import OFF
from dtfl_flower.config.schema import DEFAULTS, IMPLIED_KEYS, Values, make_config
from dtfl_flower.records.folder import Run
from dtfl_flower.replaying.fit import FittedFleet
from dtfl_flower.replaying.stand_in import CLIENTS, target_columns
from twins.base.errors import InputError

OF_THE_FLEET = ("fleet", "resume", "trace.", "hardware.gflops")
"""Keys and topics that a replay settles itself."""
IDLE_ON_NODES = ("engine", "api", "out-dir", "latency-s", "server-mbps", "participants.")
"""They played no part in the real run's times, or played it through the measured rates."""
OF_OWN_DATA = ("dataset", "data-dir", "input-shape", "classes", "incentive.validation-data")
OF_A_SOURCE = ("label-column", "client-column", "input-columns", "partition", "samples-per-client")


def require_changeable(overrides: Mapping[str, Any]) -> None:
    for key in overrides:
        if key.startswith(OF_THE_FLEET):
            raise InputError(f"{key}: a replay runs afresh on the fleet that it fits; leave it out")


def needs_stand_in(run: Run, overrides: Mapping[str, Any]) -> bool:
    return make_config(run.config).nodes_hold_data and "dataset" not in overrides


def clock_values(run: Run, fitted: FittedFleet) -> Values:
    """Return what the simulated clock needs besides the fleet file."""
    return {
        "uplink": run.config["uplink"],
        "link-sensor": bool(run.telemetry.link_mbps.notna().any()),
        "busy-stragglers": True,
        "start-s": fitted.server.start_s,
        "server-s": fitted.server.round_s,
    }


def replay_values(run: Run, fitted: FittedFleet, overrides: Mapping[str, Any]) -> Values:
    """Return the settings of the replay, but for the paths of the files in its folder."""
    real = make_config(run.config)
    dropped = (*OF_THE_FLEET, *IDLE_ON_NODES, *OF_OWN_DATA * real.nodes_hold_data)
    # What the run's strategy implied must not bind another strategy.
    implied = make_config({"strategy": real.strategy}).values()
    values = {
        key: value
        for key, value in real.values().items()
        if not key.startswith(dropped) and not (key in IMPLIED_KEYS and value == implied[key])
    }
    values |= {
        "partition": real.partition,
        "num-clients": len(fitted.examples),
        **clock_values(run, fitted),
    }
    if (run.folder / "exchanges.csv").exists():  # Its rates are of the bytes that really went.
        values["model-mbit"] = DEFAULTS["model-mbit"]
    if needs_stand_in(run, overrides):
        values = {key: value for key, value in values.items() if key not in OF_A_SOURCE}
        values |= {"client-column": CLIENTS, "target": OFF, "target-accuracy": 0.0}
        values |= {"evaluate-devices": False, "fine-tune-steps": 0, "text-column": ""}
        if real.task == "auto":  # Random labels would not tell.
            values["task"] = run.data.schema.kind
        values["label-column"] = ", ".join(target_columns(run.data.schema))
        values["num-server-rounds"] = int(run.rounds["round"].max())
    values |= overrides
    return values | {"num-clients": values["num-clients"] or len(fitted.examples)}
