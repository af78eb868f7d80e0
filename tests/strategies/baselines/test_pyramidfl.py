import numpy as np
import pytest
from bench import Bench, ended_round, flat, recorded, timed_fleet
from nodes import InProcessNodes
from records import assert_same_model

KEYS = {"strategy": "pyramidfl", "batch-size": 4}


def timed(tmp_path, transfer_s, **keys):
    """Return a planner whose twins know that a step takes 0.3 s. The base is five steps."""
    bench = Bench(timed_fleet(tmp_path, transfer_s) | KEYS | keys)
    planner, devices = bench.strategy.planner, np.arange(len(transfer_s))
    planner.estimator.refresh(bench.channel, devices)
    table, flops = planner.estimator.twins.table, bench.strategy.policy.cost(1).flops_per_sample
    table["log_gflops"], table["finished_rounds"] = np.log(4 * flops / 0.3e9), 1
    return planner, lambda: planner.plan_for(1, devices, bench.channel)


def test_dropout_rises_with_rank_and_the_untried_are_typical(tmp_path):
    planner, _ = timed(tmp_path, [1] * 4)
    planner.norms = {0: 1.0, 1: 9.0, 3: 3.0}
    planner.estimator.twins.table["samples"][3] = 10
    assert planner.dropouts(np.arange(4)) == pytest.approx([0.475, 0.1, 0.225, 0.35])


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({"cohort-size": 3}, [50, 11, 5, 5]),
        ({"cohort-size": 3, "pyramidfl.confidence": 0.5}, [36, 8, 5, 5]),
        ({"cohort-size": 3, "pyramidfl.spares": False}, [50, 11, 5]),
        ({"cohort-size": 4, "deadline-s": 21.0}, [50, 5, 5, 5]),
    ],
)
def test_the_quick_fill_their_idle_time_up_to_ten_times_the_base(tmp_path, keys, steps):
    """The transfers take 1, 18, 20 and 30 s."""
    whole = {"pyramidfl.least-dropout": 0.0, "pyramidfl.most-dropout": 0.0}
    _, plan = timed(tmp_path, [0.5, 9, 10, 15], **keys, **whole)
    assert plan().steps.tolist() == steps


def test_oort_judges_a_device_by_its_base_steps(tmp_path):
    planner, _ = timed(tmp_path, [1])
    state = ended_round([0], {0: (10.0, 20, 1.0)})
    state.finished[0].report.local_steps, state.finished[0].report.compute_s = 20, 8.0
    planner.learn(1, state)
    assert planner.tried[0][2] == 2 + 8 * 5 / 20


def test_tensors_left_out_keep_their_values_save_time_and_count_in_the_norm(tmp_path):
    chance = {"pyramidfl.least-dropout": 0.5, "pyramidfl.most-dropout": 0.5, "seed": 0}
    bench = Bench(timed_fleet(tmp_path, [1]) | KEYS | chance)
    (event,) = bench.run(1)
    trained = bench.trained(0, bench.start, server_round=1)
    sent = [name for name in trained if (event.arrays[name] != bench.start[name]).any()]
    assert 0 < len(sent) < len(trained)
    for name in sent:
        np.testing.assert_allclose(event.arrays[name], trained[name], atol=1e-6)
    share = sum(trained[name].size for name in sent) / 4810
    assert event.state.arrivals_s[0] == pytest.approx(1 + share, abs=1e-3)
    norm = np.linalg.norm(flat(trained) - flat(bench.start))
    assert bench.strategy.planner.norms == {0: pytest.approx(norm, rel=1e-5)}


@pytest.mark.slow
def test_real_nodes_leave_out_what_simulated_ones_do(tmp_path, monkeypatch):
    nodes = InProcessNodes(tmp_path, monkeypatch)
    for device in range(3):
        nodes.add(f"d{device:02}", **{"partition-id": device, "num-partitions": 3})
    keys = KEYS | {"local-steps": 3, "samples-per-client": 20, "pyramidfl.confidence": 0.0}
    simulated = recorded(tmp_path, keys | timed_fleet(tmp_path, [1] * 3) | {"num-server-rounds": 1})
    assert simulated.clients.bytes_up.min() < 4 * 4810
    assert_same_model(nodes.run(1, **keys), simulated, atol=1e-6)
