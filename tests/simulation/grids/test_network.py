"""The delay, both directions of a link, the server's link, and what the server hears when."""

from dataclasses import replace

import numpy as np
import pytest
from flwr.app import Message, MessageType, RecordDict
from toy_channel import Toy

from strategies.planning.plan import RoundPlan
from twins.state import CPU_LOAD, LINK


def test_a_round_by_hand_with_a_delay_both_directions_and_the_servers_link():
    toy = Toy(
        {0: {"link_mbps": 2, "downlink_mbps": 40}},
        {0: {"link_mbps": 80, "downlink_mbps": 4, "latency_s": 3}},
        latency_s=0.5,
        server_mbps=32.0,
    )
    event = toy.run_strategy(RoundPlan(np.arange(2), 60.0))
    # Each has 16 Mbit/s of the server's link in each direction, and half of the band.
    # Device 0: 0.5 s of delay, 8 Mbit down at 16 Mbit/s, 4 s of computing, and up at 1 Mbit/s.
    # Device 1: its own 3 s of delay, down at 4 Mbit/s, 4 s, and up at 16 rather than 40.
    assert event.state.arrivals_s == pytest.approx({0: 0.5 + 0.5 + 4 + 8, 1: 3 + 2 + 4 + 0.5})
    assert event.clock_s == pytest.approx(13)
    settled = {each.device: each for each in toy.channel.take_settlements()}
    assert [settled[d].duration_s for d in (0, 1)] == pytest.approx([13, 9.5])
    assert [settled[d].energy_j for d in (0, 1)] == pytest.approx([0.5 + 12 + 8, 2 + 12 + 0.5])


def test_orders_that_leave_together_divide_the_servers_link_and_a_score_sends_nothing_up():
    toy = Toy({}, {}, server_mbps=4.0)
    scout = toy.send(replace(toy.invite(1, trains=False), lasting=True))
    (trained,), _ = toy.round(toy.invite(0))
    assert trained.elapsed_s == pytest.approx(4 + 4 + 2)
    assert toy.replies(scout, 60.0)[0].elapsed_s == pytest.approx(4 + 4 / 3)


def test_later_work_shares_the_servers_link_only_with_transfers_that_have_not_ended():
    toy = Toy({}, {}, server_mbps=4.0)
    toy.send(toy.invite(0, bandwidth_share=0.5))
    toy.replies([], 3.0)  # The download has ended, and the upload is still to come.
    assert toy.round(toy.invite(1))[1][1].duration_s == pytest.approx(2 + 4 + 4)


@pytest.mark.parametrize(
    ("deadline_s", "down", "up", "energy_j"),
    [(0.5, 0, 0, 0), (1.25, 0.25, 0, 0.25), (6.25, 1, 0.25, 13.25), (7.5, 1, 0.75, 14.5)],
)
def test_the_part_of_an_interrupted_transfer_that_went_is_charged(deadline_s, down, up, energy_j):
    toy = Toy({6.5: {"link_mbps": 2}}, latency_s=2.0)
    replies, settled = toy.round(toy.invite(0), deadline_s=deadline_s)
    assert (replies, settled[0].delivered) == ([], False)
    assert (settled[0].bytes_down, settled[0].bytes_up) == (down * 1e6, up * 1e6)
    assert settled[0].energy_j == pytest.approx(energy_j)


def test_a_device_that_leaves_midway_has_sent_only_what_went_before():
    toy = Toy({5.4: {"online": False}})
    assert toy.round(toy.invite(0))[1][0].bytes_up == 400_000


def test_a_reply_that_has_left_arrives_although_its_device_goes_offline():
    toy = Toy({7.5: {"online": False}}, latency_s=2.0)
    assert toy.round(toy.invite(0))[0][0].elapsed_s == pytest.approx(8)


def test_work_in_flight_has_cost_what_it_has_done_so_far():
    toy = Toy({})
    toy.send(toy.invite(0))
    toy.replies([], 5.5)
    assert toy.channel.unsettled() == {"energy_j": 13.5, "bytes_down": 10**6, "bytes_up": 500_000}


def load_by_time():
    return {time_s: {"cpu_load": time_s / 1000} for time_s in range(200)}


def test_readings_ride_on_replies_and_nobody_waits_for_a_query():
    toy = Toy(load_by_time(), load_by_time(), latency_s=2.0, link_sensor=False)
    channel, both = toy.channel, np.arange(2)

    def taken_s():
        return (1000 * channel.poll(both, 8).sensors[:, -1, CPU_LOAD]).round().tolist()

    first = channel.poll(both, 8)
    assert (channel.now_s(), first.round_trip_s.tolist()) == (2, [2, 2])
    assert np.isnan(first.sensors[..., LINK]).all()
    (reply,), _ = toy.round(toy.invite(0))
    assert (taken_s(), reply.report.energy_j) == ([4, 1], None)

    toy.replies([], 100.0)
    toy.send(toy.invite(0))  # The idle device's reading is now stale, so it is asked.
    assert (taken_s(), channel.now_s()) == ([4, 1], 100)
    toy.replies([], 102.0)
    assert taken_s() == [4, 101]
    assert np.isnan(channel.poll(both, 8).round_trip_s).all()


def test_a_strategys_own_query_pays_the_delay():
    toy = Toy(load_by_time(), latency_s=6.0, link_sensor=False)
    query = Message(RecordDict(), toy.channel.node_id(0), MessageType.QUERY)
    (reply,) = toy.grid.send_and_receive([query])
    assert dict(reply.content["report"]) == {"name": "toy-0", "cpu-load": 0.003, "samples": 40}
    assert toy.channel.now_s() == 6


@pytest.mark.parametrize(
    ("delays_s", "ended_s", "came"),
    [
        ((0, 0, 9), 10, 2),  # Most were in time, so the deadline holds.
        ((6, 7, 8), 14, 3),
        ((6, 8, 20), 21, 2),  # Half as long again as the middle one took.
        ((6, 90, 90), 30, 1),
    ],
)
def test_a_deadline_gives_way_when_most_are_late_together(delays_s, ended_s, came):
    toy = Toy(
        *({0: {"latency_s": delay_s, "link_mbps": 24, "downlink_mbps": 8}} for delay_s in delays_s)
    )
    event = toy.run_strategy(RoundPlan(np.arange(3), 10.0, grace_s=20.0))
    assert (event.clock_s, len(event.state.finished)) == (pytest.approx(ended_s), came)
