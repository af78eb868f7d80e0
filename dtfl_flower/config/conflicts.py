"""Settings that cannot work with a kind of task, or with a strategy."""

from dtfl_flower.config.learning import BUILT_IN_MODELS, GRU, Kind
from dtfl_flower.config.references import is_reference
from dtfl_flower.config.schema import DEFAULTS, Config
from dtfl_flower.config.suited import usual_optimiser
from dtfl_flower.config.task_kinds import own_task, reads_text
from twins.base.errors import InputError

NEED_CLASSES = ("classes", "incentive.scheme", "participants.mislabelling")


def require_fit(config: Config, kind: Kind) -> None:
    """Under `auto`, ask again once the labels have decided."""
    values = config.values()
    changed = [key for key, value in values.items() if value != DEFAULTS[key]]
    if kind not in ("auto", "classification"):
        _refuse(changed, NEED_CLASSES, f"needs classes, but the task is {kind}")
    if not reads_text(config, config.model):
        _refuse(
            changed, ("text-length",), f"is for text, which the model {config.model} does not read"
        )
    elif config.model in BUILT_IN_MODELS and config.model != GRU:
        asking = "text-column" if config.text_column else "task"
        raise InputError(
            f"{asking}: the model {config.model} cannot read text; set model to {GRU}, "
            "hf:OWNER/NAME or module:callable"
        )
    else:
        _refuse(changed, ("input-shape",), "is not for text; set text-length")
    if is_reference(config.task) and hasattr(own_task(config.task), "optimiser"):
        keys = ("momentum", "optimiser")[: 1 + (config.optimiser != usual_optimiser(values))]
        _refuse([*changed, "optimiser"], keys, f"the task {config.task} has its own optimiser")


def require_strategy_fit(config: Config) -> None:
    if config.pyramidfl.least_dropout > config.pyramidfl.most_dropout:
        raise InputError("pyramidfl.least-dropout: it cannot exceed pyramidfl.most-dropout")
    if config.strategy == "fedbalancer" and config.client != "plain":
        raise InputError(
            f'client = "{config.client}" cannot go with strategy = "fedbalancer", whose devices '
            "keep a state of their own"
        )


def _refuse(changed: list[str], keys: tuple[str, ...], cause: str) -> None:
    if found := [key for key in keys if key in changed]:
        raise InputError(f"{found[0]}: {cause}")
