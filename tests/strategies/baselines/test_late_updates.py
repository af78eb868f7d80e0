"""REFL and FedBuff, whose devices work on after a round ends."""

import numpy as np
import pytest
from bench import Bench, flat, recorded, timed_fleet

from strategies.baselines.refl import stale_weights
from strategies.channels.orders import Orders, Reply

ROUGH = {
    "num-clients": 30,
    "cohort-size": 6,
    "fedbuff.buffer": 3,
    "refl.max-staleness": 1,
    "hardware.gflops": 0.0005,
    "synthetic.session-s": 20.0,
    "synthetic.availability": 0.6,
    "deadline-s": 10.0,
    "num-server-rounds": 12,
}


def change(bench, device, server_round, arrays):
    return flat(bench.trained(device, arrays, server_round=server_round)) - flat(arrays)


def test_fedbuff_damps_each_change_from_its_own_start(tmp_path):
    values = {"strategy": "fedbuff", "cohort-size": 3, "fedbuff.buffer": 2}
    bench = Bench(timed_fleet(tmp_path, [1, 1.5, 2]) | values)
    first, second = bench.run(2)
    assert [first.clock_s, second.clock_s] == pytest.approx([3, 5])
    step = (change(bench, 0, 1, bench.start) + change(bench, 1, 1, bench.start)) / 2
    np.testing.assert_allclose(flat(first.arrays), flat(bench.start) + step, atol=1e-6)
    step = (change(bench, 0, 2, first.arrays) + change(bench, 2, 1, bench.start) / 2**0.5) / 2
    np.testing.assert_allclose(flat(second.arrays), flat(first.arrays) + step, atol=1e-6)


def test_fedbuff_replaces_each_finisher_at_once(tmp_path):
    fleet = timed_fleet(tmp_path, np.linspace(1, 3, 20))
    values = {"strategy": "fedbuff", "cohort-size": 4, "fedbuff.buffer": 3, "uplink": "shared"}
    run = recorded(tmp_path, {**fleet, **values, "num-server-rounds": 5})
    rows = run.clients
    assert run.rounds.completed.tolist() == [3] * 5
    assert (rows.bandwidth_share == 1 / 4).all()
    for time_s in np.linspace(0.1, run.rounds.clock_s[2], 20, endpoint=False):
        assert ((rows.started_s <= time_s) & (time_s < rows.started_s + rows.duration_s)).sum() == 4


def test_refl_weights_by_hand():
    weights = stale_weights(np.array([[1.0], [3], [4], [6]]), np.array([0, 0, 1, 3]))
    by_hand = np.array(
        [1, 1, 0.65 / 2 + 0.35 * (1 - np.exp(-4 / 16)), 0.65 / 4 + 0.35 * (1 - np.exp(-1))]
    )
    assert weights == pytest.approx(by_hand)


def test_refl_prefers_devices_that_stay_for_a_round_and_then_leave():
    strategy = Bench({"strategy": "refl"}).strategy
    for server_round in range(1, 13):
        # Device 0 never leaves, 1 leaves at once, and 2 stays for two rounds.
        online = [True, server_round % 2 == 1, server_round % 3 != 0]
        strategy.select(server_round, np.flatnonzero(online), 0)
    assert strategy.select(13, np.arange(3), 1).tolist() == [2]


def test_refl_bars_participants_for_five_rounds_unless_places_would_stay_empty():
    strategy = Bench({"strategy": "refl"}).strategy
    chosen = [strategy.select(number, np.arange(12), 2).tolist() for number in range(1, 8)]
    assert sorted(np.ravel(chosen[:6])) == list(range(12))
    assert chosen[6] == chosen[0]
    assert strategy.select(8, np.arange(12), 4).tolist() == sorted(chosen[1] + chosen[2])


def test_refl_closes_at_its_target_and_records_each_fate_when_it_is_known(tmp_path):
    fleet = timed_fleet(tmp_path, [1, 1, 1.5, 100, 1], leaves_s={4: 0.5})
    values = {"strategy": "refl", "cohort-size": 5, "refl.target-ratio": 0.4}
    run = recorded(tmp_path, {**fleet, **values, "refl.max-staleness": 1, "num-server-rounds": 2})
    assert run.rounds.clock_s.tolist() == pytest.approx([2, 4])
    late = run.clients[run.clients.device > "d01"]
    assert late["round"].tolist() == [2, 2, 2]
    assert late.outcome.tolist() == ["completed", "late", "offline"]
    assert late.started_s.tolist() == [0, 0, 0]
    assert late.energy_j.tolist() == pytest.approx([3, 4, 0.5], abs=1e-3)


@pytest.mark.parametrize("uplink", ["shared", "independent"])
def test_late_work_takes_refl_places_only_on_a_shared_band(tmp_path, uplink):
    values = {"strategy": "refl", "cohort-size": 4, "refl.factor": 1.0, "deadline-s": 6.0}
    bench = Bench(timed_fleet(tmp_path, np.linspace(1, 9, 30)) | values | {"uplink": uplink})
    bench.run(8)
    invited = [len(orders.devices) for _, orders in bench.pushes]
    if uplink == "shared":
        shares = [message.content["config"]["bandwidth-share"] for message in bench.sent]
        assert shares == pytest.approx([1 / 4] * len(shares))
        assert min(invited) < 4 < sum(invited)
    else:
        assert invited == [4] * 8


@pytest.mark.parametrize("strategy", ["refl", "fedbuff"])
def test_each_invitation_is_recorded_once_unless_it_is_still_in_flight(tmp_path, strategy):
    bench = Bench({**ROUGH, "strategy": strategy})
    bench.run(ROUGH["num-server-rounds"])
    run = recorded(tmp_path, {**ROUGH, "strategy": strategy})
    rows, names = run.clients, list(bench.experiment.fleet.names)

    invited = [
        (device, round(time_s, 3)) for time_s, orders in bench.pushes for device in orders.devices
    ]
    unfinished = [(d, sent.sent_s) for d, sent in bench.strategy.in_flight.items()]
    ended = list(zip(map(names.index, rows.device), rows.started_s, strict=True))
    assert unfinished
    assert sorted(invited) == sorted(
        (device, round(time_s, 3)) for device, time_s in ended + unfinished
    )
    assert set(rows.outcome) == {"completed", "late", "offline"}
    for cost, unsettled in run.summary["in_flight"].items():
        assert run.summary[cost] == pytest.approx(rows[cost].sum() + unsettled)
    assert run.summary["in_flight"]["energy_j"] > 0
    for time_s in rows.started_s + 1e-4:
        working = (rows.started_s <= time_s) & (time_s < rows.started_s + rows.duration_s)
        assert rows.bandwidth_share[working].sum() <= 1 + 1e-5


@pytest.mark.parametrize("strategy", ["refl", "fedbuff"])
def test_errors_do_not_close_a_round(tmp_path, strategy):
    values = {"strategy": strategy, "fedbuff.buffer": 1, "refl.target-ratio": 0.5}
    bench = Bench(timed_fleet(tmp_path, [1, 2]) | values)
    work = bench.channel.workers

    def first_fails(orders, intake):
        return [
            work(Orders.of_rows([(orders, row)]), intake)[0] if device else Reply(0, error="broken")
            for row, device in enumerate(orders.devices)
        ]

    bench.channel.workers = first_fails
    assert bench.run(1)[0].state.outcomes == {0: "error", 1: "completed"}
