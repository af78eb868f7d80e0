"""Strategies by name. It imports no strategy, so that a wrong name fails quickly."""

import tomllib
from typing import Any

from dtfl_flower.config.references import is_reference, load_callable
from dtfl_flower.config.schema import HIERARCHIES, suggestion
from twins.base.errors import InputError

STRATEGIES = {
    "twin": ("twin", "twin", "pruning"),
    "twin-paper": ("twin", "twin", "pruning"),
    "fedavg": ("fedavg",),
    "over-selection": ("over_selection", "over-selection"),
    "oort": ("oort", "oort"),
    "fedcs": ("fedcs", "fedcs"),
    "power-of-choice": ("power_of_choice", "power-of-choice"),
    "refl": ("refl", "refl"),
    "oracle": ("oracle", "twin", "pruning"),
    "heterofl": ("halving", "heterofl"),
    "fedrolex": ("halving", "heterofl"),
    "federated-dropout": ("dropout", "federated-dropout"),
    "fedbuff": ("fedbuff", "fedbuff"),
    "pyramidfl": ("pyramidfl", "pyramidfl", "oort"),
    "fedbalancer": ("fedbalancer", "fedbalancer", "oort"),
    "pisces": ("pisces", "pisces"),
    **dict.fromkeys(HIERARCHIES, ("hierarchy", "hierarchy")),
}
"""For each name, the function of `running.catalogue` that builds it, and the topics it reads."""

FLOWER_STRATEGIES = (
    "Bulyan",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedMedian",
    "FedProx",
    "FedTrimmedAvg",
    "FedYogi",
    "Krum",
    "MultiKrum",
    "QFedAvg",
)


def require_strategy(name: str) -> None:
    names = (*STRATEGIES, *FLOWER_STRATEGIES)
    if is_reference(name):
        load_callable("strategy", name)
    elif name not in names:
        raise InputError(
            f"strategy: unknown name {name!r}{suggestion(name, names) or '.'} "
            f"Choose from {', '.join(names)} or module:callable"
        )


def flower_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = tomllib.loads(f"arguments = {{ {text} }}")["arguments"]
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"flower.arguments = {text!r}: it should read like 'eta=0.01, tau=0.001'"
        ) from error
    return {name.replace("-", "_"): value for name, value in arguments.items()}
