import multiprocessing
import random
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from paths import ROOT
from records import assert_same_records, folder_contents

import dtfl_flower as dtfl
from dtfl_flower import cli
from dtfl_flower.config.registry import STRATEGIES
from dtfl_flower.records.checkpoint import CHECKPOINT
from dtfl_flower.records.folder import locked
from dtfl_flower.records.recorder import Recorder

DEMO = ROOT / "examples/demo.toml"
SMALL = {
    "model": "mlp",
    "num-clients": 16,
    "cohort-size": 5,
    "fedbuff.buffer": 3,
    "hierarchy.edges": 2,
    "hierarchy.edge-rounds": 2,
    "hierarchy.local-steps": 1,
    "num-server-rounds": 7,
    "target-accuracy": 0.0,
    "deadline-s": 0.8,
    "latency-s": 0.2,
    "server-mbps": 10.0,
    "hardware.battery-wh": 0.002,
    "checkpoint-every-s": 0,
}


def run(folder, changes=None, **options):
    values = SMALL | (changes or {})
    return dtfl.run(DEMO, values, out=folder, quiet=True, report=False, **options)


def interrupt_in_round(monkeypatch, number):
    """Press Ctrl-C when that round's rows are on disk but its checkpoint is not."""
    record = Recorder.record

    def record_then_stop(self, event):
        row = record(self, event)
        if event.server_round == number:
            monkeypatch.setattr(Recorder, "record", record)
            raise KeyboardInterrupt
        return row

    monkeypatch.setattr(Recorder, "record", record_then_stop)


@pytest.mark.parametrize(
    "changes",
    [
        *(
            {"strategy": name, "server.optimiser": "yogi"}
            for name in STRATEGIES
            if name != "twin-paper"
        ),
        {"strategy": "twin-paper", "predictor.pretrain": False, "twin.threshold": 0.1},
        {"strategy": "twin", "deadline-s": 0},
        {"strategy": "hierarchical", "hierarchy.guidance": True, "incentive.scheme": "marginal"},
        *({"strategy": name} for name in ("FedAdam", "QFedAvg", "Krum")),
        {"strategy": "FedAvgM", "flower.arguments": "server_momentum=0.9"},
    ],
    ids=lambda changes: changes["strategy"],
)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, monkeypatch, changes):
    whole = run(tmp_path / "whole", changes)
    assert whole.rounds.completed[3:].sum() > 0
    interrupt_in_round(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "parts", changes)
    resumed = dtfl.run(out=tmp_path / "parts", resume=True, quiet=True, report=False)
    assert_same_records(resumed, whole)


def test_a_run_stopped_before_its_first_checkpoint_starts_again(tmp_path, monkeypatch):
    interrupt_in_round(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "parts")
    assert_same_records(run(tmp_path / "parts", resume=True), run(tmp_path / "whole"))


def test_a_finished_run_can_be_extended_through_the_config_key(tmp_path):
    """`twin` paces itself by the rounds planned, so it may differ from a run planned that long."""
    before = run(tmp_path / "twin", {"num-server-rounds": 3}).rounds
    after = run(None, {"resume": str(tmp_path / "twin")}).rounds
    assert after[:3].equals(before.astype(after.dtypes))
    assert after["round"].tolist() == list(range(1, 8))

    run(tmp_path / "parts", {"num-server-rounds": 3, "strategy": "oort"})
    extended = run(None, {"resume": str(tmp_path / "parts"), "strategy": "oort"})
    assert_same_records(extended, run(tmp_path / "whole", {"strategy": "oort"}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model": "2nn"}, "model was 'mlp' and is now '2nn'"), ({"seed": 4}, "seed was 0")],
)
def test_other_settings_are_refused_and_nothing_is_touched(tmp_path, changes, message):
    before = folder_contents(run(tmp_path).folder)
    with pytest.raises(dtfl.InputError, match=message):
        run(tmp_path, changes, resume=True)
    assert folder_contents(tmp_path) == before


def test_other_data_under_the_same_name_is_refused(tmp_path):
    def write(seed):
        x, y = np.random.default_rng(seed).normal(size=(64, 5)), np.arange(64) % 2
        np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)

    changes = {
        "dataset": str(tmp_path / "data.npz"),
        "strategy": "fedavg",
        "partition": "sampled",
        "samples-per-client": 4,
    }
    write(0)
    run(tmp_path / "run", changes)
    write(1)
    with pytest.raises(dtfl.InputError, match="another data set"):
        run(tmp_path / "run", changes, resume=True)


@pytest.mark.parametrize("name", [CHECKPOINT, "clients.csv"])
def test_a_truncated_file_is_named(tmp_path, name):
    run(tmp_path, {"strategy": "fedavg"})
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:200])
    before = folder_contents(tmp_path)
    with pytest.raises(dtfl.InputError, match=Path(name).name):
        dtfl.run(out=tmp_path, resume=True, quiet=True)
    assert folder_contents(tmp_path) == before


def test_only_a_stopped_run_can_be_resumed(tmp_path):
    with pytest.raises(dtfl.InputError, match="holds no run"):
        dtfl.run(out=tmp_path / "typo", resume=True)
    run(tmp_path / "run", {"strategy": "fedavg"})
    with locked(tmp_path / "run"), pytest.raises(dtfl.InputError, match="still going"):
        dtfl.run(out=tmp_path / "run", resume=True)


class Forgetful(dtfl.Planner):
    def __init__(self, experiment):
        pass

    def plan(self, server_round, fleet):
        return dtfl.RoundPlan(fleet.available()[:2], 10.0)


def test_a_strategy_that_does_not_declare_its_state_refuses_to_resume(tmp_path):
    run(tmp_path, {"strategy": f"{__name__}:Forgetful"})
    with pytest.raises(dtfl.InputError, match="state of a Forgetful cannot be saved"):
        dtfl.run(out=tmp_path, resume=True)


@pytest.mark.slow
def test_ten_kills_lose_and_double_nothing(tmp_path):
    values = SMALL | {"num-server-rounds": 110, "deadline-s": 0, "checkpoint-every-s": 0.1}
    values["hardware.battery-wh"] = 0.2
    keys = [f"{key}={value}" for key, value in values.items()]
    arguments = [
        "run",
        DEMO,
        "--out",
        tmp_path / "parts",
        "--resume",
        *(f"--set={k}" for k in keys),
    ]
    run(tmp_path / "whole", values)

    # A server that has imported torch starts each victim in no time.
    processes, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    processes.set_forkserver_preload(["dtfl_flower.running.runner"])
    table = tmp_path / "parts" / "rounds.csv"
    for kill in range(1, 11):
        victim = processes.Process(target=cli.run, args=(DEMO, keys, table.parent, True))
        victim.start()
        while victim.is_alive() and not (
            table.exists() and table.read_text().count("\n") > 6 * kill
        ):
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.05))
        victim.kill()
        victim.join()
        assert victim.exitcode == -signal.SIGKILL

    command = [sys.executable, "-m", "dtfl_flower.cli", *arguments]
    # A shell's background job ignores SIGINT, and its children would inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        assert process.stdout.readline().startswith("Resuming")
        time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.startswith("Resuming")
    assert printed.endswith(f"Results: {table.parent}\n")
    assert_same_records(dtfl.Run(tmp_path / "parts"), dtfl.Run(tmp_path / "whole"))


def test_a_target_set_on_resuming_is_judged_on_all_the_rounds(tmp_path):
    direct = run(tmp_path / "direct", {"target-accuracy": 0.15})
    assert direct.summary["rounds"] < run(tmp_path / "late").summary["rounds"]
    late = run(tmp_path / "late", {"target-accuracy": 0.15}, resume=True)
    assert late.summary["time_to_target_s"] == pytest.approx(direct.summary["time_to_target_s"])


def test_a_mistyped_resume_key_starts_nothing(tmp_path):
    with pytest.raises(dtfl.InputError, match="not a run's folder"):
        run(None, {"resume": str(tmp_path / "typo")})
