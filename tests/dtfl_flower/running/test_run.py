import subprocess
import sys

import numpy as np
import pytest
import torch
from paths import ROOT
from records import assert_same_records
from safetensors.torch import load_file

import dtfl_flower as dtfl
from dtfl_flower.records.totals import jain_index

DEMO = ROOT / "examples/demo.toml"


@pytest.fixture
def run(tmp_path):
    def run_demo(overrides, source=DEMO):
        values = {"out-dir": str(tmp_path), "num-server-rounds": 5, **overrides}
        return dtfl.run(source, values, quiet=True, report=False)

    return run_demo


@pytest.mark.parametrize("strategy", ["twin", "fedavg"])
def test_a_saved_config_runs_again_to_the_same_records(run, strategy):
    first = run({"strategy": strategy})
    again = dtfl.run(first.folder / "config.toml", quiet=True, report=False)
    assert again.folder != first.folder
    assert again.config == first.config
    assert_same_records(first, again)
    assert not run({"strategy": strategy, "seed": 1}).clients.equals(first.clients)


def test_the_summary_follows_from_the_tables(run):
    no_scouts = {"twin.scouts": 0}  # Their energy has no row in clients.csv.
    result = run({"num-server-rounds": 60, "evaluate-every": 2, "target-accuracy": 0.6} | no_scouts)
    rounds, clients, summary = result.rounds, result.clients, result.summary

    evaluated = rounds.dropna(subset="accuracy")
    assert (evaluated["round"] % 2 == 0).all()
    reached = evaluated[evaluated.accuracy.rolling(3).mean() >= 0.6]
    assert reached["round"].tolist() == [summary["rounds"]]
    assert summary["time_to_target_s"] == pytest.approx(reached.clock_s.item())
    assert summary["lost_share"] == pytest.approx((clients.outcome != "completed").mean())
    assert summary["energy_j"] == pytest.approx(clients.energy_j.sum())
    assert rounds.selected.sum() == len(clients) == result.candidates.invited.sum()
    counts = clients[clients.outcome == "completed"].device.value_counts()
    assert summary["fairness"] == pytest.approx(counts.sum() ** 2 / (50 * (counts**2).sum()))


def test_the_saved_model_has_the_recorded_accuracy(run):
    result = run({"evaluate-every": 3})
    experiment = dtfl.Experiment(dtfl.load_config(result.folder / "config.toml"))
    experiment.model.load_state_dict(load_file(result.folder / "model.safetensors"))
    predicted = experiment.model(torch.from_numpy(experiment.data.x_test)).argmax(1).numpy()
    assert result.summary["final_accuracy"] == pytest.approx(
        np.mean(predicted == experiment.data.y_test)
    )
    assert result.summary["time_to_target_s"] is None


def test_jain_index_by_hand():
    assert jain_index([2, 2], 2) == 1
    assert jain_index([3, 1], 4) == 16 / 40
    assert jain_index([], 4) is None


@pytest.mark.parametrize(
    ("strategy", "message"),
    [("twin", "is likely to finish within"), ("fedavg", "None of the 10 invited devices")],
)
def test_a_hopeless_deadline_is_explained_and_the_run_fails(tmp_path, capsys, strategy, message):
    values = {"strategy": strategy, "deadline-s": 0.001, "num-server-rounds": 4}
    with pytest.raises(dtfl.InputError, match="no usable update came in 4 rounds"):
        dtfl.run(DEMO, values, out=tmp_path / "run")
    result = dtfl.Run(tmp_path / "run")
    assert message in capsys.readouterr().out
    assert message in result.rounds.note[0]
    assert result.rounds.completed.tolist() == [0] * 4
    assert (result.rounds.clock_s.diff().dropna() > 0).all()
    assert not (result.folder / "summary.json").exists()


def test_device_names_stay_text(run, tmp_path):
    names = ["=1+1", "<b>x</b>", "007", "'quoted", "NA"]
    fleet = tmp_path / "fleet.csv"
    fleet.write_text("device,time_s,link_mbps\n" + "".join(f"{name},0,20\n" for name in names))
    result = run({"fleet": str(fleet), "num-clients": 0, "num-server-rounds": 1, "deadline-s": 900})
    assert result.config["num-clients"] == 5
    assert result.candidates.device.tolist() == names
    assert ",'=1+1," in (result.folder / "clients.csv").read_text()


def test_a_run_never_overwrites_a_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(dtfl.InputError, match="already exists"):
        dtfl.run(DEMO, out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_importing_and_answering_a_query_need_no_torch():
    code = """
import sys
import dtfl_flower, dtfl_flower.cli
from flwr.app import Context, Message, RecordDict
from dtfl_flower.client_app import app
from strategies.protocol.flower_internals import allow_messages_outside_a_run
allow_messages_outside_a_run()
context = Context(1, 2, {"partition-id": 3, "num-partitions": 4}, RecordDict(), {})
report = app(Message(RecordDict(), 2, "query"), context).content["report"]
assert report["name"] == "node-3" and 0 < report["memory-load"] < 1
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_export_loads():
    for name in dtfl.__all__:
        assert getattr(dtfl, name).__name__ == name


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"devices": [1, 1]}, "distinct"),
        ({"devices": [0.5]}, "distinct"),
        ({"deadline_s": float("nan")}, "deadline_s is nan"),
        ({"widths": [1, 2]}, "widths"),
        ({"steps": [3]}, "steps"),
        ({"shares": [0.7, 0.7]}, "sum to 1.4"),
    ],
)
def test_a_bad_plan_is_named(plan, message):
    with pytest.raises(dtfl.InputError, match=message):
        dtfl.RoundPlan(**{"devices": [0, 1], "deadline_s": 1.0} | plan)


def test_devices_without_data_take_no_places(run):
    result = run({"strategy": "fedavg", "dirichlet-alpha": 0.01})
    sizes = dtfl.Experiment(dtfl.load_config(result.config)).clients.partition.sizes
    assert (sizes == 0).sum() > 10
    assert (result.clients.local_steps > 0).all()


def test_a_key_without_effect_is_noted_and_cannot_be_swept(tmp_path, capsys):
    values = {"strategy": "fedavg", "num-server-rounds": 1, "twin.threshold": 0.5}
    dtfl.run(values, out=tmp_path / "run", report=False)
    assert "twin.threshold has no effect, as strategy is fedavg" in capsys.readouterr().out
    with pytest.raises(dtfl.InputError, match="dirichlet-alpha is swept but has no effect"):
        dtfl.run_sweep({"grid": {"dirichlet-alpha": [0.1, 1.0]}}, out=tmp_path / "sweep")
    with pytest.raises(dtfl.InputError, match='dataset is "digits"'):
        dtfl.load_config({"data-dir": str(tmp_path)})
