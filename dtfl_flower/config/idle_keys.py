"""Finds the keys that a config does not use, so that no experiment is labelled by one."""

from dtfl_flower.config.learning import PRETRAINED
from dtfl_flower.config.registry import FLOWER_STRATEGIES, STRATEGIES
from dtfl_flower.config.schema import FIELDS, NAMED_FLEETS, Config

PARTITION_OF = {
    "dirichlet-alpha": "dirichlet",
    "dirichlet-balance": "dirichlet",
    "shards-per-client": "shards",
    "labels-per-client": "labels",
}
READ_BY = {name: topics for name, (_, *topics) in STRATEGIES.items()}
READ_BY |= {name: ["flower"] for name in FLOWER_STRATEGIES}
STRATEGY_TOPICS = {topic for topics in READ_BY.values() for topic in topics}
SEARCH_KEYS = ("hierarchy.v", "hierarchy.rho", "hierarchy.latency-unit-s", "hierarchy.temperature")
NETWORK_KEYS = ("latency-s", "server-mbps", "server-s", "start-s", "busy-stragglers", "link-sensor")
MOMENTS = {
    "server.beta1": ["momentum", "adam", "yogi"],
    **{f"server.{name}": ["adam", "yogi"] for name in ("beta2", "epsilon")},
}
PAYMENT_KEYS = ("participants.inflating", "participants.adaptation")


def idle_keys(config: Config) -> dict[str, str]:
    """Return each unused key with the reason. A strategy of the user's own may read any topic."""
    return {key: why for key in FIELDS if (why := _why_idle(key, config))}


def _why_idle(key: str, config: Config) -> str | None:
    topic, strategy, fleet = key.rpartition(".")[0], config.strategy, config.fleet
    guided = config.has_edges and config.hierarchy.guidance and topic in ("twin", "pruning")
    paying = (topic == "incentive" and key != "incentive.scheme") or key in PAYMENT_KEYS
    others = topic in STRATEGY_TOPICS and topic not in READ_BY.get(strategy, [topic])
    adapted = config.model.startswith(PRETRAINED)
    reasons = {
        f"partition is {config.partition}": PARTITION_OF.get(key, config.partition)
        != config.partition,
        "the fleet is not synthetic": topic == "synthetic" and fleet not in ("auto", "synthetic"),
        "the fleet is not square": topic == "square" and fleet != "square",
        "the fleet is not a file": topic == "trace" and fleet in NAMED_FLEETS,
        "the fleet is real": (topic == "participants" or key in NETWORK_KEYS) and fleet == "real",
        "the paper's allocation has no scouts": key in ("twin.scouts", "twin.fair-cohort")
        and config.twin.allocation == "least-pruning",
        "the model is not pre-trained": topic == "lora" and not adapted,
        "adapters have one scaling for all ranks": key.endswith(".scaling") and adapted,
        "local-steps is set": key == "local-epochs" and bool(config.local_steps),
        f"server.optimiser is {config.server.optimiser}": key in MOMENTS
        and config.server.optimiser not in MOMENTS[key],
        "devices share no band": key == "fedcs.uploads" and config.uplink == "independent",
        "guided edges always stop in time": key == "stop-in-time"
        and config.has_edges
        and config.hierarchy.guidance,
        "schedule is constant": key.startswith("schedule-") and config.schedule == "constant",
        "incentive.scheme is none": paying and config.incentive.scheme == "none",
        f"strategy is {strategy}": (others and not guided)
        or (config.has_edges and key in ("cohort-size", "local-epochs", "local-steps"))
        or (strategy in ("game", "hierfavg") and key in SEARCH_KEYS),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
