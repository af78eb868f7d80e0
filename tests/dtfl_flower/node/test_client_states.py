"""SCAFFOLD on real nodes, which keep their own states."""

import shutil

import numpy as np
import pytest
from bench import recorded, timed_fleet
from nodes import InProcessNodes
from records import assert_same_model

from strategies.protocol.parcels import RECORDS, STATE
from strategies.protocol.wire import to_record

KEYS = {"client": "scaffold", "strategy": "fedavg", "partition": "shards", "batch-size": 8}
KEYS |= {"samples-per-client": 20, "deadline-s": 10.0, "schedule": "cosine", "schedule-rounds": 6}


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("DTFL_CACHE_DIR", str(tmp_path / "cache"))
    nodes = InProcessNodes(tmp_path, monkeypatch)
    for device in range(3):
        nodes.add(f"d{device:02}", **{"partition-id": device, "num-partitions": 3})
    return nodes


def outcomes(run, device):
    return run.clients.outcome[run.clients.device == device].tolist()


@pytest.mark.slow
def test_real_nodes_agree_with_a_simulation_through_losses_restarts_and_a_step_back(
    nodes, tmp_path
):
    """d01 trains in round 2, but too slowly. Each run restarts the nodes."""
    fleet = timed_fleet(tmp_path, [0.1] * 3)
    rows = (tmp_path / "fleet.csv").read_text()
    (tmp_path / "fleet.csv").write_text(rows + "\nd01,0.5,1e-5,1e4,1\nd01,11,2,1e4,1")
    simulated = recorded(tmp_path, KEYS | fleet | {"num-server-rounds": 6})

    nodes.script = {2: lambda: nodes.delays_s.update(d01=12)}
    first = nodes.run(2, **KEYS)
    nodes.delays_s.clear()
    with pytest.raises(KeyboardInterrupt):
        nodes.script = {6: interrupt}
        nodes.run(6, **KEYS, resume=str(first.folder), **{"checkpoint-every-s": 1e6})
    real = nodes.run(6, **KEYS, resume=str(first.folder))

    expected = ["completed", "late", *["completed"] * 4]
    assert outcomes(real, "d01") == outcomes(simulated, "d01") == expected
    assert_same_model(real, simulated, atol=1e-6)
    assert max(len(list(own.iterdir())) for own in tmp_path.glob("cache/client-states/*")) == 3
    assert real.summary["bytes_up"] >= 17 * 2 * 4810 * 4


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.slow
def test_the_flower_engine_equals_the_batched_one(nodes, tmp_path, monkeypatch):
    """A simulated device's state travels with its work, so its node stores nothing."""

    def answer(messages):
        ids = nodes.push_messages(messages)
        return [nodes.replies.pop(key)[1] for key in ids]

    monkeypatch.setattr(nodes, "send_and_receive", answer)
    keys = KEYS | {"fleet": "synthetic", "num-clients": 3, "strategy": "federated-dropout"}
    batched = recorded(tmp_path, keys | {"num-server-rounds": 3})
    assert_same_model(nodes.run(3, **keys), batched, atol=1e-6)
    assert not (tmp_path / "cache" / "client-states").exists()


def test_a_lost_state_starts_the_algorithm_afresh(nodes, tmp_path):
    """With every control at zero, the round after the loss is FedAvg's."""
    nodes.script = {2: lambda: shutil.rmtree(tmp_path / "cache" / "client-states")}
    run = nodes.run(3, **KEYS)
    assert outcomes(run, "d00") == ["completed", "error", "completed"]
    assert "starts afresh" in run.rounds.note[1]

    nodes.script = {2: lambda: nodes.delays_s.update(dict.fromkeys(nodes.configs, 11))}
    nodes.script[3] = nodes.delays_s.clear
    assert_same_model(run, nodes.run(3, **KEYS | {"client": "plain"}))


@pytest.mark.parametrize(
    "tamper",
    [
        lambda content: content.pop(RECORDS),
        lambda content: content.update({RECORDS: to_record({"change": np.zeros(3, "f4")})}),
        lambda content: content.update(
            {RECORDS: to_record({"change": np.full(4810, np.nan, "f4")})}
        ),
        lambda content: content.update({STATE: to_record({"control": np.zeros(4810, "f4")})}),
    ],
    ids=["missing", "short", "nan", "state"],
)
def test_unsound_records_are_rejected(nodes, tamper):
    nodes.tamper = lambda name, content: name == "d01" and RECORDS in content and tamper(content)
    assert nodes.run(1, **KEYS).clients.outcome.tolist() == ["completed", "rejected", "completed"]
