"""`dtfl node` itself: its options, and its life beside a real SuperLink."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from bundles import wait_until_dead, write_app

from dtfl_flower import InputError
from dtfl_flower.launch.local_federation import CONNECTION, LocalFederation
from dtfl_flower.launch.superlink import free_port
from strategies.protocol.flower_supernode import read_options


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--isolation process", "--isolation"),
        ("--allow-runtime-dependency-installation", "--allow-runtime"),
        ("--superexec-auth-secret-file secret", "--superexec"),
        ("--auth-supernode-public-key key.pub", "public-key"),
        ("--auth-supernode-private-key key", "needs TLS"),
        ("--superlink nowhere", "--superlink nowhere"),
        ("--node-config a=b", "--node-config"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(arguments, named):
    with pytest.raises(InputError, match=named):
        read_options(["--insecure", *arguments.split()])


def test_a_missing_key_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*absent"):
        read_options(["--auth-supernode-private-key", str(tmp_path / "absent")])


def test_options_mean_what_they_do_to_flower():
    options = read_options(["--insecure", "--max-retries=2", "--node-config", 'a=1 b="x y"'])
    assert (options.node_config, options.max_retries) == ({"a": 1, "b": "x y"}, 2)
    assert not options.listens
    assert read_options(["--insecure", "--port=9094"]).listens


@pytest.mark.slow
def test_any_app_runs_and_no_worker_outlives_its_run_or_the_node(tmp_path):
    app, pids, port = write_app(tmp_path / "app"), tmp_path / "pids", free_port()
    with ThreadPoolExecutor() as pool, LocalFederation() as federation:
        federation.start_superlink()
        federation.start_node("only", {}, options=[f"--port={port}"])
        federation.await_nodes()
        assert httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
        log = federation.run(app, {"orders": "one two"}, connection=CONNECTION)
        first, second = map(json.loads, re.findall(r"said (\{.*\})", log))
        assert (first["torch"], first["twins"], second["seen"]) == (True, "bundle", 2)
        wait_until_dead([first["pid"]])

        values = {"orders": "hang", "file": str(pids)}
        running = pool.submit(federation.stream, app, values, connection=CONNECTION)
        while not (pids.exists() and pids.read_text()):
            assert not running.done(), running.result()
            time.sleep(0.1)
        node = psutil.Process(federation.nodes["only"].pid)
        family = [process.pid for process in node.children(recursive=True)]
        assert set(map(int, pids.read_text().split())) < set(family)
        node.kill()
        wait_until_dead(family)
