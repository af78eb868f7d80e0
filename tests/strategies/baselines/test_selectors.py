from itertools import combinations

import numpy as np
import pytest
from bench import Bench, ended_round, timed_fleet

from simulation.grids.readings import POLL_S
from strategies.planning.sampling import weighted_sample


def test_over_selection_invites_130_percent_and_closes_at_the_kth_reply(tmp_path):
    fleet = timed_fleet(tmp_path, range(1, 21))
    (event,) = Bench({**fleet, "strategy": "over-selection", "cohort-size": 10}).run(1)
    invited = event.state.plan.devices.tolist()
    assert [event.state.outcomes[d] for d in invited] == ["completed"] * 10 + ["discarded"] * 3
    assert event.clock_s == pytest.approx(2 * (invited[9] + 1))


def test_weighted_draws_follow_the_weights_that_remain():
    rng, weights = np.random.default_rng(0), np.array([1.0, 2.0, 7.0])
    draws = [tuple(weighted_sample(np.arange(3), weights, 2, rng)) for _ in range(4000)]
    assert draws.count((2, 1)) / 4000 == pytest.approx(0.7 * 2 / 3, abs=0.025)
    assert draws.count((0, 2)) / 4000 == pytest.approx(0.1 * 7 / 9, abs=0.015)


def oort(values=None):
    bench = Bench({"strategy": "oort", "fleet": "ideal", "cohort-size": 10, **(values or {})})
    return bench.strategy.planner, bench.channel


def test_oort_scores_by_hand():
    planner, _ = oort({"oort.percentile": 50.0})
    planner.learn(1, ended_round([0], {0: (1.0, 10, 1.0)}))
    planner.learn(4, ended_round([1, 2], {1: (2.0, 10, 2.0), 2: (8.0, 20, 2.0)}))
    utility = (np.array([10, 20, 40]) - 9.99) / (40 - 9.99)
    bonus = np.sqrt(0.1 * np.log(5) / np.array([1, 4, 4]))
    penalty = [1, 1, (2 / 8) ** 2]
    assert planner.scores(5, np.arange(3)) == pytest.approx((utility + bonus) * penalty)


def test_oort_gives_a_straggler_the_average_reward_and_twice_the_wait():
    planner, _ = oort()
    planner.learn(3, ended_round([0, 1, 2], {0: (1.0, 10, 1.0), 1: (2.0, 10, 3.0)}, waited_s=2.0))
    assert planner.tried[2] == [20, 3, 4]


def test_oort_rewards_only_the_examples_trained_on_and_follows_growth():
    planner, grid = oort({"batch-size": 4, "start-width": 0.25})
    planner.plan(1, grid)
    planner.learn(1, ended_round([0], {0: (2.0, 10, 3.0)}))
    assert planner.tried[0] == [4 * 3, 1, 2]
    planner.estimator.policy.awake = 0.5
    planner.plan(2, grid)
    assert planner.tried[0][2] == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize(("preset", "places", "exploited"), [("oort", 11, 1), ("fedscale", 13, 2)])
def test_oort_presets_split_the_first_round(preset, places, exploited):
    planner, grid = oort({"oort.preset": preset})
    planner.tried = {device: [1.0, 1, 1.0] for device in range(25)}
    plan = planner.plan(2, grid)
    assert (len(plan.devices), (plan.devices < 25).sum(), plan.quorum) == (places, exploited, 10)


def test_oort_exploits_only_scores_above_the_cutoff_and_then_polls_nobody():
    planner, grid = oort()
    planner.tried = {device: [100.0 if device < 12 else 1.0, 50, 1.0] for device in range(50)}
    chosen = {d for server_round in range(51, 61) for d in planner.plan(server_round, grid).devices}
    assert chosen == set(range(12))
    assert grid.now_s() == 0


@pytest.mark.parametrize("by_speed", [True, False])
def test_oort_explores_the_quick_first(tmp_path, by_speed):
    fleet = timed_fleet(tmp_path, [1] * 10 + [20] * 30)
    planner, grid = oort({**fleet, "cohort-size": 2, "oort.explore-by-speed": by_speed})
    chosen = np.concatenate([planner.plan(number, grid).devices for number in range(1, 6)])
    assert (chosen < 10).all() == by_speed


@pytest.mark.parametrize(("later_loss", "percentile"), [(1.05, 15), (2.0, 10), (6.5, 5)])
def test_oort_pacer(later_loss, percentile):
    planner, grid = oort({"num-clients": 1})
    planner.tried = {0: [1.0, 1, 1.0]}
    for server_round in range(1, 41):
        assert planner.percentile == 10
        planner.plan(server_round, grid)
        loss = 1.0 if server_round <= 20 else later_loss
        planner.learn(server_round, ended_round([0], {0: (1.0, 10, loss)}))
    assert planner.percentile == percentile


@pytest.mark.parametrize("uplink", ["shared", "independent"])
@pytest.mark.parametrize("deadline_s", [1.0, 7.5, 16.5, 33.0])
def test_fedcs_takes_the_largest_set_that_fits(tmp_path, uplink, deadline_s):
    transfer_s = np.array([5, 1, 9, 2, 3, 1.2, 7, 4])
    values = {"strategy": "fedcs", "uplink": uplink, "deadline-s": deadline_s}
    values["fedcs.uploads"] = "parallel"
    (event,) = Bench(timed_fleet(tmp_path, transfer_s) | values).run(1)

    def fits(devices):
        uploads = len(devices) if uplink == "shared" else 1
        return all(transfer_s[d] * (1 + uploads) <= deadline_s for d in devices)

    most = max(size for size in range(9) if any(map(fits, combinations(range(8), size))))
    assert sorted(event.state.finished) == sorted(np.argsort(transfer_s)[:most])
    assert len(event.state.outcomes) == most


def test_power_of_choice_takes_the_highest_losses_and_waits_for_them(tmp_path):
    values = {"strategy": "power-of-choice", "cohort-size": 3, "partition": "dirichlet"}
    bench = Bench(timed_fleet(tmp_path, [1, 1, 1, 1, 1, 4]) | values)
    clients = bench.experiment.clients

    def examples_of(device):
        rows = clients.partition.indices(device)
        return clients.data.x_train[rows], clients.data.y_train[rows]

    losses = [
        clients.score.evaluator(bench.start, *examples_of(d)).metrics["loss"] for d in range(6)
    ]
    (event,) = bench.run(1)
    assert event.state.plan.devices.tolist() == sorted(np.argsort(losses)[-3:])
    assert event.state.plan.equal_weights
    assert event.state.started_s == pytest.approx(bench.pushes[0][0] + 4)
    assert bench.pushes[0][0] >= POLL_S
    polls = bench.channel.take_settlements()[:6]
    assert sum(poll.energy_j for poll in polls) == pytest.approx(9, abs=1e-3)


def test_power_of_choice_passes_over_candidates_that_left_during_the_poll(tmp_path):
    fleet = timed_fleet(tmp_path, [1, 1, 10], leaves_s={0: 9})
    (event,) = Bench({**fleet, "strategy": "power-of-choice", "cohort-size": 2}).run(1)
    assert event.state.outcomes == {1: "completed", 2: "completed"}


def test_a_straggler_does_not_keep_an_infinite_reported_loss():
    values = {"power-of-choice.losses": "reported", "power-of-choice.factor": 4.0}
    values |= {"strategy": "power-of-choice", "fleet": "ideal", "num-clients": 4, "cohort-size": 2}
    bench = Bench(values)
    planner = bench.strategy.planner
    planner.learn(1, ended_round([0, 1, 2], {0: (1.0, 10, 1.0), 1: (1.0, 10, 3.0)}))
    assert planner.plan(2, bench.channel).devices.tolist() == [1, 3]


def test_the_oracle_loses_nothing_where_fedavg_does():
    values = {"num-clients": 30, "cohort-size": 8, "hardware.gflops": 0.0005, "deadline-s": 8.0}
    values |= {"synthetic.session-s": 10.0, "synthetic.availability": 0.6}

    def outcomes(strategy):
        events = Bench({**values, "strategy": strategy}).run(8)
        return [outcome for event in events for outcome in event.state.outcomes.values()]

    foreseen = outcomes("oracle")
    assert set(foreseen) == {"completed"} and len(foreseen) > 30
    assert outcomes("fedavg").count("late") > 10
