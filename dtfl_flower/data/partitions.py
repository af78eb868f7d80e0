"""Splits a training set over devices."""

import hashlib
import logging
import warnings
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.config.cache import cache_dir
from dtfl_flower.config.learning import PartitionSettings
from dtfl_flower.data.datasets import Owners
from dtfl_flower.data.sources.hub import quiet_datasets
from dtfl_flower.data.targets import strata_of
from twins.base.arrays import Arrays, Ints
from twins.base.errors import InputError
from twins.base.storage import cached_arrays
from twins.base.streams import stream

BY_LABEL = ("dirichlet", "shards", "labels")


class Partition(Protocol):
    """Which training examples each device holds."""

    @property
    def sizes(self) -> Ints:
        """How many each device holds; some may hold none."""

    def indices(self, device: int) -> Ints:
        """Return one device's rows of the training set."""


@dataclass(frozen=True)
class _DisjointPartition:
    sizes: Ints
    starts: Ints
    rows: Ints
    """Grouped by device and shuffled within each, so a device's first rows are a random subset."""

    def indices(self, device: int) -> Ints:
        start = self.starts[device]
        return self.rows[start : start + self.sizes[device]].copy()


@dataclass(frozen=True)
class _SampledPartition:
    sizes: Ints
    num_examples: int
    seed: int

    def indices(self, device: int) -> Ints:
        generator = stream(self.seed, "sampled partition", device)
        return generator.choice(self.num_examples, int(self.sizes[device]), replace=False)


@dataclass(frozen=True)
class WholeSet:
    """A node's own data, all of which is its own whatever its number."""

    size: int

    @property
    def sizes(self) -> Ints:
        return np.array([self.size])

    def indices(self, device: int) -> Ints:
        return np.arange(self.size)


def partition(
    y: NDArray[Any],
    settings: PartitionSettings,
    num_clients: int,
    seed: int,
    owners: Owners | None = None,
) -> Partition:
    """Split the examples that have the labels `y` over `num_clients` devices."""
    labels = strata_of(y)
    if y.ndim > 1 and y.dtype.kind != "f" and settings.partition in BY_LABEL:
        raise InputError(
            f"partition: {settings.partition!r} goes by labels, which next-token prediction lacks; "
            "use 'iid', or client-column"
        )
    if settings.partition == "column":
        return _by_owner(owners, settings.samples_per_client or len(labels), num_clients, seed)
    _require_possible(labels, settings, num_clients)
    cap = settings.samples_per_client
    if settings.partition == "sampled":
        return _SampledPartition(np.full(num_clients, cap, np.int64), len(labels), seed)
    key = {
        "labels": hashlib.sha256(np.ascontiguousarray(labels, np.int64).data).hexdigest(),
        "settings": PartitionSettings.part_of(settings).model_dump(exclude={"samples_per_client"}),
        "num_clients": num_clients,
        "seed": seed,
        # A server and its clients must agree, whichever of them has a cache from before an upgrade.
        "flwr_datasets": version("flwr-datasets"),
    }
    split = cached_arrays(
        cache_dir(), "partition", key, lambda: _split(labels, settings, num_clients, seed)
    )
    sizes = split["sizes"]
    starts = np.cumsum(sizes) - sizes
    return _DisjointPartition(np.minimum(sizes, cap or len(labels)), starts, split["rows"])


def _by_owner(owners: Owners | None, cap: int, num_clients: int, seed: int) -> Partition:
    if owners is None:
        raise InputError("partition: 'column' needs client-column, which names the clients")
    if len(owners.names) != num_clients:
        logging.getLogger("dtfl").warning(
            "client-column names %d clients for %d devices, so some devices hold %s",
            len(owners.names),
            num_clients,
            "no data" if len(owners.names) < num_clients else "several",
        )
    devices = owners.codes % num_clients
    rows = stream(seed, "partition").permutation(len(devices))
    rows = rows[np.argsort(devices[rows], kind="stable")]
    sizes = np.bincount(devices, minlength=num_clients)
    return _DisjointPartition(np.minimum(sizes, cap), np.cumsum(sizes) - sizes, rows)


def _require_possible(labels: Ints, settings: PartitionSettings, num_clients: int) -> None:
    examples = f"the {len(labels):,} training examples"
    if num_clients < 1:
        raise InputError(f"num-clients: must be at least 1, not {num_clients}")
    if settings.partition == "sampled":
        if not 1 <= settings.samples_per_client <= len(labels):
            raise InputError(
                f"samples-per-client: partition 'sampled' needs a number from 1 to {examples}, "
                f"not {settings.samples_per_client}"
            )
    elif num_clients > len(labels):
        raise InputError(
            f"num-clients: {num_clients:,} devices are more than {examples}; "
            "use partition 'sampled' with samples-per-client"
        )
    if settings.partition == "shards" and num_clients * settings.shards_per_client > len(labels):
        raise InputError(
            f"shards-per-client: {settings.shards_per_client} shards for each of "
            f"{num_clients:,} devices are more than {examples}"
        )
    if settings.partition == "labels" and settings.labels_per_client > len(np.unique(labels)):
        raise InputError(
            f"labels-per-client: {settings.labels_per_client} is more than the "
            f"{len(np.unique(labels))} classes of the training set"
        )


def _split(labels: Ints, settings: PartitionSettings, num_clients: int, seed: int) -> Arrays:
    from datasets import Dataset

    generator = stream(seed, "partition")
    # The partitioners cut runs of neighbouring rows, and files are often sorted.
    rows = generator.permutation(len(labels))
    partitioner = _partitioner(settings, num_clients, int(generator.integers(2**32)))
    with quiet_datasets(), warnings.catch_warnings(action="ignore"):
        partitioner.dataset = Dataset.from_dict({"row": rows, "label": labels[rows]})
        try:
            shares = [partitioner.load_partition(device)[:]["row"] for device in range(num_clients)]
        except ValueError as error:
            if settings.partition != "labels":
                raise
            raise InputError(
                "labels-per-client: a class has fewer examples than devices that should hold it; "
                "lower labels-per-client or num-clients"
            ) from error
    return {
        "sizes": np.array([len(share) for share in shares], np.int64),
        "rows": np.array([row for share in shares for row in share], np.int64),
    }


def _partitioner(settings: PartitionSettings, num_clients: int, seed: int) -> Any:
    from flwr_datasets import partitioner

    if settings.partition == "iid":
        return partitioner.IidPartitioner(num_clients)
    by_label = {"num_partitions": num_clients, "partition_by": "label", "seed": seed}
    if settings.partition == "dirichlet":
        return partitioner.DirichletPartitioner(
            alpha=settings.dirichlet_alpha,
            min_partition_size=0,
            self_balancing=settings.dirichlet_balance,
            **by_label,
        )
    if settings.partition == "shards":
        return partitioner.ShardPartitioner(
            num_shards_per_partition=settings.shards_per_client, **by_label
        )
    return partitioner.PathologicalPartitioner(
        num_classes_per_partition=settings.labels_per_client,
        # Taking first classes in turn leaves none unused, given as many devices as classes.
        class_assignment_mode="first-deterministic",
        **by_label,
    )
