"""The channel to real nodes, over scripted nodes and a clock that moves only when it waits."""

import threading
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAvg, QFedAvg
from pulling import InstantPuller
from torch import nn

import dtfl_flower as dtfl
from strategies.channels import live
from strategies.channels.courier import Courier
from strategies.channels.directory import NodeDirectory
from strategies.channels.orders import Orders
from strategies.channels.puller import Puller
from strategies.faces.flower_adapter import FlowerAdapter
from strategies.faces.grid import LocalGrid
from strategies.protocol import wire
from strategies.protocol.contract import Introduction, Report, Update
from strategies.protocol.wire import from_record, to_record
from strategies.rounds.loop import play_rounds
from strategies.rounds.part import Horizon
from strategies.submodels.policy import SubModel
from twins.base.snapshot import capture, restore

MODEL = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


@dataclass
class Node:
    name: str
    training_s: float = 9.0
    session: str = "first"
    dead: bool = False
    examples: int = 64
    lies: dict = field(default_factory=dict)
    change: float = 0.01
    loading_s: list = field(default_factory=list)


class Nodes(LocalGrid):
    def __init__(self, *names):
        super().__init__()
        self.nodes = {10 + number: Node(name) for number, name in enumerate(names)}
        self.time_s, self.replies, self.log = 0.0, {}, []

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        ids = [self._name(message) for message in messages]
        for key, message in zip(ids, messages, strict=True):
            node, kind = self.nodes[message.metadata.dst_node_id], message.metadata.message_type
            self.log.append((node.name, kind, message.metadata.ttl))
            content, delay_s = RecordDict({"report": ConfigRecord()}), 4.0
            if kind == "query" and node.loading_s:
                content["report"]["loading"], delay_s = True, node.loading_s.pop(0)
            if kind == "train":
                sent = from_record(message.content["arrays"])
                arrays = to_record({name: values + node.change for name, values in sent.items()})
                report = Report(message.content["config"].get("local-steps"), 1.0, 1.0, 0.01)
                content, delay_s = (
                    Update(arrays, node.examples, report).to_content(),
                    node.training_s,
                )
            content["report"].update(
                Introduction(node.name, node.session, cpu_load=0.1).to_scalars()
            )
            content["report"].update(node.lies if kind == "train" else {})
            if not node.dead and delay_s < message.metadata.ttl:
                self.replies[key] = self.time_s + delay_s, Message(content, reply_to=message)
        return ids

    def pull_messages(self, message_ids):
        due = [key for key in message_ids if self.replies.get(key, [np.inf])[0] <= self.time_s]
        return [self.replies.pop(key)[1] for key in due]

    def send_and_receive(self, messages, *, timeout=None):
        raise AssertionError("it polls every 3 s, which would overshoot deadlines")


@pytest.fixture
def play(monkeypatch, session_cache):
    """Run `twin` on three nodes. `script` maps a round to what happens once it has ended."""

    def play_twin(rounds, script=None, **settings):
        grid, events = Nodes("a", "b", "c"), []
        (script or {}).get(0, lambda grid: None)(grid)
        monkeypatch.setattr(live, "Puller", InstantPuller)
        monkeypatch.setattr(live.LiveChannel, "now_s", lambda self: grid.time_s)
        layout = dtfl.describe_model(MODEL, (4,))
        strategy = dtfl.TwinStrategy(layout, cache_dir=session_cache, **settings)

        def on_round(event):
            events.append(event)
            (script or {}).get(event.server_round, lambda grid: None)(grid)

        start = to_record({name: t.numpy() for name, t in MODEL.state_dict().items()})
        strategy.start(grid, start, rounds, on_round=on_round)
        names = strategy.live.names
        outcomes = [
            {names[d]: what for d, what in event.state.outcomes.items()} for event in events
        ]
        return grid, strategy, events, outcomes

    return play_twin


def change(node_id, **values):
    return lambda grid: vars(grid.nodes[node_id]).update(values)


NO_EXPLORING = {"twin": dtfl.TwinSettings(scouts=0, exploration=0.0)}


def test_healthy_nodes_all_take_part_and_the_deadline_settles_above_their_overhead(play):
    grid, strategy, events, outcomes = play(10)
    assert outcomes == [dict.fromkeys("abc", "completed")] * 10
    assert strategy.twins.table["overhead_s"][:3] == pytest.approx(9, abs=0.5)
    assert 9 < events[-1].state.plan.deadline_s < 16
    # Readings ride on replies, so the only queries are the introductions.
    assert [kind for _, kind, _ in grid.log].count("query") == 3
    assert grid.log[-1][2] == pytest.approx(3 * events[-1].state.plan.deadline_s + 15)


def test_a_late_reply_teaches_the_twin_but_never_enters_the_model(play):
    script = {3: change(11, training_s=22.0, change=100.0)}
    grid, strategy, events, outcomes = play(16, script, **NO_EXPLORING)
    assert outcomes[3]["b"] == "late"
    assert events[3].clock_s - events[3].state.started_s == pytest.approx(
        events[3].state.plan.deadline_s, abs=0.01
    )
    assert not any("b" in later for later in outcomes[4:])
    assert strategy.twins.table["overhead_s"][1] > events[3].state.plan.deadline_s
    assert max(values.max() for values in events[-1].arrays.values()) < 1
    # Left idle, it goes stale, and it alone is queried.
    assert {name for name, kind, _ in grid.log[3:] if kind == "query"} == {"b"}


@pytest.mark.parametrize("new_id", [12, 99])
def test_a_killed_node_costs_one_round_and_keeps_its_twin_when_it_returns(play, new_id):
    def restart(grid):
        grid.nodes[new_id] = Node("c", session="second")

    _, strategy, _, outcomes = play(14, {2: change(12, dead=True), 6: restart}, **NO_EXPLORING)
    taken_part = [each.get("c") for each in outcomes]
    assert taken_part[:6] == ["completed", "completed", "late", None, None, None]
    assert taken_part[-3:] == ["completed"] * 3
    assert strategy.live.names == ["a", "b", "c"]
    assert strategy.twins.table["finished_rounds"][2] == taken_part.count("completed")


def test_nodes_join_and_leave(play):
    script = {
        1: lambda grid: grid.nodes.update({50: Node("d")}),
        3: lambda grid: grid.nodes.pop(10),
    }
    assert set(play(5, script)[3][-1]) == {"b", "c", "d"}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"lies": {"cpu-load": 55.0}}, "cpu_load = 55.0"),
        ({"lies": {"link-mbps": float("nan")}}, "link_mbps = nan"),
        ({"lies": {"battery": "full"}}, "battery = 'full'"),
        ({"lies": {"compute-s": -1.0}}, "compute_s = -1.0"),
        ({"lies": {"samples": 10**8}}, "claims 100000000 examples"),
        ({"examples": 50_000_000}, "claims 50000000 examples"),
        ({"change": float("inf")}, "infinite"),
    ],
)
def test_an_absurd_reply_is_rejected_and_harms_nothing(play, fault, reason):
    _, strategy, events, outcomes = play(2, {1: change(11, **fault)})
    assert outcomes[1] == {"a": "completed", "b": "rejected", "c": "completed"}
    assert reason in events[1].notes[0]
    np.testing.assert_allclose(events[1].arrays["2.bias"], MODEL[2].bias.detach() + 0.02, atol=1e-6)
    assert np.nanmax(strategy.twins.table["sensors"]) <= 1
    assert np.isfinite(strategy.twins.table["log_gflops"][:3]).all()


def test_a_pull_that_blocks_holds_up_no_other_reply():
    release = threading.Event()

    class Stuck:
        def pull_messages(self, message_ids):
            if "uploading" in message_ids:
                release.wait()
            return message_ids

    puller = Puller(Courier(Stuck()))
    puller.ask(["uploading", "done"])
    assert puller.collect(30) == ["done"]
    puller.ask(["uploading"])
    assert puller.collect(0) is None
    release.set()
    assert puller.collect(30) == ["uploading"]
    assert puller.collect(0) is None


def test_errors_and_rejections_do_not_stretch_the_deadline_or_shut_anyone_out(play):
    def set_all(**values):
        return lambda grid: [vars(node).update(values) for node in grid.nodes.values()]

    script = {2: set_all(change=float("nan")), 8: set_all(change=0.01)}
    _, _, events, outcomes = play(10, script, **NO_EXPLORING)
    assert outcomes[7] == dict.fromkeys("abc", "rejected")
    assert "lower learning-rate" in events[7].notes[1]
    assert outcomes[8:] == [dict.fromkeys("abc", "completed")] * 2
    assert max(event.state.plan.deadline_s for event in events[1:]) < 20


def test_nodes_that_never_finish_cannot_make_the_deadline_grow_for_ever(play):
    def stall(grid):
        for node in grid.nodes.values():
            node.training_s = 1e9

    _, _, events, _ = play(9, {1: stall})
    assert max(event.state.plan.deadline_s for event in events) == 900


def test_two_live_nodes_with_one_name_both_take_part(play):
    outcomes = play(6, {1: lambda grid: grid.nodes.update({50: Node("a", session="other")})})[3]
    assert outcomes[-1] == dict.fromkeys(["a", "a (2)", "b", "c"], "completed")


def test_a_node_that_had_no_data_is_asked_again(play):
    outcomes = play(5, {1: change(11, examples=0), 2: change(11, examples=64)}, **NO_EXPLORING)[3]
    assert outcomes[-1]["b"] == "completed"


def test_resuming_is_not_mistaken_for_a_restart():
    before, after, arrays = NodeDirectory(), NodeDirectory(), {}
    before.hear(10, {"name": "a", "session": "first run"}, round_trip_s=4.0)
    assert before.poll(np.array([0]), 1).round_trip_s == 4
    restore(after, capture(before, arrays), arrays)
    after.hear(11, {"name": "a", "session": "second run"}, round_trip_s=4.0)
    assert np.isnan(after.poll(np.array([0]), 1).round_trip_s)
    after.hear(12, {"name": "a", "session": "rebooted"}, round_trip_s=5.0)
    assert after.poll(np.array([0]), 1).round_trip_s == 5


def test_a_device_whose_reply_is_unread_is_not_available(play):
    """Or a score asked of it would be confused with that update."""
    grid, strategy, events, _ = play(1)
    channel = strategy.live
    asked = Orders.of(np.arange(3), SubModel(events[0].arrays), 60.0, local_steps=1)
    tickets = channel.send(asked)
    (first,) = channel.collect(channel.receive(tickets, grid.time_s + 60, 1))
    assert channel.available().tolist() == [first.device]
    others = channel.collect(channel.receive(tickets, grid.time_s, 2))
    assert {reply.device for reply in others} == {0, 1, 2} - {first.device}


@pytest.mark.parametrize("flower", [FedAvg, partial(QFedAvg, 0.1)])
def test_flowers_strategies_get_replies_in_the_models_own_form(play, monkeypatch, flower):
    def mangled(arrays):
        record = wire.to_record(dict(reversed(arrays.items())))
        for array in record.values():
            array.stype = "other"
        return record

    _, twin, events, _ = play(1)
    monkeypatch.setitem(globals(), "to_record", mangled)
    adapter = FlowerAdapter(flower(), twin.policy, dtfl.RoundSettings())
    (event,) = play_rounds(adapter, twin.live, events[0].arrays, Horizon(1))
    assert len(event.state.finished) == 3
    assert list(event.arrays) == list(MODEL.state_dict())


def test_a_node_that_is_loading_is_asked_again_and_timed_by_its_last_answer(play):
    grid, strategy, _, outcomes = play(1, {0: change(11, loading_s=[6.0, 12.0])})
    assert outcomes == [dict.fromkeys("abc", "completed")]
    assert [ttl for name, kind, ttl in grid.log if (name, kind) == ("b", "query")] == [
        30,
        1800,
        1800,
    ]
    assert strategy.twins.table["round_trip_s"][:3] == pytest.approx(4, abs=0.4)


def test_a_node_cannot_keep_the_server_asking_by_loading_for_ever(play):
    grid, _, _, outcomes = play(2, {0: change(11, loading_s=[1.0] * 99)})
    assert outcomes[-1]["b"] == "completed"
    assert len(grid.nodes[11].loading_s) == 94
