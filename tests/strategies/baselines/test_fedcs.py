import numpy as np
import pytest
from bench import Bench, timed_fleet

from strategies.baselines.fedcs import schedule

IN_TURN = {"strategy": "fedcs", "uplink": "shared"}


def test_the_schedule_by_hand():
    # Row 2 ends first, at 3. Then row 0 could end at 5 and row 1 at 7; row 3 would end at 11.
    ready_s, upload_s = np.array([4.0, 0, 1, 0]), np.array([1.0, 4, 2, 6])
    assert schedule(ready_s, upload_s, 9).tolist() == [2, 0, 1]
    assert schedule(ready_s, upload_s, 8.9).tolist() == [2, 0]
    assert schedule(ready_s, upload_s, 2.9).tolist() == []


def test_uploads_take_turns_on_the_whole_band_and_waiting_costs_no_energy(tmp_path):
    values = timed_fleet(tmp_path, [2, 3, 2.5, 20]) | IN_TURN | {"deadline-s": 10.0}
    bench = Bench(values)
    (event,) = bench.run(1)
    # Ready at 2, 2.5 and 3, they hold the band until 4, 6.5 and 9.5.
    assert event.state.arrivals_s == pytest.approx({0: 4, 2: 6.5, 1: 9.5}, abs=1e-3)
    hardware = bench.experiment.config.hardware
    per_second_j = hardware.transfer_w * (1 + hardware.receive_share)
    spent_j = {each.device: each.energy_j for each in bench.channel.take_settlements()}
    assert spent_j == pytest.approx(
        {0: 2 * per_second_j, 1: 3 * per_second_j, 2: 2.5 * per_second_j}, 1e-3
    )
    (parallel,) = Bench(values | {"fedcs.uploads": "parallel"}).run(1)
    assert len(parallel.state.finished) == 2


def test_a_device_that_leaves_hands_the_band_on(tmp_path):
    fleet = timed_fleet(tmp_path, [20, 25], leaves_s={0: 35})
    bench = Bench(fleet | IN_TURN | {"deadline-s": 100.0})
    (event,) = bench.run(1)
    ((sent_s, _),) = bench.pushes
    assert event.state.arrivals_s == pytest.approx({1: 35 - sent_s + 25})


def test_waiting_for_a_turn_is_not_taken_for_a_slow_link(tmp_path):
    bench = Bench(timed_fleet(tmp_path, [2, 3, 2.5]) | IN_TURN | {"deadline-s": 10.0})
    bench.run(3)
    factors = bench.strategy.planner.estimator.twins.table["log_link_factor"]
    assert factors[:3] == pytest.approx(0, abs=0.01)


def test_a_guess_that_devices_are_slow_does_not_keep_them_out_for_ever(tmp_path):
    values = timed_fleet(tmp_path, [0.1, 0.1, 5]) | IN_TURN | {"deadline-s": 1.0}
    bench = Bench(values | {"local-steps": 3000, "samples-per-client": 32})
    plan = bench.strategy.planner.plan(1, bench.channel)
    assert bench.strategy.planner.sent.compute_s.min() > 1
    assert plan.devices.tolist() == [0, 1]


def test_nor_does_a_guess_that_links_are_slow():
    values = {"strategy": "fedcs", "num-clients": 20, "cohort-size": 6, "deadline-s": 1.3}
    assert all(event.state.finished for event in Bench(values).run(2))
