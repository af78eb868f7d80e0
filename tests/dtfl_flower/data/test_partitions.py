import sys

import numpy as np
import pytest

from dtfl_flower.config.learning import PartitionSettings
from dtfl_flower.data.partitions import partition
from twins.base.errors import InputError

LABELS = np.repeat(np.arange(5), 120)


def split(kind, num_clients=10, seed=0, labels=LABELS, **settings):
    result = partition(labels, PartitionSettings(partition=kind, **settings), num_clients, seed)
    shares = [result.indices(device) for device in range(num_clients)]
    assert [len(share) for share in shares] == result.sizes.tolist()
    assert all(array.dtype == np.int64 for array in [result.sizes, *shares])
    return [share.tolist() for share in shares]


def class_counts(shares):
    return np.array([np.bincount(LABELS[share], minlength=5) for share in shares])


@pytest.mark.parametrize("kind", ["iid", "dirichlet", "shards", "labels"])
def test_every_example_goes_to_one_device_quietly(kind, capfd, recwarn):
    shares = split(kind)
    assert sorted(row for share in shares for row in share) == list(range(600))
    assert shares != split(kind, seed=1)
    assert capfd.readouterr() == ("", "")
    assert not recwarn


def test_iid_mixes_a_sorted_file():
    counts = class_counts(split("iid"))
    assert (counts.sum(1) == 60).all()
    assert counts.min() > 0


def test_shards_and_labels_limit_the_classes():
    assert set(class_counts(split("shards")).flat) <= {0, 30, 60}
    assert ((class_counts(split("labels", labels_per_client=3)) > 0).sum(1) == 3).all()


def test_small_alpha_skews_and_leaves_devices_empty():
    skewed = class_counts(split("dirichlet", 30, dirichlet_alpha=0.01))
    assert (skewed.sum(1) == 0).any()
    assert skewed.max(0).mean() > 70
    assert class_counts(split("dirichlet", 30, dirichlet_alpha=1000.0)).max() <= 6


def test_balance_stops_filling_large_devices():
    counts = class_counts(split("dirichlet", dirichlet_alpha=0.1, dirichlet_balance=True))
    held_before = counts.cumsum(1) - counts
    # Rounding may leave one example of a class to the last device.
    assert counts[held_before > 60].max() <= 1


def test_cap_keeps_a_subset_that_spans_the_shards():
    whole, capped = split("shards"), split("shards", samples_per_client=25)
    for share, kept in zip(whole, capped, strict=True):
        assert len(kept) == 25
        assert set(kept) < set(share)
        assert set(LABELS[kept]) == set(LABELS[share])


def test_cache_repeats_a_fresh_split_without_the_library(monkeypatch, tmp_path):
    first = split("dirichlet")
    monkeypatch.setenv("DTFL_CACHE_DIR", str(tmp_path))
    assert split("dirichlet") == first
    assert split("dirichlet", labels=LABELS[::-1]) != first
    for module in ("datasets", "flwr_datasets"):
        monkeypatch.setitem(sys.modules, module, None)
    assert split("dirichlet") == first


def test_sampled_serves_more_devices_than_examples_in_any_order():
    settings = PartitionSettings(partition="sampled", samples_per_client=50)
    large = partition(LABELS, settings, 100_000, 0)
    assert len(set(large.indices(99_999))) == 50
    assert large.indices(3).tolist() == split("sampled", samples_per_client=50)[3]
    assert set(large.indices(3)) != set(large.indices(4))


@pytest.mark.parametrize(
    ("kind", "settings", "key"),
    [
        ("iid", {"num_clients": 601}, "num-clients"),
        ("iid", {"num_clients": 0}, "num-clients"),
        ("sampled", {}, "samples-per-client"),
        ("sampled", {"samples_per_client": 601}, "samples-per-client"),
        ("shards", {"shards_per_client": 61}, "shards-per-client"),
        ("labels", {"labels_per_client": 6}, "labels-per-client"),
        ("labels", {"labels_per_client": 5, "num_clients": 121}, "labels-per-client"),
    ],
)
def test_impossible_settings_name_the_key(kind, settings, key):
    with pytest.raises(InputError, match=f"^{key}:"):
        split(kind, **settings)
