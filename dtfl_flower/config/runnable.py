"""The checks of a config that need no data, for a run and for each cell of a sweep."""

from pathlib import Path

from dtfl_flower.config.conflicts import require_fit, require_strategy_fit
from dtfl_flower.config.learning import BUILT_IN_DATASETS, BUILT_IN_MODELS, ON_NODES, PRETRAINED
from dtfl_flower.config.metrics import AUTO, METRICS
from dtfl_flower.config.references import is_reference, load_callable, references_in
from dtfl_flower.config.registry import require_strategy
from dtfl_flower.config.schema import Config, require_files, suggestion
from dtfl_flower.config.task_kinds import kind_of
from twins.base.errors import InputError


def require_runnable(config: Config) -> None:
    require_files(config)
    for key, name in references_in(config.values()).items():
        load_callable(key, name)
    require_strategy(config.strategy)
    require_strategy_fit(config)
    require_fit(config, kind_of(config))
    _require_model(config.model)
    _require_dataset(config.dataset)
    if config.metric != AUTO and not is_reference(config.task):
        if config.metric not in METRICS:
            hint = suggestion(config.metric, METRICS)
            raise InputError(f"metric: unknown name {config.metric!r}{hint}")
        config.goal(METRICS)  # Whether the task has it is known only with the data.


def _require_model(name: str) -> None:
    if not (name in BUILT_IN_MODELS or is_reference(name) or name.startswith(PRETRAINED)):
        raise InputError(
            f"model: unknown name {name!r}{suggestion(name, BUILT_IN_MODELS) or '.'} "
            f"Choose from {', '.join(BUILT_IN_MODELS)}, hf:OWNER/NAME or module:callable"
        )


def _require_dataset(name: str) -> None:
    is_bare_name = Path(name).name == name and not is_reference(name)
    if is_bare_name and name not in (*BUILT_IN_DATASETS, ON_NODES):
        raise InputError(
            f"dataset: unknown name {name!r}{suggestion(name, BUILT_IN_DATASETS) or '.'} "
            "Write a Hugging Face name as owner/name, and a folder as ./name"
        )
