"""What nodes agree on does not depend on how their examples are stored or spread."""

import numpy as np
import pandas as pd
import pytest
from nodes import InProcessNodes

from dtfl_flower.config.learning import DataSettings, TaskSettings
from dtfl_flower.data.agreement import agree
from dtfl_flower.data.counting import take_census
from dtfl_flower.data.datasets import load_dataset
from dtfl_flower.data.model_inputs import prepared
from dtfl_flower.data.notes import node_notes
from dtfl_flower.data.table import Table
from dtfl_flower.node.own_data import FEWEST_ROWS, census_of, load_own_data

RNG = np.random.default_rng(0)
PIXELS, LABELS = RNG.integers(0, 256, (20, 4, 5)), np.arange(20) % 2
CITIES = [f"city{n}" for n in range(40)]


def table(**columns):
    return Table.from_frame(pd.DataFrame(columns), "own")


def censuses_of(parts):
    tables = (table(c=part, x=np.arange(len(part)) + 0.5) for part in parts)
    return {f"n{n}": take_census(t, [0, 1], fewest_rows=FEWEST_ROWS) for n, t in enumerate(tables)}


def schema_of(censuses):
    return agree(censuses, TaskSettings(), "mlp", "")


@pytest.mark.parametrize("standardise", [True, False])
@pytest.mark.parametrize("odd", [PIXELS, PIXELS.astype("f"), PIXELS / 255], ids=range(3))
def test_the_same_pixels_mean_the_same_however_they_are_stored(tmp_path, odd, standardise):
    task, paths = TaskSettings(standardise=standardise), [f"{tmp_path}/{n}.npz" for n in "abc"]
    for path, x in zip(paths, [PIXELS.astype("B"), PIXELS.astype("B"), odd], strict=True):
        np.savez(path, x_train=x, y_train=LABELS, x_test=x, y_test=LABELS)
    censuses = {path: census_of(path, task, "mlp") for path in paths}
    schema = agree(censuses, task, "mlp", "")
    expected = (PIXELS - PIXELS.mean()) / PIXELS.std() if standardise else PIXELS / 255
    for path in paths:
        inputs = load_own_data(path, task, schema, "mlp").x_train
        np.testing.assert_allclose(inputs[:, 0], expected, atol=1e-5)
    central = load_dataset(DataSettings(dataset=paths[2], standardise=standardise)).schema
    for each in (schema, central):
        for x in (PIXELS.astype("B"), odd):
            np.testing.assert_allclose(prepared(x, each, "mlp", "")[:, 0], expected, atol=1e-5)
    assert ("c.npz: pixels from 0 to 1" in node_notes(schema, censuses)[-1]) == (odd.max() <= 1)


@pytest.mark.parametrize(
    ("mean", "deviation", "change", "is_named"),
    [
        (37, 0.7, lambda celsius: 1.8 * celsius + 32, True),
        (70, 30, lambda kilos: 1000 * kilos, True),
        (70, 30, lambda kilos: kilos / 1000, True),
        (0, 1, lambda volts: 1000 * volts, True),
        (50, 15, lambda age: age / 2, False),
    ],
)
def test_only_the_node_with_other_units_is_named(mean, deviation, change, is_named):
    a, b, c = np.random.default_rng(0).normal(mean, deviation, (3, 50))
    censuses = censuses_of([a, change(b), c])
    named = [note[:16] for note in node_notes(schema_of(censuses), censuses)[2:]]
    assert named == ["n1: the column c"] * is_named


@pytest.mark.parametrize("count", [1, 8, 20])
@pytest.mark.parametrize(
    ("values", "is_identifier"),
    [
        (RNG.permutation(320), True),
        (RNG.permutation(900) + 7000, True),
        (np.cumsum(RNG.integers(1, 900, 320)), True),
        (np.array([f"x{n:x}" for n in range(320)]), True),
        (np.array([f"note {n}" if n % 3 else "fine" for n in range(320)]), True),
        (RNG.choice(CITIES, 320), False),
        (RNG.integers(18, 90, 320), False),
        (RNG.integers(0, 320, 320), False),
        (RNG.choice(10**5, 320, replace=False), False),
    ],
    ids=range(9),
)
def test_identifiers_are_judged_as_if_pooled(values, is_identifier, count):
    schema = schema_of(censuses_of([values[n::count] for n in range(count)]))
    assert (schema.identifiers, "c" in schema.columns) == (["c"] * is_identifier, not is_identifier)


def test_categories_too_rare_to_leave_a_node_are_still_told_apart():
    censuses = censuses_of(np.random.default_rng(0).choice(CITIES, (8, 50)))
    sent = [each.columns["c"].categories or {} for each in censuses.values()]
    assert all(rows >= 3 for own in sent for rows in own.values())
    inputs = schema_of(censuses).encoded(table(c=[*CITIES, ""], x=0.0), "")
    assert inputs.sum(1).tolist() == [1] * 40 + [0]
    assert len(np.unique(inputs[:40], axis=0)) >= 38


@pytest.mark.parametrize("plain", [1, 2])
def test_numbers_are_categories_where_another_node_has_more(plain):
    numbers = [["1.0", "4.0"] * 9, [1, 4] * 9][:plain]
    censuses = censuses_of([["1", "2", "3a"] * 6] * (3 - plain) + numbers)
    schema = schema_of(censuses)
    assert schema.columns["c"] == ["1", "2", "3a", "4"]
    assert not any(map(schema.misfit, censuses.values()))
    for own in numbers:
        assert schema.encoded(table(c=own[:2], x=0.0), "").argmax(1).tolist() == [0, 3]


def test_another_label_column_is_left_out_and_other_units_are_named(tmp_path, monkeypatch, caplog):
    nodes, rows = InProcessNodes(tmp_path, monkeypatch), {"dose": LABELS + 0.5, "target": LABELS}
    own = pd.DataFrame(rows)
    other = own.rename(columns={"target": "diagnosis"}).assign(**{"class": 1 - LABELS})
    for name, frame in {"a": own, "b": own, "c": other, "d": own.drop(columns="dose")}.items():
        frame.to_csv(path := tmp_path / f"{name}.csv", index=False)
        nodes.add(name, data=str(path))
    milligrams = own.assign(dose=own.dose * 1000)
    nodes.script = {1: lambda: milligrams.to_csv(path, index=False)}
    run = nodes.run(rounds=4)
    assert set(run.clients.device) == {"a", "b", "d"}
    assert "its label is the column class, but the run's is target" in caplog.text
    assert caplog.text.count("d: the column dose is 1e+03 ± 500, against the usual 1 ± 0.5") == 1
    run.predict(own)
    assert "examples:" not in caplog.text
    run.predict(milligrams)
    assert "examples: the column dose is 1e+03" in caplog.text
