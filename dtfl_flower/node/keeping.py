"""What a node's process keeps between messages: the run's settings, its model and its data.

Training works on copies of the model, so a reply still depends on its message alone.
"""

import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any

from flwr.app import Context

from dtfl_flower.config.schema import Config, config_from_flower
from dtfl_flower.config.task_kinds import reads_text
from dtfl_flower.data.datasets import Dataset, shared_dataset
from dtfl_flower.data.partitions import Partition, WholeSet, partition
from dtfl_flower.data.schema import Schema
from dtfl_flower.data.validation import without_validation
from dtfl_flower.node.frozen_cache import require_held
from dtfl_flower.node.holding import agreed_schema, stamp_of
from dtfl_flower.node.identity import name_of, partition_of
from dtfl_flower.node.own_data import load_own_data
from dtfl_flower.tasks.models.frozen import Frozen, exchanged_names
from dtfl_flower.training.clients import Clients
from dtfl_flower.training.task_choice import builder_of, task_of
from twins.base.arrays import Shape
from twins.base.errors import InputError

_Kept = tuple[Clients, Frozen]
"""Clients go on using the frozen weights that they began with, so each checksum has its own."""
_holding: dict[object, _Kept] = {}
"""At most one. An `lru_cache` would hold the old data in memory while the new is read."""


def own_clients(context: Context, checksum: str = "") -> tuple[Clients, int]:
    """Return this node's clients object, and its device number within it.

    `checksum` is of the frozen weights that the server requires, if it requires any."""
    config = _config_of(context)
    source, agreed = context.node_config.get("data"), agreed_schema(context)
    if source:
        device = zlib.crc32(name_of(context).encode())
        clients, frozen = _holding_clients(config, str(source), agreed, checksum)
    elif agreed or config.nodes_hold_data:
        raise InputError("the nodes hold this run's data, so the node config needs `data`")
    else:
        device, count = partition_of(context)
        clients, frozen = _partitioned_clients(config, count, checksum)
    require_held(frozen, checksum)
    return clients, device


def own_frozen(context: Context, input_shape: Shape, outputs: int) -> Frozen:
    """Return the frozen weights of the model that this node will train."""
    agreed, config = agreed_schema(context), _config_of(context)
    vocabulary = Schema.model_validate_json(agreed).vocabulary if agreed else 0
    if not agreed and reads_text(config, config.model):
        vocabulary = shared_dataset(config).schema.vocabulary
    return _built(config, input_shape, outputs, vocabulary)


def _config_of(context: Context) -> Config:
    return _config(Path.cwd(), *context.run_config.items())


@lru_cache(maxsize=1)
def _config(folder: Path, *run_config: tuple[str, Any]) -> Config:
    """Relative paths depend on the working `folder`, so it is part of the key."""
    return config_from_flower(dict(run_config))


@lru_cache(maxsize=1)
def _built(config: Config, input_shape: Shape, outputs: int, vocabulary: int) -> Frozen:
    model = builder_of(config, vocabulary)(config.model, input_shape, outputs, config.seed)
    return Frozen(model, exchanged_names(model))


def _clients(config: Config, data: Dataset, split: Partition) -> _Kept:
    frozen = _built(config, data.input_shape, data.schema.outputs, data.schema.vocabulary)
    task = task_of(config, data.schema)
    return Clients(frozen.model, data, split, config, config.seed, task), frozen


@lru_cache(maxsize=1)
def _partitioned_clients(config: Config, count: int, checksum: str) -> _Kept:
    data = shared_dataset(config)
    split = partition(data.y_train, config, count, config.seed, data.owners)
    split = without_validation(split, len(data.y_train), config.incentive, config.seed)
    return _clients(config, data, split)


def _holding_clients(config: Config, source: str, agreed: str, checksum: str) -> _Kept:
    # The stamp is taken first, so a file that changes while it is read is read again.
    if (key := (config, agreed, checksum, stamp_of(source))) not in _holding:
        _holding.clear()
        schema = Schema.model_validate_json(agreed) if agreed else None
        data = load_own_data(source, config, schema, config.model)
        _holding[key] = _clients(config, data, WholeSet(len(data.y_train)))
    return _holding[key]
