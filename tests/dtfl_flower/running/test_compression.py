"""Whole runs in few bits: on the clock, on nodes, and under each kind of strategy."""

import numpy as np
import pandas as pd
import pytest
from bench import KNOWN_TIMES, Bench, flat, recorded, timed_fleet
from nodes import InProcessNodes
from records import assert_same_model
from torch import nn

import dtfl_flower as dtfl
from strategies.protocol.codecs import CODED_CHANGE, leaving_out
from strategies.protocol.few_bits import FLOPS_PER_VALUE
from strategies.protocol.wire import to_record, value_bytes

FEW_BITS = {"compression.up-bits": 2, "compression.down-bits": 6}
SMALL = {"strategy": "fedavg", "samples-per-client": 20, "batch-size": 8, "num-clients": 3}
WEIGHTS, BLOCKS = 4810, 19
UP_BYTES, DOWN_BYTES = 4 + BLOCKS * (4 + 64), 4 + BLOCKS * (4 + 192)


def awkward():
    """It has running statistics, a frozen layer and a tied one."""
    first, second, frozen = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)
    second.weight = first.weight
    stem = nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU()
    return nn.Sequential(*stem, first, second, frozen.requires_grad_(False), nn.Linear(16, 10))


class Forgetful(dtfl.Planner):
    """Each device leaves out another tensor."""

    def plan(self, server_round, fleet):
        told = {"left_out": leaving_out(np.eye(3, 4, dtype=bool))}
        return dtfl.RoundPlan(np.arange(3), 60.0, told=told)


def forgetful():
    return Forgetful()


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("DTFL_CACHE_DIR", str(tmp_path / "cache"))
    nodes = InProcessNodes(tmp_path, monkeypatch)
    for device in range(3):
        nodes.add(f"d{device:02}", **{"partition-id": device, "num-partitions": 3})
    return nodes


def test_the_clock_charges_the_bytes_and_the_coding(tmp_path):
    (fleet := tmp_path / "fleet.csv").write_text("device,time_s,link_mbps,gflops\nd,0,0.1,0.001")
    keys = SMALL | KNOWN_TIMES | {"fleet": str(fleet), "num-clients": 1, "uplink": "independent"}
    bench = Bench(keys | FEW_BITS)
    (event,) = bench.run(1)
    (truth,), hardware = bench.channel.take_settlements(), bench.experiment.config.hardware
    assert (truth.bytes_down, truth.bytes_up) == (DOWN_BYTES, UP_BYTES)
    assert value_bytes(bench.sent[0].content["arrays"]) == DOWN_BYTES
    compute_s = (20 * 6 * 64 * 74 + 2 * FLOPS_PER_VALUE * WEIGHTS) / 1e6
    down_s, up_s = DOWN_BYTES * 8e-5, UP_BYTES * 8e-5
    assert event.clock_s == pytest.approx(down_s + compute_s + up_s)
    radio_j = hardware.transfer_w * (hardware.receive_share * down_s + up_s)
    assert truth.energy_j == pytest.approx(radio_j + hardware.compute_w * compute_s)


def test_a_score_is_of_the_compressed_download_and_is_charged_as_one(tmp_path):
    keys = SMALL | timed_fleet(tmp_path, [1.0] * 3) | {"strategy": "power-of-choice"}
    losses = []
    for bits in (32, 1):
        bench = Bench(keys | {"cohort-size": 1, "compression.down-bits": bits})
        bench.run(1)
        (_, asked), *_ = bench.pushes
        losses.append(bench.experiment.clients.work(asked, None)[0].metrics["loss"])
    scores = [each for each in bench.channel.take_settlements() if not each.bytes_up]
    assert {each.bytes_down for each in scores} == {4 + BLOCKS * (4 + 32)}
    assert losses[0] != losses[1]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"strategy": "fedbuff", "fedbuff.buffer": 2},
        {"strategy": "FedAvg"},
        pytest.param({"strategy": "hierarchical"}, marks=pytest.mark.slow),
        {"client": "scaffold"},
        {"start-width": 0.5},
    ],
    ids=str,
)
def test_the_server_keeps_none_of_the_downloads_rounding(keys):
    """One bit down changes each weight by three quarters of itself, and training by nothing."""
    keys = SMALL | {"learning-rate": 1e-9} | keys
    (exact, _), (_, last) = (Bench(keys | {"compression.down-bits": b}).run(2) for b in (32, 1))
    assert last.state.finished
    np.testing.assert_allclose(flat(last.arrays), flat(exact.arrays), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"model": f"{__name__}:awkward"},
        {"model": f"{__name__}:awkward", "api": "fit"},
        {"strategy": "federated-dropout", "client": "scaffold"},
        {"strategy": f"{__name__}:forgetful", "api": "fit"},
    ],
    ids=str,
)
def test_real_nodes_send_the_bytes_and_reach_the_model_of_a_simulation(nodes, tmp_path, keys):
    keys = SMALL | FEW_BITS | keys
    fleet = timed_fleet(tmp_path, [0.1] * 3) | {"api": "train", "num-server-rounds": 2}
    simulated, real = recorded(tmp_path, keys | fleet), nodes.run(2, **keys)
    assert_same_model(simulated, real, atol=1e-5)
    assert set(real.clients.outcome) == {"completed"}
    sent = real.exchanges[real.exchanges.kind == "train"].sort_values(["sent_s", "device"])
    assert sent.bytes_up.tolist() == real.clients.bytes_up.tolist()
    assert real.clients.bytes_up.tolist() == simulated.clients.bytes_up.tolist()
    assert real.clients.bytes_down.tolist() == simulated.clients.bytes_down.tolist()


def linear():
    return nn.Linear(8, 1)


def test_a_tiny_model_goes_down_exactly_and_so_fits_to_the_noise(tmp_path):
    """Six bits would leave an error of 3% of the target's spread."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 8))).add_prefix("x")
    table["label"] = table.sum(axis=1) / np.sqrt(8) + rng.normal(0, 0.003, 300)
    table.to_csv(tmp_path / "table.csv", index=False)
    keys = {"dataset": str(tmp_path / "table.csv"), "model": f"{__name__}:linear", "fleet": "ideal"}
    keys |= {"strategy": "fedavg", "num-clients": 2, "batch-size": 8, "learning-rate": 0.2}
    run = recorded(tmp_path, keys | FEW_BITS | {"num-server-rounds": 10, "metric": "rmse"})
    assert set(run.clients.bytes_down) == {4 * 9}
    assert run.summary["final_metric"] < 0.005


def test_a_node_that_sends_a_bad_payload_is_rejected_alone(nodes):
    def tamper(name, content):
        if name == "d01" and CODED_CHANGE in content.get("arrays", ()):
            content["arrays"] = to_record({CODED_CHANGE: np.full(UP_BYTES, 255, np.uint8)})

    nodes.tamper = tamper
    run = nodes.run(1, **SMALL | FEW_BITS)
    assert run.clients.outcome.tolist() == ["completed", "rejected", "completed"]


def test_flowers_faces_round_an_update_only_once():
    """Through messages, a simulated reply is passed on in the bytes that the device made."""
    direct, faced = Bench(SMALL | FEW_BITS), Bench(SMALL | FEW_BITS | {"api": "fit"})
    faced.strategy.api = "train"
    first, second = (flat(bench.run(2)[-1].arrays) for bench in (direct, faced))
    np.testing.assert_allclose(first, second, atol=1e-6)


@pytest.mark.slow
def test_work_in_flight_resumes_exactly(tmp_path):
    keys = SMALL | FEW_BITS | {"strategy": "fedbuff", "fedbuff.buffer": 2, "num-clients": 6}
    options = {"quiet": True, "report": False}
    whole = dtfl.run(keys | {"num-server-rounds": 5}, out=tmp_path / "whole", **options)
    dtfl.run(keys | {"num-server-rounds": 2}, out=tmp_path / "parts", **options)
    more = {"num-server-rounds": 5}
    assert_same_model(whole, dtfl.run(None, more, out=tmp_path / "parts", resume=True, **options))
