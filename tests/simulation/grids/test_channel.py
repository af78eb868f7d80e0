"""The simulated clock by hand, with no delay and with the papers' sensors."""

import math
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp.strategy import FedAvg
from numpy.testing import assert_array_equal
from toy_channel import START, Toy

from strategies.planning.plan import RoundPlan
from strategies.protocol.wire import to_record
from twins.base.errors import InputError
from twins.base.snapshot import capture, restore
from twins.radio import Uplink
from twins.state import BATTERY, LINK
from twins.work import STEP_MARGIN, UPLOAD_MARGIN

FAILING = {
    "offline": {2: {"online": False}},
    "battery": {0: {"battery": 0.04}},  # 1 J to download, then 3 J last 1 s.
    "memory": {2: {"memory_load": 0.99}},  # 1 MiB is free, and three copies need 3 MB.
}


def test_two_devices_by_hand():
    toy = Toy(
        {3: {"cpu_load": 0.5}, 8: {"link_mbps": 16}},
        {0: {"link_mbps": 4, "gflops": 3}, 1: {"link_mbps": 16}},
        samples=[40, 25],
    )
    tickets = toy.send(toy.invite(0, bandwidth_share=0.25), toy.invite(1, bandwidth_share=0.5))
    (first,), (second,) = toy.replies(tickets, 60.0), toy.replies(tickets, 60.0)

    # Device 1: 4 Mbit by 1 s and the rest in 0.25 s; 25 examples at 0.05 s; 1 s at 8 Mbit/s.
    assert (first.device, first.elapsed_s) == (1, pytest.approx(1.25 + 1.25 + 1))
    # Device 0: 1 s down; two steps by 3 s and two at half speed by 7 s; then 2 Mbit by 8 s and
    # the other 6 at 4 Mbit/s.
    assert (second.device, second.elapsed_s) == (0, pytest.approx(9.5))
    assert toy.channel.now_s() == pytest.approx(9.5)
    report = second.report
    assert (report.compute_s, report.energy_j) == pytest.approx((6, 1 + 6 * 3 + 2.5))

    quick, slow = toy.channel.take_settlements()
    assert (quick.energy_j, slow.energy_j) == pytest.approx((1.25 + 1.25 * 3 + 1, 21.5))
    assert (quick.local_steps, slow.local_steps) == (3, 4)
    assert (quick.bandwidth_share, slow.bandwidth_share) == (0.5, 0.25)
    assert {quick.bytes_down, quick.bytes_up, slow.bytes_down, slow.bytes_up} == {10**6}
    assert toy.channel.take_settlements() == []


@pytest.mark.parametrize(
    ("uplink", "shares", "uploads_s"),
    [
        (Uplink(), (None, None), (2, 2)),
        (Uplink(), (0.8, None), (1.25, 5)),
        (Uplink(shared=False), (0.1, None), (1, 1)),
        # 8 Mbit/s on 4 MHz is a ratio of 3. A fifth of the band gives 0.8 log2(16) = 3.2 Mbit/s.
        (Uplink(band_mhz=4.0), (0.2, 0.2), (2.5, 2.5)),
    ],
)
def test_shares_slow_the_upload_only(uplink, shares, uploads_s):
    toy = Toy({}, {}, uplink=uplink)
    _, settled = toy.round(*(toy.invite(d, bandwidth_share=s) for d, s in enumerate(shares)))
    assert [settled[device].duration_s - 5 for device in (0, 1)] == pytest.approx(uploads_s)


@pytest.mark.parametrize("shares", [(0.6, 0.5), (1.0, None), (0.0, 0.5), (-0.5, 1.2)])
def test_impossible_shares_are_refused(shares):
    toy = Toy({}, {})
    with pytest.raises(ValueError, match="sum to at most 1"):
        toy.send(*(toy.invite(d, bandwidth_share=s) for d, s in enumerate(shares)))
    assert toy.channel.available().tolist() == [0, 1]


def test_work_in_flight_keeps_its_device_and_its_share():
    toy = Toy({}, {})
    tickets = toy.send(toy.invite(0, bandwidth_share=0.7))
    assert toy.channel.available().tolist() == [1]
    with pytest.raises(ValueError, match="sum to at most 1"):
        toy.send(toy.invite(1, bandwidth_share=0.4))
    toy.channel.abandon(tickets)
    assert toy.round(toy.invite(1, bandwidth_share=1.0))[1][1].duration_s == pytest.approx(6)


def test_pruning_after_training_saves_upload_only_and_pays_for_its_bits():
    toy = Toy({})
    settled = toy.round(toy.invite(0, pruning_ratio=0.75))[1][0]
    assert (settled.bytes_down, settled.bytes_up) == (10**6, 250_000 + 250_000 // 8)
    assert settled.duration_s == pytest.approx(1 + 4 + 0.28125)


def test_asking_for_a_loss_pays_the_download_and_one_forward_pass():
    toy = Toy({})
    settled = toy.round(toy.invite(0, trains=False))[1][0]
    assert settled.duration_s == pytest.approx(1 + 4 / 3)


def test_a_device_without_data_only_transfers():
    toy = Toy({}, samples=[0])
    settled = toy.round(toy.invite(0, local_steps=5, time_budget_s=9.0))[1][0]
    assert (settled.local_steps, settled.duration_s) == (0, pytest.approx(2))


@pytest.mark.parametrize("cause", FAILING)
def test_a_failure_is_recorded_and_the_server_waits_in_vain(cause):
    toy = Toy(FAILING[cause])
    replies, settled = toy.round(toy.invite(0), deadline_s=30.0)
    assert (replies, toy.ran, toy.channel.now_s()) == ([], [], 30)
    assert (settled[0].failure, settled[0].bytes_down, settled[0].bytes_up) == (cause, 10**6, 0)
    assert (settled[0].duration_s, settled[0].energy_j) == pytest.approx((2, 1 + 3))


def test_a_failed_device_does_not_reply_to_a_server_that_would_wait_for_ever():
    toy = Toy({}, FAILING["offline"])
    tickets = toy.send(toy.invite(0), toy.invite(1))
    assert [reply.device for reply in toy.replies(tickets, math.inf, 2)] == [0]
    assert [device for device, _ in toy.ran] == [0]


def test_a_late_device_abandons_its_work_when_the_round_closes():
    toy = Toy({5: {"online": False}})  # It would have failed, but only after the deadline.
    replies, settled = toy.round(toy.invite(0), deadline_s=3.0)
    assert (replies, toy.ran, settled[0].failure, settled[0].bytes_up) == ([], [], None, 0)
    assert (settled[0].duration_s, settled[0].energy_j) == pytest.approx((3, 1 + 2 * 3))
    assert toy.channel.available().tolist() == [0]
    assert toy.replies([0], 100.0) == []


def test_a_strategy_cannot_tell_failures_from_lateness():
    toy = Toy({}, *FAILING.values(), {0: {"gflops": 0.01}})
    event = toy.run_strategy(RoundPlan(np.arange(5), 20.0))
    assert event.state.outcomes == {0: "completed", 1: "late", 2: "late", 3: "late", 4: "late"}
    assert (event.clock_s, event.state.arrivals_s) == (20, {0: pytest.approx(1 + 4 + 5)})
    failures = {each.device: each.failure for each in toy.channel.take_settlements()}
    assert failures == {0: None, 1: "offline", 2: "battery", 3: "memory", 4: None}


def test_a_client_error_is_noted_and_does_not_hold_up_the_round():
    event = Toy({}, {}, broken=[0]).run_strategy(RoundPlan(np.arange(2), 20.0))
    assert (event.state.outcomes, event.clock_s) == ({0: "error", 1: "completed"}, pytest.approx(7))
    assert event.notes == ("The reply of toy-0 failed: out of cheese",)


def test_training_that_nobody_reads_is_charged_but_not_run():
    toy = Toy({0: {"gflops": 0.5}}, {})
    event = toy.run_strategy(RoundPlan(np.arange(2), 60.0, quorum=1))
    assert (event.state.outcomes, event.clock_s) == (
        {0: "discarded", 1: "completed"},
        pytest.approx(7),
    )
    assert [device for device, _ in toy.ran] == [1]
    energy_j = {each.device: each.energy_j for each in toy.channel.take_settlements()}
    assert energy_j == pytest.approx({0: 1 + 6 * 3, 1: 1 + 4 * 3 + 2})


def test_drain_accumulates_until_the_device_charges():
    toy = Toy({0: {"battery": 0.32, "charging": 0}, 200: {"charging": 1}, 210: {"charging": 0}})

    def level():
        return toy.channel.poll(np.array([0]), 1).sensors[0, 0, BATTERY]

    for expected in (0.18, 0.04):  # Each round takes 14 of the 32 J.
        assert toy.round(toy.invite(0))[1][0].failure is None
        assert level() == pytest.approx(expected)
    last = toy.round(toy.invite(0))[1][0]
    assert (last.failure, last.duration_s) == ("battery", pytest.approx(2))
    toy.replies([], 199.0)
    assert toy.grid.get_node_ids() == []

    toy.replies([], 300.0)
    assert toy.grid.get_node_ids() == [toy.channel.node_id(0)]
    assert level() == pytest.approx(0.32)
    assert toy.round(toy.invite(0))[1][0].failure is None


def test_only_work_after_unplugging_drains_the_battery():
    toy = Toy({0: {"battery": 0.5, "charging": 1}, 4: {"charging": 0}})
    toy.round(toy.invite(0))  # After 4 s: one step and the upload, 4 J.
    assert toy.channel.poll(np.array([0]), 1).sensors[0, 0, BATTERY] == pytest.approx(0.46)


def test_node_ids_are_those_online_now():
    toy = Toy({10: {"online": False}}, {0: {"online": False}, 10: {"online": True}})
    assert toy.grid.get_node_ids() == [toy.channel.node_id(0)]
    toy.replies([], 10.0)
    assert toy.grid.get_node_ids() == [toy.channel.node_id(1)]


@pytest.mark.parametrize(
    ("now_s", "ends_s"), [(5.0, [np.nan, 5]), (14.9, [5, 10]), (15.0, [10, 15]), (23.0, [15, 20])]
)
def test_a_poll_takes_a_fifth_of_a_second_and_shows_only_ended_intervals(now_s, ends_s):
    toy = Toy({start: {"link_mbps": start + 5} for start in range(0, 30, 5)})  # Each says its end.
    toy.replies([], now_s)
    telemetry = toy.channel.poll(np.array([0]), 2)
    assert toy.channel.now_s() == pytest.approx(now_s + 0.2)
    assert_array_equal(telemetry.time_s[0], ends_s)
    assert_array_equal(telemetry.sensors[0, :, LINK], ends_s)


def test_the_first_poll_of_a_trace_waits_for_an_interval_to_end():
    toy = Toy({})
    assert toy.channel.poll(np.array([0]), 1).time_s.item() == 5
    assert toy.channel.now_s() == pytest.approx(5.2)


def test_a_query_is_answered_by_online_devices_with_the_sensors_they_have():
    toy = Toy({0: {"cpu_load": 0.25}}, {0: {"online": False}})
    queries = (Message(RecordDict(), toy.channel.node_id(d), MessageType.QUERY) for d in (0, 1))
    (reply,) = toy.grid.send_and_receive(queries)
    expected = {"name": "toy-0", "link-mbps": 8, "cpu-load": 0.25, "samples": 40}
    assert (dict(reply.content["report"]), toy.ran) == (expected, [])


def test_the_client_is_told_the_steps_that_the_stopping_rule_leaves():
    toy, told = Toy({}), {"lead_s": 1.0, "upload_s": 1.0}
    budget_s = 1 + 3 + STEP_MARGIN + UPLOAD_MARGIN - 0.5  # Too little in hand after three steps.
    settled = toy.round(toy.invite(0, local_steps=20, time_budget_s=budget_s, **told))[1][0]
    assert toy.ran == [
        (0, {"server-round": 0, "local-steps": 3, "lead-s": 1, "upload-s": 1, "simulated": True})
    ]
    assert (settled.local_steps, settled.duration_s) == (3, pytest.approx(5))
    assert settled.energy_j == pytest.approx(1 + 3 * 3 + 1)


def test_a_lasting_question_outlives_rounds_and_a_checkpoint_and_its_loss_is_noticed():
    def toy_fleet():
        return Toy({0: {"link_mbps": 0.8}}, FAILING["offline"])

    first, second, arrays = toy_fleet(), toy_fleet(), {}
    questions = (replace(first.invite(device, trains=False), lasting=True) for device in (0, 1))
    tickets = first.send(*questions)
    restore(second.channel, capture(first.channel, arrays), arrays)
    assert second.channel.lasting() == dict(enumerate(tickets))
    assert (second.replies(tickets, 5.0, 2), list(second.channel.lasting())) == ([], [0])
    (answer,) = second.replies(tickets, 60.0)
    assert (answer.device, answer.elapsed_s, second.ran) == (0, pytest.approx(10 + 4 / 3), [])


def test_a_message_to_an_unknown_node_is_refused():
    toy = Toy({})
    with pytest.raises(InputError, match="there is no device"):
        toy.send(toy.invite(1))


def test_flowers_own_fedavg_meets_a_straggler():
    toy = Toy({}, {}, {0: {"gflops": 0.01}}, samples=[10, 30, 40])
    start = to_record(START)
    result = FedAvg(fraction_evaluate=0.0).start(toy.grid, start, num_rounds=2, timeout=20.0)
    # Each round adds (10 x 1 + 30 x 2) / 40, and waits out the timeout for device 2.
    assert result.arrays.to_numpy_ndarrays()[0][0, :3] == pytest.approx([2 * 1.75] * 3)
    assert toy.channel.now_s() == 40
    shares = [each.bandwidth_share for each in toy.channel.take_settlements()]
    assert shares == pytest.approx([1 / 3] * 6)
