import sys
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
from bench import UNCOMPRESSED, Bench, flat, recorded, timed_fleet
from flwr.serverapp.strategy import FedAvg, FedMedian
from paths import ROOT

import dtfl_flower as dtfl
from dtfl_flower.config.registry import FLOWER_STRATEGIES, STRATEGIES
from dtfl_flower.config.schema import FIELDS

SMALL = {"num-clients": 12, "cohort-size": 4, "partition": "dirichlet", "samples-per-client": 20}
SMALL |= {"hierarchy.edge-rounds": 1}


def conditions(bench):
    devices, experiment = np.arange(12), bench.experiment
    process = getattr(experiment.fleet.process, "base", experiment.fleet.process)  # Without edges.
    states = process.states_at(devices, np.tile([0.0, 900.0], (12, 1)))
    split = np.concatenate([experiment.clients.partition.indices(d) for d in devices])
    weights = [tensor.numpy().ravel() for tensor in experiment.model.state_dict().values()]
    return states.sensors, states.gflops, states.online, split, np.concatenate(weights)


@pytest.mark.parametrize(
    "name", [n for n in (*STRATEGIES, *FLOWER_STRATEGIES) if n != "twin-paper"]
)
def test_every_strategy_trains_under_the_same_conditions(name):
    bench = Bench({**SMALL, "strategy": name})
    events = bench.run(2)
    assert not np.array_equal(flat(events[-1].arrays), flat(bench.start))
    np.testing.assert_equal(conditions(bench), conditions(Bench({**SMALL, "strategy": "fedavg"})))


@pytest.mark.parametrize(
    ("name", "polls"),
    [("fedavg", 0), ("refl", 0), ("FedAvg", 0), ("oort", 1), ("fedcs", 1), ("heterofl", 1)],
)
def test_a_strategy_that_reads_devices_first_waits_for_their_introductions(name, polls):
    bench = Bench({**SMALL, "strategy": name, "latency-s": 3.0})
    bench.channel.clock_s = 100.0
    bench.run(1)
    assert bench.pushes[0][0] == pytest.approx(100 + polls * 3)


class Frozen(FedAvg):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        for name, array in arrays.items():
            arrays[name] = type(array)(np.full(array.shape, self.value))
        return arrays, metrics


class FirstOnly(dtfl.Planner):
    def plan(self, server_round, fleet):
        return dtfl.RoundPlan(fleet.available()[:1], 60.0)


@pytest.fixture
def own(monkeypatch):
    module = SimpleNamespace(
        Frozen=Frozen,
        FirstOnly=FirstOnly,
        median=lambda experiment: FedMedian(),
        nothing=lambda experiment: None,
        __spec__=None,
    )
    monkeypatch.setitem(sys.modules, "own", module)


def test_a_users_flower_class_gets_its_arguments(own):
    (event,) = Bench({**SMALL, "strategy": "own:Frozen", "flower.arguments": "value=0.5"}).run(1)
    assert set(flat(event.arrays)) == {0.5}


def test_a_users_factory_or_planner(own):
    made, named = (Bench({**SMALL, "strategy": n}).run(1)[0] for n in ("own:median", "FedMedian"))
    np.testing.assert_array_equal(flat(made.arrays), flat(named.arrays))
    (event,) = Bench({**SMALL, "fleet": "ideal", "strategy": "own:FirstOnly"}).run(1)
    assert event.state.outcomes == {0: "completed"}
    with pytest.raises(dtfl.InputError, match="neither a Strategy nor a Planner"):
        Bench({"strategy": "own:nothing"})


def test_the_example_selector_settles_on_the_quickest(tmp_path):
    values = {"strategy": "examples.own_selector:Quickest", "cohort-size": 2}
    fleet = timed_fleet(tmp_path, [5, 1, 90, 2, 4, 3])
    rows = recorded(tmp_path, {**fleet, **values, "num-server-rounds": 4}).clients
    assert rows[rows["round"] < 4].device.nunique() == 6
    assert rows[rows["round"] == 4].device.tolist() == ["d01", "d03"]


def test_every_strategy_has_a_place_in_the_example_sweep():
    sweep = tomllib.loads((ROOT / "examples/every_strategy.toml").read_text())
    assert {*sweep["grid"]["strategy"], *sweep["strategies"]} == {*STRATEGIES, *FLOWER_STRATEGIES}


def test_the_docs_name_every_baseline_and_its_keys():
    page = (ROOT / "docs/baselines.md").read_text()
    topics = {*STRATEGIES, "server", "flower"} - {"twin", "hierarchical"}
    keys = [key for key in FIELDS if "." in key and key.split(".")[0] in topics]
    assert [name for name in (*FLOWER_STRATEGIES, *keys) if f"`{name}`" not in page] == []


def test_without_the_network_twin_invites_those_expected_to_fit(tmp_path):
    values = {"predictor.rule": True, "twin.exploration": 0.0, "pruning.min-width": 1.0}
    values |= UNCOMPRESSED
    fleet = timed_fleet(tmp_path, [1, 4, 4.8, 9])  # Twice that, and a tenth, must fit in 10 s.
    run = recorded(tmp_path, {**fleet, **values, "deadline-s": 10.0, "num-server-rounds": 1})
    assert run.candidates.probability.tolist() == [1, 1, 0, 0]
    assert run.clients.device.tolist() == ["d00", "d01"]
    assert not (run.folder / "predictor.safetensors").exists()
