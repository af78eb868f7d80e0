"""What a node's process keeps between messages: the run's settings, its model and its data.

Training works on copies of the model, so a reply still depends on its message alone.
"""

import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any

from flwr.app import Context
from torch import nn

from dtfl_flower.config.schema import Config, config_from_flower
from dtfl_flower.data.datasets import Dataset, shared_dataset
from dtfl_flower.data.partitions import Partition, WholeSet, partition
from dtfl_flower.data.schema import Schema
from dtfl_flower.data.validation import without_validation
from dtfl_flower.node.holding import agreed_schema, stamp_of
from dtfl_flower.node.identity import name_of, partition_of
from dtfl_flower.node.own_data import load_own_data
from dtfl_flower.tasks.classification import task_of
from dtfl_flower.training.clients import Clients
from twins.base.arrays import Shape
from twins.base.errors import InputError

_holding: dict[object, Clients] = {}
"""At most one. An `lru_cache` would hold the old data in memory while the new is read."""


def own_clients(context: Context) -> tuple[Clients, int]:
    """Return this node's clients object, and its device number within it."""
    config = _config(Path.cwd(), *context.run_config.items())
    source, agreed = context.node_config.get("data"), agreed_schema(context)
    if source:
        return _holding_clients(config, str(source), agreed), zlib.crc32(name_of(context).encode())
    if agreed or config.nodes_hold_data:
        raise InputError("the nodes hold this run's data, so the node config needs `data`")
    device, count = partition_of(context)
    return _partitioned_clients(config, count), device


@lru_cache(maxsize=1)
def _config(folder: Path, *run_config: tuple[str, Any]) -> Config:
    """Relative paths depend on the working `folder`, so it is part of the key."""
    return config_from_flower(dict(run_config))


@lru_cache(maxsize=1)
def _model(config: Config, input_shape: Shape, classes: int) -> nn.Module:
    return task_of(config).build_model(config.model, input_shape, classes, config.seed)


def _clients(config: Config, data: Dataset, split: Partition) -> Clients:
    model = _model(config, data.input_shape, data.num_classes)
    return Clients(model, data, split, config, config.seed, task_of(config))


@lru_cache(maxsize=1)
def _partitioned_clients(config: Config, count: int) -> Clients:
    data = shared_dataset(config)
    split = partition(data.y_train, config, count, config.seed, data.owners)
    split = without_validation(split, len(data.y_train), config.incentive, config.seed)
    return _clients(config, data, split)


def _holding_clients(config: Config, source: str, agreed: str) -> Clients:
    # The stamp is taken first, so a file that changes while it is read is read again.
    if (key := (config, agreed, stamp_of(source))) not in _holding:
        _holding.clear()
        schema = Schema.model_validate_json(agreed) if agreed else None
        data = load_own_data(source, config, schema, config.model)
        _holding[key] = _clients(config, data, WholeSet(len(data.y_train)))
    return _holding[key]
