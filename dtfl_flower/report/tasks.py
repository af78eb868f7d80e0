"""What makes a task. Times on different tasks do not compare."""

from contextlib import suppress

from dtfl_flower.config.idle_keys import idle_keys
from dtfl_flower.config.learning import DataSettings, PartitionSettings, TaskSettings
from dtfl_flower.config.schema import FIELDS, make_config
from dtfl_flower.report.series import Series, setting_text
from twins.base.errors import InputError

TOPICS = ("hardware", "synthetic", "square", "trace", "participants")
HIERARCHY_KEYS = (
    "hierarchy.edges",
    "hierarchy.budget-j",
    "hierarchy.backhaul-mbps",
    "hierarchy.cloud-s",
)
TASK_KEYS = {
    "evaluate-every",  # The target is judged on three evaluations in a row.
    "model",
    "model-mbit",
    "fleet",
    "uplink",
    "latency-s",
    "server-mbps",
    "num-clients",
    *HIERARCHY_KEYS,
    *(key for key in FIELDS if key.rpartition(".")[0] in TOPICS),
    *(
        name.replace("_", "-")
        for group in (DataSettings, TaskSettings, PartitionSettings)
        for name in group.model_fields
    ),
}


def task(series: Series) -> dict[str, str]:
    """Return the settings of the task, but for those that the others leave without effect."""
    settings = {key: value for key, value in series.settings.items() if key in TASK_KEYS}
    idle: set[str] = set()
    with suppress(InputError):  # A run's config.toml may hold anything.
        # Under a strategy that has edges and payments, only the task can make a key idle.
        everything = {"strategy": "hierarchical", "incentive.scheme": "ebflim"}
        idle.update(idle_keys(make_config(settings | everything)))
    # A target can be spelt in two ways.
    settings |= {"metric": series.metric.name, "target": series.target}
    return {key: setting_text(value) for key, value in settings.items() if key not in idle}
