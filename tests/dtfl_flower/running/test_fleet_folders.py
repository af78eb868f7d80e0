"""Whole runs on folders of logs, and on fleets whose devices are named as the data's clients."""

from pathlib import Path

import pandas as pd
import pytest
from bench import recorded
from records import assert_same_records

import dtfl_flower as dtfl
from dtfl_flower.commands import fleet as fleet_tools
from dtfl_flower.console import plain_console

LABELS = {10: 0, 2: 1, 7: 2}
"""Each site holds one class."""


@pytest.fixture
def values(tmp_path):
    rows = [(row / 7, label, site) for site, label in LABELS.items() for row in range(20)]
    pd.DataFrame(rows, columns=["x", "label", "site"]).to_csv(tmp_path / "sites.csv", index=False)
    (logs := tmp_path / "logs").mkdir()
    for name, text in {"1": "0,5", "10": "0,5\n1,?", "2": "5,0", "7": "0,1\n0.1,9"}.items():
        (logs / f"{name}.csv").write_text(f"time_s,link_mbps\n{text}\n")
    data = {"dataset": str(tmp_path / "sites.csv"), "client-column": "site"}
    return {**data, "fleet": str(logs), "strategy": "fedavg", "deadline-s": 5.0}


@pytest.mark.parametrize("count", [0, 3])
def test_data_goes_to_the_device_of_its_name(values, count):
    run = dtfl.Experiment(dtfl.load_config({**values, "num-clients": count}))
    rows, labels = run.clients.partition.indices, run.data.y_train
    held = {name: set(labels[rows(device)]) for device, name in enumerate(run.fleet.names)}
    assert held == {"2": {1}, "7": {2}, "10": {0}, **({} if count else {"1": set()})}


def test_a_run_on_a_folder_resumes_unless_a_log_has_changed(tmp_path, values):
    whole, half = (recorded(tmp_path, {**values, "num-server-rounds": n}) for n in (3, 1))
    assert set(whole.clients.query("outcome == 'completed'").device) >= {"7", "10"}
    assert set(whole.clients.query("device == '2'").outcome) == {"late"}

    def resumed(rounds):
        more = {"num-server-rounds": rounds}
        return dtfl.run(None, more, out=half.folder, resume=True, quiet=True, report=False)

    Path(values["fleet"], "README.md").write_text("No log.")
    assert_same_records(resumed(3), whole)
    Path(values["fleet"], "2.csv").write_text("time_s,link_mbps\n0,1\n")
    with pytest.raises(dtfl.InputError, match="fleet"):
        resumed(4)


def test_a_folder_is_checked(tmp_path, monkeypatch, capsys, values):
    monkeypatch.chdir(values["fleet"])
    fleet_tools.check(dtfl.load_config({}), Path(), plain_console())
    printed = capsys.readouterr().out
    assert "4 devices, 6 rows; each log starts again when it ends, after 0.2 to 3,600 s" in printed
    assert "Devices, from file names: 1, 2, 7, 10" in printed
    assert Path("logs-check.png").exists()
