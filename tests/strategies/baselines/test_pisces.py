import numpy as np
import pytest
from bench import Bench, flat, timed_fleet

from strategies.rounds.stale import Dispatch


def change(bench, device, server_round, arrays):
    return flat(bench.trained(device, arrays, server_round=server_round)) - flat(arrays)


def test_it_paces_its_steps_and_weighs_changes_by_examples_and_staleness(tmp_path):
    """Replies take 2, 2.4 and 6.5 s. With the slowest known, steps are 6.5 / 3 s apart."""
    values = {"strategy": "pisces", "cohort-size": 3, "samples-per-client": 0}
    bench = Bench(timed_fleet(tmp_path, [1, 1.2, 3.25]) | values | {"partition": "dirichlet"})
    bench.strategy.durations_s = {2: 6.5}
    first, second = bench.run(2)
    assert [first.clock_s, second.clock_s] == pytest.approx([6.5 / 3, 13 / 3], abs=1e-3)
    sizes = [len(bench.experiment.clients.partition.indices(device)) for device in (0, 1)]
    assert sizes[0] != sizes[1]
    np.testing.assert_allclose(
        flat(first.arrays), flat(bench.start) + change(bench, 0, 1, bench.start), atol=1e-6
    )
    changes = [change(bench, 0, 2, first.arrays), change(bench, 1, 1, bench.start) / 2**0.5]
    step = np.average(changes, 0, sizes)
    np.testing.assert_allclose(flat(second.arrays), flat(first.arrays) + step, atol=1e-6)
    report = second.state.finished[1].report
    assert bench.strategy.rewards[1] == pytest.approx(sizes[1] * report.squared_loss**0.5)
    assert bench.strategy.stalenesses == {0: [0, 0], 1: [1]}


def test_choices_and_the_interval_by_hand():
    pisces = Bench({"strategy": "pisces", "cohort-size": 4, "pisces.staleness-bound": 0.5}).strategy
    pisces.rewards = {0: 10.0, 1: 30.0, 2: 12.0}
    pisces.stalenesses = {0: [0], 1: [10, 20], 2: [3]}
    assert pisces.scores(np.arange(3)) == pytest.approx([10, 7.5, 6])
    rng = np.random.default_rng(0)
    assert pisces.choose(np.arange(3), 2, rng).tolist() == [0, 1]
    assert pisces.exploration == pytest.approx(0.9 * 0.98)
    chosen = np.concatenate([pisces.choose(np.arange(9), 1, rng) for _ in range(500)])[100:]
    assert pisces.exploration == 0.3
    assert (chosen > 2).mean() == pytest.approx(0.3, abs=0.07)
    assert set(chosen[chosen <= 2]) == {0}

    pisces.durations_s = {0: 2.0, 1: 10.0}
    for working, longest_s in (([0], 2), ([0, 1], 10), ([0, 7], 6)):
        pisces.in_flight = dict.fromkeys(working, Dispatch(1, 0.0, 60.0, None))
        assert pisces.interval_s() == longest_s / 2


def test_a_fleet_smaller_than_the_concurrency_gets_all_of_the_band(tmp_path):
    values = {"strategy": "fedbuff", "cohort-size": 20, "fedbuff.buffer": 1, "uplink": "shared"}
    bench = Bench(timed_fleet(tmp_path, [1, 2]) | values)
    bench.run(3)
    assert {message.content["config"]["bandwidth-share"] for message in bench.sent} == {0.5}
