"""Puts together the task that a config and its data imply."""

from dataclasses import replace

from dtfl_flower.config.schema import Config
from dtfl_flower.data.schema import Schema
from dtfl_flower.tasks.classification import CLASSIFICATION
from dtfl_flower.tasks.models.built_in import build_model
from dtfl_flower.tasks.task import Builder, Task


def builder_of(config: Config) -> Builder:
    """A node needs no data for this."""
    return build_model


def task_of(config: Config, schema: Schema) -> Task:
    return replace(CLASSIFICATION, build_model=builder_of(config))
