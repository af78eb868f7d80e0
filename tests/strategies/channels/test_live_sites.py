"""Slow, busy and absent real nodes, scripted on a clock that moves only when the server waits."""

from dataclasses import dataclass

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from nodes import InProcessNodes
from pulling import InstantPuller
from sklearn.datasets import load_digits
from torch import nn

import dtfl_flower as dtfl
from dtfl_flower.config.metrics import Goal
from dtfl_flower.records.coverage import Coverage
from dtfl_flower.running.evaluators import _Federated
from dtfl_flower.running.pooling import Pooling
from dtfl_flower.tasks.scores import ClassScores
from strategies.channels import live
from strategies.channels.scoring import score_of
from strategies.faces.grid import LocalGrid
from strategies.planning.patience import UNTIMED_PATIENCE_S
from strategies.protocol.contract import INTRODUCE, Introduction, Report, Update
from strategies.protocol.wire import to_record

MODEL = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
START = to_record({name: tensor.numpy() for name, tensor in MODEL.state_dict().items()})


@dataclass
class Site:
    name: str
    work_s: float = 5.0
    loss: float = 0.2
    correct: tuple = (10, 10)
    """Of ten examples in each class."""
    free_s: float = 0.0


class Sites(LocalGrid):
    """As a real node does, each handles one message at a time."""

    def __init__(self, *sites, online_s=0.0):
        super().__init__()
        self.sites, self.online_s = dict(enumerate(sites, 10)), online_s
        self.time_s, self.replies = 0.0, {}

    def get_node_ids(self):
        return list(self.sites) if self.time_s >= self.online_s else []

    def push_messages(self, messages):
        ids = [self._name(message) for message in messages]
        for key, message in zip(ids, messages, strict=True):
            site, content = self.sites[message.metadata.dst_node_id], RecordDict()
            if site.free_s > (expires_s := self.time_s + message.metadata.ttl):
                continue
            query = INTRODUCE in message.content
            if not query and message.metadata.message_type == "train":
                report = Report(1, site.loss, compute_s=0.01, first_loss=site.loss)
                content = Update(message.content["arrays"], 64, report).to_content()
            elif not query:
                scores = {"num-examples": 20, "loss": site.loss, "accuracy": sum(site.correct) / 20}
                by_class = {"class-examples": [10, 10], "class-correct": list(site.correct)}
                first = site.correct[0] + 10 - site.correct[1]
                by_class["class-predicted"] = [first, 20 - first]
                content["metrics"] = MetricRecord(scores | by_class | {"class-losses": [1.0, 1.0]})
            said = Introduction(site.name, "first", 64).to_scalars()
            content["report"] = ConfigRecord({**content.get("report", {}), **said})
            site.free_s = max(site.free_s, self.time_s) + (1 if query else site.work_s)
            if site.free_s < expires_s:
                self.replies[key] = site.free_s, Message(content, reply_to=message)
        return ids

    def pull_messages(self, message_ids):
        due = [key for key in message_ids if self.replies.get(key, [np.inf])[0] <= self.time_s]
        return [self.replies.pop(key)[1] for key in due]

    def send_and_receive(self, messages, *, timeout=None):
        raise AssertionError


@pytest.fixture
def strategy_on(monkeypatch):
    def build(grid, kind=dtfl.TwinStrategy, **settings):
        monkeypatch.setattr(live, "Puller", InstantPuller)
        monkeypatch.setattr(live, "PULL_INTERVAL_S", 1.0)
        monkeypatch.setattr(live.LiveChannel, "now_s", lambda self: grid.time_s)
        rule = dtfl.PredictorSettings(rule=True)
        return kind(dtfl.describe_model(MODEL, (4,)), predictor=rule, **settings)

    return build


def play(strategy, grid, rounds):
    events = []
    strategy.start(grid, START, rounds, on_round=events.append)
    return events


@pytest.mark.parametrize(("loss", "seated"), [(5.0, True), (0.2, False)])
def test_a_slow_node_is_heard_and_then_waited_for_only_if_it_is_needed(strategy_on, loss, seated):
    grid = Sites(Site("a"), Site("b"), Site("c"), Site("slow", 200.0, loss))
    events = play(strategy_on(grid), grid, 30)
    assert any(3 in event.state.scored for event in events)
    assert [3 in event.state.finished for event in events[20:]] == [seated] * 10


def test_an_own_apps_evaluation_finds_the_node_that_is_needed(strategy_on):
    grid = Sites(Site("a"), Site("b"), Site("c"), Site("slow", 50.0, 5.0))
    events = play(strategy_on(grid, dtfl.TwinFedAvg), grid, 16)
    assert all(3 in event.state.finished for event in events[11:])


def test_nodes_that_are_away_for_an_hour_use_up_no_round(strategy_on):
    grid = Sites(Site("a"), Site("b"), online_s=3600)
    events = play(strategy_on(grid), grid, 2)
    assert [len(event.state.finished) for event in events] == [2, 2]


def test_a_run_fails_when_no_node_comes_in_the_time_given(strategy_on):
    grid = Sites(online_s=np.inf)
    strategy = strategy_on(grid, dtfl.TwinFedAvg, nodes=dtfl.NodeSettings(wait_s=20.0))
    with pytest.raises(dtfl.InputError, match="no node could take part"):
        play(strategy, grid, 2)
    assert grid.time_s < 25


def test_the_final_figure_waits_for_busy_nodes_and_says_what_it_covers(strategy_on):
    grid = Sites(Site("a", correct=(10, 2)), Site("busy", 90.0, correct=(6, 0)), Site("hung", 1e9))
    strategy = strategy_on(grid, rounds=dtfl.RoundSettings(deadline_s=20.0))
    (event,) = play(strategy, grid, 1)
    channel, coverage = strategy.live, Coverage()
    score = _Federated(strategy, channel, Goal(), Pooling(ClassScores(), "", 2, (1,)), 120.0)
    assert score(event.arrays, False)["metrics"]["accuracy"] == 12 / 20

    began_s, final = grid.time_s, score(event.arrays, True)
    assert grid.time_s - began_s == pytest.approx(UNTIMED_PATIENCE_S, abs=2)
    assert final["metrics"]["accuracy"] == pytest.approx(18 / 40)
    assert final["worst_class_accuracy"] == pytest.approx(2 / 20)
    coverage.add_evaluation(1, final, channel, ["benign", "malignant"])
    assert coverage.weak_classes == {"malignant": 0.1}
    expected = {"round": 1, "examples": 40, "nodes": ["a", "busy"], "left_out": ["hung"]}
    assert coverage.evaluation == expected


@pytest.mark.parametrize(
    "lie",
    [
        {"class-correct": [11, 0]},
        {"class-examples": [900, 10]},
        {"class-losses": [float("nan"), 1.0]},
        {"class-losses": [1.0]},
        {"class-examples": 20, "class-correct": 1, "class-losses": 1},
    ],
)
def test_impossible_figures_for_classes_are_dropped(lie):
    def by_class(changes):
        metrics = {"num-examples": 20, "loss": 1.0, "accuracy": 0.5, "class-losses": [9.0, 11.0]}
        metrics |= {"class-examples": [10, 10], "class-correct": [5, 5], **changes}
        return score_of(metrics).by_class.tolist()

    assert by_class({}) == [[10, 10], [5, 5], [9, 11]]
    assert by_class(lie) == [[], [], []]


@pytest.mark.slow
@pytest.mark.parametrize(("delay_s", "from_round"), [(150, 0), (1200, 1)])
def test_a_node_that_takes_minutes_to_answer_is_learnt(tmp_path, monkeypatch, delay_s, from_round):
    (x, y), nodes = load_digits(return_X_y=True), InProcessNodes(tmp_path, monkeypatch)
    monkeypatch.setattr(live, "PULL_INTERVAL_S", 4.0)
    for part, name in enumerate("abc"):
        np.savez(tmp_path / f"{name}.npz", x=x[y // 4 == part], y=y[y // 4 == part])
        nodes.add(name, data=str(tmp_path / f"{name}.npz"))
    nodes.script[from_round or None] = lambda: nodes.delays_s.update(c=delay_s)
    run = nodes.run(30, strategy="twin")
    assert (run.predict(x[y >= 8]).prediction == y[y >= 8]).mean() > 0.6
    assert run.summary["evaluation"]["nodes"] == ["a", "b", "c"]
