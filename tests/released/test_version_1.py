"""What users stored with a released version opens, reports, explains and resumes."""

import pandas as pd
import pytest
import torch
from nodes import InProcessNodes

import dtfl_flower as dtfl
from dtfl_flower.config.migration import OLD_CLOCK

SIMULATED = ("twin", "twin-paper", "fedbuff", "hierarchy", "incentives", "table")


@pytest.mark.parametrize("name", SIMULATED)
def test_the_model_scores_what_was_recorded(released, name):
    run = dtfl.Run(released / name)
    predicted = run.model()(torch.from_numpy(run.data.x_test)).argmax(1).numpy()
    assert (predicted == run.data.y_test).mean() == pytest.approx(run.summary["final_accuracy"])
    assert run.rounds["round"].tolist() == [1, 2, 3]
    assert len(run.clients) == sum(run.summary["outcomes"].values())


def test_the_ledger_and_the_predictor_open(released):
    payments = dtfl.Run(released / "incentives").payments
    assert payments.groupby("round").payment.sum().tolist() == pytest.approx([100] * 3)
    values = {"predictor.file": str(released / "twin/predictor.safetensors"), "num-clients": 4}
    run = dtfl.run(values, {"num-server-rounds": 1}, out=released / "new", quiet=True, report=False)
    assert run.rounds.completed.sum() > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SIMULATED, "nodes", "sweep"])
def test_a_report_gives_the_recorded_accuracy(released, name):
    runs = dtfl.find_runs([released / name])
    accuracy = pd.Series([run.summary["final_accuracy"] for run in runs]).median()
    assert len(runs) == (2 if name == "sweep" else 1)
    page = dtfl.write_report([released / name], released / "report")
    assert f"{100 * accuracy:.1f}" in page.read_text()


@pytest.mark.parametrize("name", ["twin", "twin-paper"])
def test_a_decision_is_explained_with_the_same_figures(released, name):
    then = (released / f"answers/{name}-explained.txt").read_text()
    assert str(dtfl.explain(released / name, "d1", 3)).split() == then.split()


@pytest.mark.parametrize("name", SIMULATED)
def test_a_run_resumes(released, name):
    before = dtfl.Run(released / name).rounds
    longer = {"num-server-rounds": 5}
    run = dtfl.run(None, longer, out=released / name, resume=True, quiet=True, report=False)
    pd.testing.assert_frame_equal(run.rounds[before.columns][:3], before)
    then = pd.read_csv(released / f"answers/{name}-rounds.csv")
    if name in ("twin", "twin-paper", "incentives"):  # Their rules may improve between versions.
        assert run.rounds["round"].tolist() == [1, 2, 3, 4, 5]
        assert run.summary["final_accuracy"] > then.accuracy.iloc[-1] - 0.05
    else:
        columns = ["round", "clock_s", "completed", "accuracy", "loss", "bytes_up"]
        pd.testing.assert_frame_equal(run.rounds[columns], then[columns], rtol=1e-4)


@pytest.mark.slow
def test_a_sweep_keeps_its_cells_and_goes_on(released):
    cells = {path: path.read_bytes() for path in released.glob("sweep/cells/*/rounds.csv")}
    study = released / "study.toml"
    study.write_text(study.read_text().replace("[1, 2]", "[1, 2, 3]"))
    table = dtfl.run_sweep(study, out=released / "sweep", workers=1)
    assert set(table.status) == {"finished"}
    assert len(list(released.glob("sweep/cells/*"))) == len(cells) + 1
    assert all(path.read_bytes() == content for path, content in cells.items())


def test_a_table_keeps_its_identifier_as_an_input_also_once_the_data_is_gone(released):
    table, before = pd.read_csv(released / "patients.csv"), dtfl.Run(released / "table").data
    x = before.prepare(table)
    assert x.shape == (90, 3)
    for rounds in (4, 5):
        longer = {"num-server-rounds": rounds}
        dtfl.run(None, longer, out=released / "table", resume=True, quiet=True, report=False)
    assert dtfl.Run(released / "table").clients.device.tolist() == list("CAB") * 5
    (released / "patients.csv").unlink()
    assert (dtfl.Run(released / "table").data.prepare(table) == x).all()


def test_a_run_on_nodes_resumes_with_their_tables_as_it_read_them(released, monkeypatch):
    nodes, folder = InProcessNodes(released, monkeypatch), released / "nodes"
    for name in ("north", "south"):
        nodes.add(name, data=str(released / f"{name}.csv"))
    assert dtfl.Run(folder).data.prepare([[40, 5.5]]).tolist() == [[40, 5.5]]
    keys = {"input-shape": "2", "classes": "well,ill", "learning-rate": 1e-3, "resume": str(folder)}
    run = nodes.run(rounds=3, **keys)
    assert run.rounds.completed.tolist() == [2, 2, 2]
    assert (run.data.classes, run.data.prepare([[40, 5.5]]).tolist()) == (
        ["well", "ill"],
        [[40, 5.5]],
    )


def test_a_run_on_nodes_replays(released):
    replay = dtfl.replay(released / "nodes", out=released / "replay", quiet=True, report=False)
    assert replay.run.rounds.clock_s.tolist() == pytest.approx([22.41, 39.50], rel=0.02)
    assert replay.run.clients.local_steps.tolist() == [2] * 4
    assert "stock SuperNode" in replay.notes[0]


def test_a_run_keeps_its_clock_also_when_it_resumes_from_another_config(released):
    folder = released / "fedbuff"
    own = {k: v for k, v in dtfl.Run(folder).config.items() if k not in OLD_CLOCK}
    for rounds in (4, 5):
        run = dtfl.run(own, {"num-server-rounds": rounds}, out=folder, resume=True, report=False)
    assert (run.config["latency-s"], run.config["link-sensor"]) == (0, True)
    then = pd.read_csv(released / "answers/fedbuff-rounds.csv")
    assert run.rounds.clock_s.tolist() == pytest.approx(then.clock_s.tolist())
