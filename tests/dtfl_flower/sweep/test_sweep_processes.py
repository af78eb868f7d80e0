"""Sweeps on real workers, a real Ray cluster and a real SuperLink."""

import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import pandas as pd
import psutil
import pytest
import tomli_w

from dtfl_flower import InputError, Run, run, run_sweep
from dtfl_flower.config.schema import DEFAULTS
from dtfl_flower.launch.superlink import free_port

pytestmark = pytest.mark.slow
TINY = {"strategy": "fedavg", "num-clients": 4, "cohort-size": 2, "num-server-rounds": 3}
DTFL = [sys.executable, "-m", "dtfl_flower.cli"]
MODELS = """
import os, pathlib, signal, time
from dtfl_flower.data.sources.reading import _read_digits
from dtfl_flower.tasks.models.built_in import build_model

def digits():
    with open("loads.txt", "a") as loads:
        print(os.getpid(), file=loads)
    return _read_digits()

def plain(input_shape, num_classes):
    return build_model("mlp", input_shape, num_classes, 0)

def held(input_shape, num_classes):
    while pathlib.Path("hold").exists():
        pathlib.Path("held").touch()
        time.sleep(0.05)
    return plain(input_shape, num_classes)

def fatal(input_shape, num_classes):
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def started(tmp_path, monkeypatch):
    """Return a function that lists the living processes that this test started."""
    mark = uuid.uuid4().hex
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SWEEP_TEST", mark)
    (tmp_path / "sweep_models.py").write_text(MODELS)

    def living():
        marked = psutil.process_iter(["environ"])
        return [p for p in marked if (p.info["environ"] or {}).get("SWEEP_TEST") == mark]

    yield living
    for process in living():
        with suppress(psutil.NoSuchProcess):
            process.kill()


def wait_for(condition, limit_s=90):
    deadline_s = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.1)


def test_a_killed_sweep_resumes_to_the_same_table_and_leaves_no_workers(tmp_path, started):
    sweep = {
        "seeds": [1, 2],
        "config": {**TINY, "dataset": "sweep_models:digits"},
        "grid": {"model": ["mlp", "sweep_models:held"]},
        "strategies": {"fedavg": {"learning-rate": [0.01, 0.1]}},
        "tuning": {"seeds": [0], "metric": "final_accuracy"},
    }
    (tmp_path / "study.toml").write_text(tomli_w.dumps(sweep))
    command, cells = [*DTFL, "sweep", "study.toml", "--workers=2"], tmp_path / "runs/study/cells"
    (tmp_path / "hold").touch()
    with subprocess.Popen(command) as driver:
        try:
            wait_for(lambda: (tmp_path / "held").exists() and any(cells.glob("*/summary.json")))
            assert len(started()) > 1
        finally:
            driver.send_signal(signal.SIGKILL)
    wait_for(lambda: not started(), limit_s=10)
    finished = {path: path.stat().st_mtime_ns for path in cells.glob("*/summary.json")}
    assert 0 < len(finished) < 8

    (tmp_path / "hold").unlink()
    subprocess.run(command, check=True)
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    assert not started()

    run_sweep("study.toml", out="whole", workers=1, report=False)
    resumed, whole = (
        pd.read_csv(f"{folder}/results.csv", dtype=str).drop(columns="wall_s")
        for folder in ("runs/study", "whole")
    )
    assert list(whole.status) == ["finished"] * 8
    pd.testing.assert_frame_equal(resumed, whole)
    loads = (tmp_path / "loads.txt").read_text().split()
    assert len(loads) == len(set(loads))


def test_a_dying_worker_fails_only_its_cell_in_a_script_with_no_main_guard(tmp_path, started):
    sweep = {"config": TINY, "grid": {"model": ["sweep_models:fatal", "mlp", "2nn"]}}
    (tmp_path / "script.py").write_text(
        f"import dtfl_flower\ndtfl_flower.run_sweep({sweep!r}, quiet=True, report=False)"
    )
    ended = subprocess.run([sys.executable, "script.py"], capture_output=True, check=True)
    assert ended.stdout + ended.stderr == b""
    table = pd.read_csv("runs/sweep/results.csv")
    assert list(table.status) == ["failed", "finished", "finished"]
    assert "worker died" in table.error[0]
    assert not started()


def test_a_sweep_runs_through_flwr_run(tmp_path, started):
    # The strategy's own preset must not win over a key that is set to the schema's default.
    config = {**TINY, "strategy": "twin-paper", "predictor.rule": True}
    config["pruning.levels"] = DEFAULTS["pruning.levels"]
    sweep = {"config": config, "grid": {"engine": ["flower", "batched"]}}
    table = run_sweep(sweep, out="out", report=False)
    assert list(table.error) == ["", ""]
    on_flower, batched = (Run(tmp_path / "out" / folder) for folder in table.folder)
    assert on_flower.config == {**batched.config, "engine": "flower"}
    assert "started run" in (on_flower.folder / "log.txt").read_text()
    pd.testing.assert_frame_equal(on_flower.clients, batched.clients, rtol=1e-4)
    assert not (on_flower.folder / "report.html").exists()
    wait_for(lambda: not started(), limit_s=10)


def test_a_killed_sweep_stops_its_superlink(tmp_path, started):
    config = {**TINY, "engine": "flower", "num-server-rounds": 999}
    (tmp_path / "study.toml").write_text(tomli_w.dumps({"config": config}))
    with subprocess.Popen([*DTFL, "sweep", "study.toml"]) as driver:
        try:
            wait_for(lambda: any(tmp_path.glob("runs/study/.sweep/running/*/flower/apps")))
        finally:
            driver.send_signal(signal.SIGKILL)
    wait_for(lambda: not started(), limit_s=20)


def test_a_sweep_runs_on_a_ray_cluster_of_two_nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps Ray on 127.0.0.1.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    from ray.cluster_utils import Cluster

    generate = ["fleet", "generate", "--out=fleet.csv", "--duration-s=600", "--set=num-clients=4"]
    subprocess.run([*DTFL, *generate], check=True)
    cluster = Cluster()
    try:
        for node in ("head", "second"):
            with monkeypatch.context() as on_node:
                on_node.setenv("DTFL_CACHE_DIR", str(tmp_path / node))
                on_node.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
                cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
        sweep = {
            "config": {**TINY, "fleet": "fleet.csv"},
            "grid": {"model": ["mlp", "2nn", "cnn", "sweep_models:fatal"]},
        }
        table = run_sweep(sweep, out="out", ray_address=cluster.address, report=False)
    finally:
        cluster.shutdown()
    assert list(table.status) == ["finished"] * 3 + ["failed"]
    assert "WorkerCrashedError" in table.error[3]
    for node in ("head", "second"):
        (shipped,) = (tmp_path / node).glob("shipped/*/fleet.csv")
        assert shipped.read_bytes() == (tmp_path / "fleet.csv").read_bytes()
    remote = Run(tmp_path / "out" / table.folder[0])
    assert remote.config["fleet"] == str(tmp_path / "fleet.csv")
    here = run(remote.folder / "config.toml", out="again", quiet=True, report=False)
    pd.testing.assert_frame_equal(remote.clients, here.clients)


def test_an_address_with_no_cluster_is_refused_quickly():
    with pytest.raises(InputError, match="ray-address: cannot connect"):
        run_sweep({"config": TINY}, ray_address=f"127.0.0.1:{free_port()}")


def test_a_port_that_is_not_rays_is_refused(monkeypatch):
    monkeypatch.setattr("dtfl_flower.running.ray_engine.CONNECT_WAIT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(InputError, match="port"):
        run_sweep({"config": TINY}, ray_address=f"127.0.0.1:{other.getsockname()[1]}")


@pytest.mark.parametrize("options", [{"workers": 2}, {"ray_address": "auto"}])
def test_cells_on_the_ray_engine_cannot_run_side_by_side(options):
    with pytest.raises(InputError, match="the whole cluster"):
        run_sweep({"config": TINY | {"engine": "ray"}}, **options)
