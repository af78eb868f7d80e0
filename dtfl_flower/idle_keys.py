"""Finds the keys that a config does not use, so that no experiment is labelled by one."""

from dtfl_flower.config import FIELDS, HIERARCHIES, NAMED_FLEETS, Config
from dtfl_flower.registry import FLOWER_STRATEGIES, STRATEGIES

PARTITION_OF = {
    "dirichlet-alpha": "dirichlet",
    "dirichlet-balance": "dirichlet",
    "shards-per-client": "shards",
    "labels-per-client": "labels",
}
USERS_OF = {
    **{name: (name,) for name in STRATEGIES},
    "twin": ("twin", "twin-paper", "oracle"),
    "pruning": ("twin", "twin-paper", "oracle"),
    "heterofl": ("heterofl", "fedrolex"),
    "hierarchy": HIERARCHIES,
    "flower": FLOWER_STRATEGIES,
}
"""The strategies that read each topic."""


def idle_keys(config: Config) -> dict[str, str]:
    """Return each unused key with the reason. A strategy of the user's own may read any topic."""
    partition, strategy = config.partition, config.strategy
    idle = {
        key: f"partition is {partition}" for key, user in PARTITION_OF.items() if user != partition
    }
    for key in FIELDS:
        topic = key.rpartition(".")[0]
        if topic == "synthetic" and config.fleet not in ("auto", "synthetic"):
            idle[key] = "the fleet is not synthetic"
        elif topic == "square" and config.fleet != "square":
            idle[key] = "the fleet is not square"
        elif (
            topic == "incentive" and key != "incentive.scheme" and config.incentive.scheme == "none"
        ):
            idle[key] = "incentive.scheme is none"
        elif topic == "participants" and config.fleet == "real":
            idle[key] = "the fleet is real"
        elif config.has_edges and key in ("cohort-size", "local-epochs"):
            idle[key] = f"strategy is {strategy}"
        elif config.has_edges and config.hierarchy.guidance and topic in ("twin", "pruning"):
            continue
        elif topic == "trace" and config.fleet in NAMED_FLEETS:
            idle[key] = "the fleet is not a file"
        elif strategy in STRATEGIES + FLOWER_STRATEGIES and strategy not in USERS_OF.get(
            topic, [strategy]
        ):
            idle[key] = f"strategy is {strategy}"
    return idle
