"""On a real SuperLink and real SuperNodes, with TLS and node authentication."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from paths import ROOT
from sklearn.datasets import load_breast_cancer, load_digits

import dtfl_flower as dtfl
from dtfl_flower.commands.fleet import export
from dtfl_flower.console import plain_console
from dtfl_flower.launch.local_federation import CONNECTION, LocalFederation

pytestmark = pytest.mark.slow
NAMES = ["kitchen", "garage", "attic"]
WORDS = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
HOOKS = """
from pathlib import Path

def note_share(share):
    with Path(__file__).with_name("shares.txt").open("a") as file:
        print(share, file=file)

def note_frequency(ghz):
    with Path(__file__).with_name("frequencies.txt").open("a") as file:
        print(ghz, file=file)

def treble(seconds):
    return 3 * seconds

def readings():
    return {"snr_db": 17.5}
"""


def test_three_nodes_train_on_their_own_data_and_the_run_resumes(tmp_path):
    keys, digits = tmp_path / "keys", load_digits()
    subprocess.run([ROOT / "deploy/make-credentials", keys, "127.0.0.1", *NAMES], check=True)
    (tmp_path / "hooks.py").write_text(HOOKS)
    values = {
        "input-shape": "8,8",
        "classes": ",".join(WORDS),
        "num-clients": 3,
        "num-server-rounds": 3,
        "evaluate-every": 10,
        "learning-rate": 0.3,
        "uplink": "shared",
        "out-dir": str(tmp_path / "runs"),
    }
    with LocalFederation(keys) as federation:
        federation.environment["PYTHONPATH"] = f"{tmp_path}:{ROOT}"
        federation.start_superlink()
        register = [ROOT / "deploy/register-nodes", keys / "nodes", CONNECTION]
        subprocess.run(register, env=federation.environment, check=True)
        for part, name in enumerate(NAMES):
            np.savez(
                tmp_path / name, x=digits.images[part::3] / 16, y=WORDS[digits.target[part::3]]
            )
            settings = {"data": str(tmp_path / f"{name}.npz"), "distance-m": 10.0 + part}
            hooks = {"share-hook": "hooks:note_share", "telemetry": "hooks:readings"}
            hooks["frequency-hook"] = "hooks:note_frequency"
            hooks |= {"cost-hook": "hooks:treble"} if name == "attic" else {}
            federation.start_node(name, settings | hooks)
        federation.await_nodes()
        log = federation.run(ROOT, values, connection=CONNECTION)
        folder = re.search(r"^Results: (.+)$", log, re.MULTILINE)[1]
        more = {"resume": folder, "num-server-rounds": 4}
        federation.run(ROOT, values | more, connection=CONNECTION)
        np.savez(tmp_path / "own", x=digits.images[:200] / 16, y=WORDS[digits.target[:200]])
        tiers = {"edges": 2, "edge-rounds": 2, "rho": 1.0}
        paying = {
            "scheme": "ebflim",
            "threshold": 0.0,
            "validation-data": str(tmp_path / "own.npz"),
        }
        once = {"num-server-rounds": 1, "deadline-s": 120.0}
        more = {"strategy": "hierarchical", "hierarchy": tiers, "incentive": paying}
        log = federation.run(ROOT, values | more | once, connection=CONNECTION)

    tiered = dtfl.Run(Path(re.search(r"^Results: (.+)$", log, re.MULTILINE)[1]))
    assert tiered.summary["outcomes"] == {"completed": 6}
    assert sorted(tiered.hierarchy.edge) == [0, 0, 1]
    told_ghz = np.sort(np.loadtxt(tmp_path / "frequencies.txt"))
    np.testing.assert_allclose(told_ghz, np.sort(tiered.hierarchy.frequency_ghz.repeat(2)))
    assert tiered.payments.query("flagged == 1").device.tolist() == ["attic"]

    run = dtfl.Run(Path(folder))
    assert run.config["fleet"] == "real"
    assert run.rounds["round"].tolist() == [1, 2, 3, 4]
    assert run.summary["final_accuracy"] > 0.8
    completed = run.clients[run.clients.outcome == "completed"]
    twins = run.twins.set_index("device")
    assert twins.finished_rounds.to_dict() == completed.device.value_counts().to_dict()
    assert set(twins.index) == set(NAMES)
    assert (twins.idle_gflops > 0).all()
    assert (twins.overhead_s > 0).all()

    telemetry = run.telemetry
    assert telemetry.groupby("device").distance_m.max()[NAMES].tolist() == [10, 11, 12]
    assert (telemetry.snr_db == 17.5).all()
    assert telemetry.memory_load.between(0, 1, inclusive="neither").all()
    told = np.loadtxt(tmp_path / "shares.txt")
    assert all(np.isclose(told, share).any() for share in completed.bandwidth_share)

    export(run.folder, tmp_path / "fleet.csv", plain_console(quiet=True))
    replay = {"fleet": str(tmp_path / "fleet.csv"), "strategy": "fedavg", "num-server-rounds": 2}
    replayed = dtfl.run(replay, out=tmp_path / "replay", quiet=True, report=False)
    assert set(replayed.clients.device) <= set(NAMES)
    assert replayed.rounds.completed.sum() > 0


def test_three_hospitals_raw_tables_give_a_model_that_stands_alone(tmp_path):
    """One has a stock SuperNode, which is too slow for a deadline chosen for the others."""
    table = load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
    shared, rest = table[: 4 * len(table) // 5], table[4 * len(table) // 5 :]
    values = {"num-clients": 3, "num-server-rounds": 3, "evaluate-every": 10, "deadline-s": 120.0}
    with LocalFederation() as federation:
        federation.start_superlink()
        for part, name in enumerate(NAMES):
            own = shared[part::3].sample(frac=1, axis=1, random_state=part)
            own.to_csv(tmp_path / f"{name}.csv", index=False)
            federation.start_node(name, {"data": str(tmp_path / f"{name}.csv")}, stock=not part)
        federation.await_nodes()
        federation.run(ROOT, values | {"out-dir": str(tmp_path / "runs")}, connection=CONNECTION)
    for name in NAMES:
        (tmp_path / f"{name}.csv").unlink()

    rest.drop(columns="target").to_csv(tmp_path / "new.csv", index=False)
    command = ["predict", *tmp_path.glob("runs/*"), "new.csv", "--out", "out.csv"]
    subprocess.run([sys.executable, "-m", "dtfl_flower.cli", *command], cwd=tmp_path, check=True)
    (folder,) = tmp_path.glob("runs/*")
    assert set(dtfl.Run(folder).clients.query("outcome == 'completed'").device) == set(NAMES)
    predicted = pd.read_csv(tmp_path / "out.csv").prediction
    assert (predicted == rest.target.to_numpy()).mean() >= 0.94
