"""The simulated clock by hand. Unless a test says otherwise, a device downloads for 1 s at 1 W,
takes four steps of 1 s at 3 W, and uploads for 1 s over its share at 1 W."""

import math

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MessageType, RecordDict
from flwr.serverapp.strategy import FedAvg
from numpy.testing import assert_array_equal
from toys import fleet_of

from simulation.grids.batch_grid import FIRST_NODE_ID, BatchGrid
from simulation.grids.fleet_grid import FleetGrid
from simulation.world import Workload, World
from strategies.planning.plan import Planner, RoundPlan
from strategies.protocol.contract import ARRAYS, CONFIG, Instruction, Report, Update
from strategies.protocol.wire import from_record, to_record
from strategies.rounds.planned import PlannedStrategy
from strategies.settings import PruningSettings
from strategies.submodels.layout import ModelLayout, TensorLayout
from strategies.submodels.policy import SubModelPolicy
from twins.base.errors import InputError
from twins.radio import Uplink
from twins.settings import HardwareSettings
from twins.state import BATTERY, LINK
from twins.work import STEP_MARGIN, UPLOAD_MARGIN

# 250,000 floats are 1 MB. Used 100 times each, they cost 3 x 2 x 25e6 = 0.15 GFLOP an example.
LAYOUT = ModelLayout({"w": TensorLayout((10, 25_000), np.dtype("f4"), True, uses=100)})
HARDWARE = HardwareSettings(battery_wh=100 / 3600, memory_mb=100.0)  # 100 J.
FAILING = {
    "offline": {2: {"online": False}},
    "battery": {0: {"battery": 0.04}},  # 1 J to download, then 3 J last 1 s.
    "memory": {2: {"memory_load": 0.99}},  # 1 MiB is free, and three copies need 3 MB.
}


class Toy:
    """A fleet whose device d adds d + 1 to every weight, and the messages that it really ran."""

    def __init__(self, *devices, uplink=None, samples=None, broken=()):
        self.ran, self.broken = [], broken
        self.samples = np.array(samples or [40] * len(devices))
        inner = BatchGrid(len(devices), lambda messages: list(map(self.answer, messages)))
        world = World(fleet_of(*devices), uplink or Uplink(), HARDWARE)
        workload = Workload(LAYOUT, self.samples, batch_size=10, local_epochs=1)
        self.grid = FleetGrid(inner, inner.get_node_ids(), world, workload)

    def answer(self, message):
        device = message.metadata.dst_node_id - FIRST_NODE_ID
        self.ran.append((device, dict(message.content[CONFIG])))
        if device in self.broken:
            return Message(Error(0, "out of cheese"), reply_to=message)
        arrays = {k: v + device + 1 for k, v in from_record(message.content[ARRAYS]).items()}
        update = Update(to_record(arrays), int(self.samples[device]), Report(compute_s=999.0))
        return Message(update.to_content(), reply_to=message)

    def invite(self, device, kind=MessageType.TRAIN, **instruction):
        config = ConfigRecord(Instruction(**instruction).to_scalars())
        content = RecordDict({ARRAYS: ArrayRecord(), CONFIG: config})
        return Message(content, self.grid.node_id(device), kind)

    def round(self, *messages, deadline_s=60.0):
        """Return the replies, and the settlements by device."""
        replies = self.grid.send_and_receive(messages, timeout=deadline_s)
        return replies, {each.device: each for each in self.grid.take_settlements()}

    def run_strategy(self, plan):
        class Fixed(Planner):
            def plan(self, server_round, fleet):
                return plan

        events = []
        policy = SubModelPolicy(LAYOUT, PruningSettings(min_width=1.0), 10, 0)
        start = to_record({"w": np.zeros((10, 25_000), "f4")})
        PlannedStrategy(Fixed(), policy).start(self.grid, start, 1, on_round=events.append)
        return events[0]


def test_two_devices_by_hand():
    toy = Toy(
        {3: {"cpu_load": 0.5}, 8: {"link_mbps": 16}},
        {0: {"link_mbps": 4, "gflops": 3}, 1: {"link_mbps": 16}},
        samples=[40, 25],
    )
    toy.grid.push([toy.invite(0, bandwidth_share=0.25), toy.invite(1, bandwidth_share=0.5)])
    first, second = toy.grid.next_reply(60.0), toy.grid.next_reply(60.0)

    # Device 1: 4 Mbit by 1 s and the rest in 0.25 s; 25 examples at 0.05 s; 1 s at 8 Mbit/s.
    assert (first.device, first.elapsed_s) == (1, pytest.approx(1.25 + 1.25 + 1))
    # Device 0: 1 s down; two steps by 3 s and two at half speed by 7 s; then 2 Mbit by 8 s and
    # the other 6 at 4 Mbit/s.
    assert (second.device, second.elapsed_s) == (0, pytest.approx(9.5))
    assert toy.grid.now_s() == pytest.approx(9.5)
    report = Update.from_content(second.message.content).report
    assert (report.compute_s, report.energy_j) == pytest.approx((6, 1 + 6 * 3 + 2.5))

    quick, slow = toy.grid.take_settlements()
    assert (quick.energy_j, slow.energy_j) == pytest.approx((1.25 + 1.25 * 3 + 1, 21.5))
    assert (quick.local_steps, slow.local_steps) == (3, 4)
    assert (quick.bandwidth_share, slow.bandwidth_share) == (0.5, 0.25)
    assert {quick.bytes_down, quick.bytes_up, slow.bytes_down, slow.bytes_up} == {10**6}
    assert toy.grid.take_settlements() == []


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
        toy.grid.push([toy.invite(d, bandwidth_share=s) for d, s in enumerate(shares)])
    assert toy.grid.available().tolist() == [0, 1]


def test_work_in_flight_keeps_its_device_and_its_share():
    toy = Toy({}, {})
    toy.grid.push([toy.invite(0, bandwidth_share=0.7)])
    assert toy.grid.available().tolist() == [1]
    with pytest.raises(ValueError, match="sum to at most 1"):
        toy.grid.push([toy.invite(1, bandwidth_share=0.4)])
    toy.grid.abandon()
    assert toy.round(toy.invite(1, bandwidth_share=1.0))[1][1].duration_s == pytest.approx(6)


def test_pruning_after_training_saves_upload_only_and_pays_for_its_bits():
    toy = Toy({})
    settled = toy.round(toy.invite(0, pruning_ratio=0.75))[1][0]
    assert (settled.bytes_down, settled.bytes_up) == (10**6, 250_000 + 250_000 // 8)
    assert settled.duration_s == pytest.approx(1 + 4 + 0.28125)


def test_asking_for_a_loss_pays_the_download_and_one_forward_pass():
    toy = Toy({})
    settled = toy.round(toy.invite(0, MessageType.EVALUATE))[1][0]
    assert settled.duration_s == pytest.approx(1 + 4 / 3)


def test_a_device_without_data_only_transfers():
    toy = Toy({}, samples=[0])
    settled = toy.round(toy.invite(0, local_steps=5, time_budget_s=9.0))[1][0]
    assert (settled.local_steps, settled.duration_s) == (0, pytest.approx(2))


@pytest.mark.parametrize("cause", FAILING)
def test_a_failure_is_recorded_and_the_server_waits_in_vain(cause):
    toy = Toy(FAILING[cause])
    replies, settled = toy.round(toy.invite(0), deadline_s=30.0)
    assert (replies, toy.ran, toy.grid.now_s()) == ([], [], 30)
    assert (settled[0].failure, settled[0].bytes_down, settled[0].bytes_up) == (cause, 10**6, 0)
    assert (settled[0].duration_s, settled[0].energy_j) == pytest.approx((2, 1 + 3))


def test_a_failed_device_does_not_reply_to_a_server_that_would_wait_for_ever():
    toy = Toy({}, FAILING["offline"])
    toy.grid.push([toy.invite(0), toy.invite(1)])
    assert toy.grid.next_reply(math.inf).device == 0
    assert toy.grid.next_reply(math.inf) is None
    assert [device for device, _ in toy.ran] == [0]


def test_a_late_device_abandons_its_work_when_the_round_closes():
    toy = Toy({5: {"online": False}})  # It would have failed, but only after the deadline.
    replies, settled = toy.round(toy.invite(0), deadline_s=3.0)
    assert (replies, toy.ran, settled[0].failure, settled[0].bytes_up) == ([], [], None, 0)
    assert (settled[0].duration_s, settled[0].energy_j) == pytest.approx((3, 1 + 2 * 3))
    assert toy.grid.available().tolist() == [0]
    assert toy.grid.next_reply(100.0) is None


def test_a_strategy_cannot_tell_failures_from_lateness():
    toy = Toy({}, *FAILING.values(), {0: {"gflops": 0.01}})
    event = toy.run_strategy(RoundPlan(np.arange(5), 20.0))
    assert event.outcomes == {0: "completed", 1: "late", 2: "late", 3: "late", 4: "late"}
    assert (event.clock_s, event.state.arrivals_s) == (20, {0: pytest.approx(1 + 4 + 5)})
    failures = {each.device: each.failure for each in toy.grid.take_settlements()}
    assert failures == {0: None, 1: "offline", 2: "battery", 3: "memory", 4: None}


def test_a_client_error_is_noted_and_does_not_hold_up_the_round():
    event = Toy({}, {}, broken=[0]).run_strategy(RoundPlan(np.arange(2), 20.0))
    assert (event.outcomes, event.clock_s) == ({0: "error", 1: "completed"}, pytest.approx(7))
    assert event.notes == ("The reply of toy-0 failed: out of cheese",)


def test_training_that_nobody_reads_is_charged_but_not_run():
    toy = Toy({0: {"gflops": 0.5}}, {})
    event = toy.run_strategy(RoundPlan(np.arange(2), 60.0, quorum=1))
    assert (event.outcomes, event.clock_s) == ({0: "discarded", 1: "completed"}, pytest.approx(7))
    assert [device for device, _ in toy.ran] == [1]
    energy_j = {each.device: each.energy_j for each in toy.grid.take_settlements()}
    assert energy_j == pytest.approx({0: 1 + 6 * 3, 1: 1 + 4 * 3 + 2})


def test_drain_accumulates_until_the_device_charges():
    toy = Toy({0: {"battery": 0.32, "charging": 0}, 200: {"charging": 1}, 210: {"charging": 0}})

    def level():
        return toy.grid.poll(np.array([0]), 1).sensors[0, 0, BATTERY]

    for expected in (0.18, 0.04):  # Each round takes 14 of the 32 J.
        assert toy.round(toy.invite(0))[1][0].failure is None
        assert level() == pytest.approx(expected)
    last = toy.round(toy.invite(0))[1][0]
    assert (last.failure, last.duration_s) == ("battery", pytest.approx(2))
    toy.grid.next_reply(199.0)
    assert toy.grid.get_node_ids() == []

    toy.grid.next_reply(300.0)
    assert toy.grid.get_node_ids() == [FIRST_NODE_ID]
    assert level() == pytest.approx(0.32)
    assert toy.round(toy.invite(0))[1][0].failure is None


def test_only_work_after_unplugging_drains_the_battery():
    toy = Toy({0: {"battery": 0.5, "charging": 1}, 4: {"charging": 0}})
    toy.round(toy.invite(0))  # After 4 s: one step and the upload, 4 J.
    assert toy.grid.poll(np.array([0]), 1).sensors[0, 0, BATTERY] == pytest.approx(0.46)


def test_node_ids_are_those_online_now():
    toy = Toy({10: {"online": False}}, {0: {"online": False}, 10: {"online": True}})
    assert toy.grid.get_node_ids() == [toy.grid.node_id(0)]
    toy.grid.next_reply(10.0)
    assert toy.grid.get_node_ids() == [toy.grid.node_id(1)]


@pytest.mark.parametrize(
    ("now_s", "ends_s"), [(5.0, [np.nan, 5]), (14.9, [5, 10]), (15.0, [10, 15]), (23.0, [15, 20])]
)
def test_a_poll_takes_a_fifth_of_a_second_and_shows_only_ended_intervals(now_s, ends_s):
    toy = Toy({start: {"link_mbps": start + 5} for start in range(0, 30, 5)})  # Each says its end.
    toy.grid.next_reply(now_s)
    telemetry = toy.grid.poll(np.array([0]), 2)
    assert toy.grid.now_s() == pytest.approx(now_s + 0.2)
    assert_array_equal(telemetry.time_s[0], ends_s)
    assert_array_equal(telemetry.sensors[0, :, LINK], ends_s)


def test_the_first_poll_of_a_trace_waits_for_an_interval_to_end():
    toy = Toy({})
    assert toy.grid.poll(np.array([0]), 1).time_s.item() == 5
    assert toy.grid.now_s() == pytest.approx(5.2)


def test_a_query_is_answered_by_online_devices_with_the_sensors_they_have():
    toy = Toy({0: {"cpu_load": 0.25}}, {0: {"online": False}})
    (reply,), _ = toy.round(toy.invite(0, MessageType.QUERY), toy.invite(1, MessageType.QUERY))
    expected = {"name": "toy-0", "link-mbps": 8, "cpu-load": 0.25, "samples": 40}
    expected |= {"can-shrink": True, "can-limit-steps": True, "can-stop-early": True}
    assert (dict(reply.content["report"]), toy.ran) == (expected, [])


def test_the_client_is_told_the_steps_that_the_stopping_rule_leaves():
    toy = Toy({})
    budget_s = 1 + 3 + STEP_MARGIN + UPLOAD_MARGIN - 0.5  # Too little in hand after three steps.
    settled = toy.round(toy.invite(0, local_steps=20, time_budget_s=budget_s))[1][0]
    assert toy.ran == [(0, {"server-round": 0, "local-steps": 3, "simulated": True})]
    assert (settled.local_steps, settled.duration_s) == (3, pytest.approx(5))
    assert settled.energy_j == pytest.approx(1 + 3 * 3 + 1)


def test_pulling_moves_the_clock_until_the_reply_comes():
    toy = Toy({})
    ids = toy.grid.push_messages([toy.invite(0)])
    assert toy.grid.pull_messages(ids) == []
    (reply,) = toy.grid.pull_messages(ids)
    assert (reply.metadata.reply_to_message_id, toy.grid.now_s()) == (ids[0], pytest.approx(6))


def test_a_message_to_an_unknown_node_is_refused():
    toy = Toy({})
    with pytest.raises(InputError, match="there is no node"):
        toy.grid.push([toy.invite(1)])


def test_flowers_own_fedavg_meets_a_straggler():
    toy = Toy({}, {}, {0: {"gflops": 0.01}}, samples=[10, 30, 40])
    start = ArrayRecord([np.zeros(3, "f4")])
    result = FedAvg(fraction_evaluate=0.0).start(toy.grid, start, num_rounds=2, timeout=20.0)
    # Each round adds (10 x 1 + 30 x 2) / 40, and waits out the timeout for device 2.
    assert result.arrays.to_numpy_ndarrays()[0] == pytest.approx([2 * 1.75] * 3)
    assert toy.grid.now_s() == 40
    shares = [each.bandwidth_share for each in toy.grid.take_settlements()]
    assert shares == pytest.approx([1 / 3] * 6)
