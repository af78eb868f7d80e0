"""Nodes with their own files, each running the real ClientApp inside this process."""

import json
import logging

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nodes import InProcessNodes
from PIL import Image

import dtfl_flower as dtfl
from dtfl_flower.config.learning import TaskSettings
from dtfl_flower.data.agreement import agree
from dtfl_flower.data.counting import take_census
from dtfl_flower.node.holding import DATA

RNG = np.random.default_rng(0)
POOLED = pd.DataFrame(
    {
        "Patient ID": np.arange(180) + 7000,
        "Dose (mg)": RNG.normal(5000, 900, 180).round(1),
        "ratio": RNG.normal(0.02, 0.005, 180).round(5),
        "ward": RNG.choice(["east", "west"], 180),
    }
)
SCORE = (POOLED["Dose (mg)"] - 5000) / 900 - (POOLED.ratio - 0.02) / 0.005
POOLED["label"] = np.where(SCORE > 0, "ill", "well")
SITES = {name: POOLED[part::3] for part, name in enumerate("abc")}


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    return InProcessNodes(tmp_path, monkeypatch)


def with_tables(nodes, **changes):
    for name, table in (SITES | changes).items():
        table.to_csv(path := nodes.folder / f"{name}.csv", index=False)
        nodes.add(name, data=str(path))
    return nodes


def left_out(caplog):
    return [line for line in caplog.messages if "is left out" in line]


def test_tables_are_matched_by_name_and_scaled_as_if_pooled(nodes):
    b = SITES["b"].iloc[:, ::-1].rename(columns=str.upper).assign(note="seen")
    c = SITES["c"].assign(ward=SITES["c"].ward.str.title(), label=SITES["c"].label.str.title())
    run = with_tables(nodes, b=b, c=c).run(rounds=4, **{"local-epochs": 5})
    for path in nodes.folder.glob("*.csv"):
        path.unlink()
    schema = dtfl.Run(run.folder).data.schema
    assert schema.columns == {"dose_mg": None, "ratio": None, "ward": ["east", "west"]}
    assert (schema.classes, schema.identifiers) == (["ill", "well"], ["patient_id"])
    numbers = POOLED[["Dose (mg)", "ratio"]]
    assert schema.mean[:2] == pytest.approx(numbers.mean().tolist(), rel=0.02)
    assert schema.deviation[:2] == pytest.approx(numbers.std().tolist(), rel=0.05)
    assert run.config["dataset"] == "on-nodes"
    assert run.summary["outcomes"] == {"completed": 12}
    assert (run.predict(POOLED.iloc[:, ::-1]).prediction == POOLED.label).mean() > 0.93


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(0, 99))
def test_sums_give_the_pooled_mean_and_deviation(sizes, seed):
    rng = np.random.default_rng(seed)
    parts = [rng.normal(rng.normal(1e6, 50), 2, (size + 1, 3)) for size in sizes]
    for part in parts:
        part[:, 2], part[1:, 1] = 0.1, np.where(rng.random(len(part) - 1) < 0.3, np.nan, 4)
    censuses = {str(n): take_census(part, [0, 1]) for n, part in enumerate(parts)}
    schema, pooled = agree(censuses, TaskSettings(), "mlp", ""), np.concatenate(parts)
    assert schema.mean == pytest.approx(np.nanmean(pooled, 0), rel=1e-12)
    assert schema.deviation == pytest.approx([*np.nanstd(pooled, 0)[:2], 1], rel=1e-6)


def spoilt(column, row, value):
    table = SITES["c"].astype({column: object})
    table.loc[table.index[row], column] = value
    return table


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (SITES["c"].drop(columns="ratio"), "lacks the column ratio"),
        (SITES["c"].drop(columns="label"), "lacks the column label"),
        (SITES["c"].assign(ratio="secret"), "column ratio holds text"),
        (SITES["c"].assign(ward=1), "column ward holds numbers, but the run's holds east, west"),
        (SITES["c"].assign(label=1), "column label has 1, but the run's classes are ill, well"),
        (spoilt("ratio", 3, "secret"), "row 5, column ratio is not a number"),
        (SITES["c"][:0], "cannot be read"),
    ],
    ids=range(7),
)
def test_a_misfit_is_named_once_and_never_invited(nodes, caplog, table, cause):
    run = with_tables(nodes, c=table).run(rounds=3)
    (line,) = left_out(caplog)
    assert line.startswith("c is left out") and cause in line
    assert "secret" not in line
    assert sorted(run.clients.device) == ["a"] * 3 + ["b"] * 3
    assert run.summary["outcomes"] == {"completed": 6}
    assert nodes.censuses["c"] == 1


def test_a_node_takes_part_while_its_data_fits(nodes, caplog):
    caplog.set_level(logging.INFO, "dtfl")
    path, broken = nodes.folder / "c.csv", SITES["c"].drop(columns="ratio")
    nodes.script = {
        2: lambda: SITES["c"].to_csv(path, index=False),
        7: lambda: broken.to_csv(path, index=False),
    }
    run = with_tables(nodes, c=broken).run(rounds=11)
    outcomes = run.clients[run.clients.device == "c"].set_index("round").outcome
    assert outcomes.index.min() > 1
    assert (outcomes.loc[:6] == "completed").all() and len(outcomes.loc[:6])
    assert outcomes.loc[7:].tolist() == ["error"]
    assert len(left_out(caplog)) == 2
    assert "c now takes part." in caplog.messages


def test_a_resumed_run_keeps_its_schema_and_judges_newcomers_by_it(nodes, caplog):
    first = with_tables(nodes).run(rounds=1)
    stored = (first.folder / "task.json").read_bytes()
    with_tables(nodes, d=POOLED.assign(ratio=9.5, ward="north"), e=POOLED.assign(label="cured"))
    run = nodes.run(rounds=2, resume=str(first.folder))
    assert (run.folder / "task.json").read_bytes() == stored
    assert sorted(run.clients.query("round == 2").device) == list("abcd")
    assert "e is left out" in left_out(caplog)[0] and "cured" in left_out(caplog)[0]


def test_a_slow_reader_is_waited_for_with_its_classes(nodes):
    nodes.delays_s["c"] = 70
    run = with_tables(nodes, c=SITES["c"].assign(label="cured")).run(rounds=1, **{"num-clients": 0})
    assert run.data.classes == ["cured", "ill", "well"]


def test_nodes_on_one_host_all_have_their_say(nodes):
    with_tables(nodes, a=SITES["a"].assign(label="cured"))
    for config in nodes.configs.values():
        config["name"] = "host"
    run = nodes.run(rounds=1, **{"num-clients": 0})
    assert (run.data.classes, run.rounds.completed.item()) == (["cured", "ill", "well"], 3)


def test_rare_values_and_identifiers_stay_on_the_node(nodes):
    names = [f"Mr Secret {n}" for n in range(60)]
    c = spoilt("ward", 3, "secret wing").assign(doctor=names, sparse=[777.5] + [None] * 59)
    with_tables(nodes, c=c).run(rounds=1)
    said = " ".join(nodes.said).lower()
    assert "doctor" in said and "east" in said
    assert "secret" not in said and "777.5" not in said


def test_declared_classes_keep_their_order_and_a_wrong_shape_is_refused(nodes):
    run = with_tables(nodes).run(rounds=1, classes="well,cured,ill")
    assert run.data.classes == ["well", "cured", "ill"]
    with pytest.raises(dtfl.InputError, match=r"input-shape is \(3,\).*\(4,\)"):
        nodes.run(rounds=1, **{"input-shape": "3"})


def test_image_folders_agree_on_colour_and_size(nodes, caplog):
    for name, mode, side in (("a", "RGB", 4), ("b", "L", 4), ("c", "RGB", 5)):
        for n in range(20):
            (folder := nodes.folder / name / ("dark", "light")[n % 2]).mkdir(0o777, True, True)
            Image.new("L", (side, side), 51 + 153 * (n % 2)).convert(mode).save(folder / f"{n}.png")
        nodes.add(name, data=str(nodes.folder / name))
    run = nodes.run(rounds=3, **{"local-epochs": 3})
    schema = run.data.schema
    assert schema.input_shape == (3, 4, 4)
    assert [*schema.mean, *schema.deviation] == pytest.approx([127.5] * 3 + [76.5] * 3)
    assert "c is left out" in left_out(caplog)[0] and "(3, 5, 5)" in left_out(caplog)[0]
    predicted = run.predict(nodes.folder / "b")
    assert (predicted.prediction == predicted.file.str.partition("/")[0]).all()


def test_a_named_data_set_asks_no_node_about_its_own(nodes, caplog):
    POOLED.to_csv(nodes.folder / "pooled.csv", index=False)
    nodes.add("a", data=str(nodes.folder / "pooled.csv"))
    nodes.add("b", **{"partition-id": 0, "num-partitions": 1})
    run = nodes.run(rounds=1, dataset=str(nodes.folder / "pooled.csv"))
    assert (run.clients.device.tolist(), nodes.censuses) == (["b"], {})
    assert "a is left out" in left_out(caplog)[0]


def test_a_run_stops_at_once_if_no_node_has_usable_data(nodes):
    nodes.add("a", data=str(nodes.folder / "absent.csv"))
    with pytest.raises(dtfl.InputError, match=r"no node holds usable data: a: .*does not exist"):
        nodes.run(rounds=1)


@pytest.mark.parametrize(
    "lie",
    [
        lambda census: "{",
        lambda census: json.dumps(census | {"examples": 10**9}),
        lambda census: json.dumps(census | {"classes": ["ill", "\x1b[2J"]}),
        lambda census: json.dumps(census | {"classes": [f"c{n}" for n in range(10_001)]}),
        lambda census: json.dumps(census | {"shape": [2]}),
        lambda census: json.dumps(census | {"columns": {"ratio": {"numbers": [9, 0, -1]}}}),
    ],
    ids=range(6),
)
def test_an_unsound_census_costs_only_its_node(nodes, caplog, lie):
    def tamper(name, content):
        if name == "c" and "census" in content.get(DATA, ()):
            content[DATA]["census"] = lie(json.loads(content[DATA]["census"]))

    nodes.tamper = tamper
    assert sorted(with_tables(nodes).run(rounds=1).clients.device) == ["a", "b"]
    assert len(left_out(caplog)) == 1
