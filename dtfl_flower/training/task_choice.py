"""Puts together the task that a config and its data imply."""

from dataclasses import replace
from functools import partial

from dtfl_flower.config.conflicts import require_fit
from dtfl_flower.config.learning import PRETRAINED
from dtfl_flower.config.references import is_reference
from dtfl_flower.config.schema import Config
from dtfl_flower.config.task_kinds import kind_of, own_task
from dtfl_flower.data.schema import Schema
from dtfl_flower.tasks.classification import CLASSIFICATION
from dtfl_flower.tasks.models.built_in import build_model
from dtfl_flower.tasks.next_token import NEXT_TOKEN
from dtfl_flower.tasks.own import with_own_parts
from dtfl_flower.tasks.regression import regression
from dtfl_flower.tasks.task import Builder, Task


def builder_of(config: Config, vocabulary: int = 0) -> Builder:
    """A node needs no data for this, but for the `vocabulary` of a model over characters."""
    per_position = kind_of(config) == "next-token"
    if config.model.startswith(PRETRAINED):
        from dtfl_flower.tasks.adapters.building import build_adapted

        return partial(build_adapted, config.lora, per_position)
    return partial(build_model, vocabulary=vocabulary, per_position=per_position)


def task_of(config: Config, schema: Schema) -> Task:
    require_fit(config, schema.kind)
    task = CLASSIFICATION if schema.classes else NEXT_TOKEN
    if targets := schema.targets:
        task = regression(*zip(*((t.mean, t.deviation, t.name) for t in targets), strict=True))
    if is_reference(config.task):
        task = with_own_parts(task, own_task(config.task), config.task)
    return replace(task, build_model=builder_of(config, schema.vocabulary))
