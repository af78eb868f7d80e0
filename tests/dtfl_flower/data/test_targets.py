import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes

from dtfl_flower.config.learning import DataSettings, PartitionSettings
from dtfl_flower.data.datasets import load_dataset
from dtfl_flower.data.partitions import partition
from dtfl_flower.data.targets import are_measurements
from twins.base.errors import InputError

DIABETES = load_diabetes(scaled=False, as_frame=True).frame
MEASUREMENTS = {
    "fractions": lambda rng: rng.normal(size=30),
    "half stars": lambda rng: rng.integers(1, 11, 500) / 2,
    "diabetes": lambda rng: DIABETES.target.to_numpy(),
    "a small site": lambda rng: rng.choice(DIABETES.target, 15),
    "ages": lambda rng: rng.integers(18, 91, 5000),
    "scores": lambda rng: rng.normal(50, 15, 5000).round().clip(0, 100),
    "counts": lambda rng: rng.geometric(0.1, 5000) - 1,
    "rings": lambda rng: rng.gamma(9, 1.1, 4000).round(),
    "years": lambda rng: 2011 - rng.geometric(0.08, 20000),
    "prices": lambda rng: rng.lognormal(13, 0.5, 20000).round(-3) + 50 * (rng.random(20000) < 0.1),
}
CLASSES = {
    "two": lambda rng: rng.integers(0, 2, 10),
    "grades": lambda rng: rng.normal(6, 1, 5000).round(),
    "floats": lambda rng: rng.integers(0, 10, 500).astype(float),
    "letters": lambda rng: rng.integers(1, 27, 2000),
    "a hundred": lambda rng: np.arange(5000) % 100,
    "a hundred, drawn": lambda rng: rng.integers(0, 100, 1000),
    "a node's few of many": lambda rng: rng.integers(0, 30, 60),
    "fewer than classes": lambda rng: rng.integers(0, 100, 70),
    "uneven": lambda rng: rng.choice(60, 20000, p=rng.dirichlet(np.ones(60))),
    "some of them": lambda rng: rng.choice(rng.choice(100, 25, replace=False), 2000),
    "codes": lambda rng: rng.choice(rng.integers(1000, 99999, 40), 2000),
    "a slip": lambda rng: np.append(rng.integers(0, 3, 200), 1.5),
    "one-hot": lambda rng: np.eye(4)[rng.integers(0, 4, 50)],
}


@pytest.mark.parametrize("name", [*MEASUREMENTS, *CLASSES])
def test_measurements_are_told_from_classes(name):
    draws = ((MEASUREMENTS | CLASSES)[name](np.random.default_rng(seed)) for seed in range(10))
    assert {bool(are_measurements(labels)) for labels in draws} == {name in MEASUREMENTS}


def loaded(tmp_path, table, rules=3, **keys):
    table.to_csv(path := tmp_path / "table.csv", index=False)
    return load_dataset(DataSettings(dataset=str(path), **keys), rules=rules)


def test_targets_are_scaled_by_the_training_set_and_the_choice_is_said(tmp_path):
    data = loaded(tmp_path, DIABETES)
    (target,) = data.schema.targets
    assert (data.y_train.mean(), data.y_train.std()) == pytest.approx((0, 1), abs=1e-6)
    restored = np.concatenate([data.y_train, data.y_test])[:, 0] * target.deviation + target.mean
    np.testing.assert_allclose(np.sort(restored), np.sort(DIABETES.target), atol=1e-3)
    assert any(note.startswith("The task is regression") for note in data.notes)


def test_the_key_and_an_earlier_runs_rules_overrule_the_labels(tmp_path):
    for keys in ({"task": "classification"}, {"rules": 2}):
        assert loaded(tmp_path, DIABETES, **keys).num_classes == DIABETES.target.nunique()
    assert loaded(tmp_path, DIABETES, task="regression", label_column="sex").schema.targets


def test_a_row_needs_all_of_several_targets(tmp_path):
    table = DIABETES.assign(bp=DIABETES.bp.mask(DIABETES.index < 2))
    data = loaded(tmp_path, table, label_column="BP, target")
    assert [each.name for each in data.schema.targets] == ["bp", "target"]
    assert (len(data.y_train) + len(data.y_test), data.input_shape) == (440, (9,))


@pytest.mark.parametrize(
    ("cell", "keys", "message"),
    [
        ("12 kg", {}, "row 5, column target"),
        ("many", {"task": "regression"}, "row 5, column target"),
        ("1.5", {"task": "classification"}, "row 5, column target.*regression"),
        ("1", {"task": "classification", "label_column": "bp, target"}, "only regression"),
        ("1", {"label_column": "bp, targte"}, "did you mean 'target'"),
        ("1", {"task": "regresion"}, "did you mean 'regression'"),
    ],
)
def test_faults_are_named(tmp_path, cell, keys, message):
    table = DIABETES.assign(target=DIABETES.target.astype(str).mask(DIABETES.index == 3, cell))
    with pytest.raises(InputError, match=message):
        loaded(tmp_path, table, **keys)


def test_held_out_examples_keep_their_client(tmp_path):
    rows = np.arange(60)
    table = pd.DataFrame({"site": rows % 4, "dose": rows % 4 + 0.5, "label": rows / 7})
    data = loaded(tmp_path, table, client_column="site", standardise=False)
    assert data.owners.test_codes.tolist() == (data.x_test[:, 0] - 0.5).tolist()


def test_shards_of_measurements_are_narrow():
    y = np.random.default_rng(0).normal(size=(500, 1)).astype("f")
    split = partition(y, PartitionSettings(partition="shards", shards_per_client=1), 10, 0)
    found = sorted(sorted(y[split.indices(device), 0]) for device in range(10))
    assert np.concatenate(found).tolist() == sorted(y[:, 0])
