"""Twin-guided federated learning on Flower. Names load on first use, so importing this is quick."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

PACKAGES = ("simulation", "strategies", "predictor", "twins")
_EXPORTS = {
    "ClientAlgorithm": "strategies.protocol.client_algorithm",
    "CompressionSettings": "strategies.settings",
    "Config": "dtfl_flower.config.schema",
    "DeviceTurn": "strategies.protocol.client_algorithm",
    "DigitalTwin": "twins.store",
    "Experiment": "dtfl_flower.experiment",
    "FleetView": "strategies.channels.channel",
    "HardwareSettings": "twins.settings",
    "InputError": "twins.base.errors",
    "NodeSettings": "strategies.settings",
    "Planner": "strategies.planning.plan",
    "Predictor": "predictor.model",
    "PredictorSettings": "predictor.settings",
    "PruningSettings": "strategies.settings",
    "Replay": "dtfl_flower.replaying.driver",
    "RoundPlan": "strategies.planning.plan",
    "RoundSettings": "strategies.settings",
    "RoundState": "strategies.planning.plan",
    "Run": "dtfl_flower.records.folder",
    "ServerSettings": "strategies.settings",
    "ServerTurn": "strategies.protocol.client_algorithm",
    "TwinClient": "dtfl_flower.node.work",
    "TwinFedAvg": "strategies.twin.own_app",
    "TwinMod": "dtfl_flower.node.mod",
    "TwinSettings": "strategies.settings",
    "TwinStrategy": "strategies.twin.strategy",
    "Uplink": "twins.radio",
    "cache_dir": "dtfl_flower.config.cache",
    "comparison_table": "dtfl_flower.report.page",
    "describe_model": "dtfl_flower.tasks.models.description",
    "explain": "dtfl_flower.explaining.facts",
    "find_runs": "dtfl_flower.report.page",
    "load_config": "dtfl_flower.api",
    "replay": "dtfl_flower.replaying.driver",
    "run": "dtfl_flower.api",
    "run_sweep": "dtfl_flower.sweep.driver",
    "stopping_rule": "dtfl_flower.node.stopping",
    "stream": "twins.base.streams",
    "write_report": "dtfl_flower.report.page",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for package in PACKAGES:
        if (found := find_spec(package)) and found.submodule_search_locations is None:
            raise ImportError(f"rename {found.origin}: it hides dtfl-flower's package {package!r}")
    return getattr(import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__
