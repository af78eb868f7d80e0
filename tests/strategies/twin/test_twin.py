"""What must hold for the twin strategy however its planner is tuned."""

from functools import partial

import numpy as np
import pytest
from bench import UNCOMPRESSED, Bench, flat
from flwr.app import ConfigRecord
from flwr.common import Code, FitRes, GetPropertiesRes, Status, parameters_to_ndarrays
from flwr.common import ndarrays_to_parameters as pack
from flwr.server import Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy

from dtfl_flower.config.cache import cache_dir
from predictor import pretraining
from predictor.features import encode
from strategies.channels.messages import orders_of
from strategies.faces.faces import Faces, _ChannelClients
from strategies.protocol.contract import ARRAYS, CONFIG, Instruction, Introduction
from strategies.protocol.wire import from_record, to_parameters, to_record
from strategies.settings import PruningSettings, RoundSettings, TwinSettings
from strategies.submodels.masks import Mask
from strategies.twin.ranking import Ranking
from strategies.twin.strategy import TwinStrategy
from twins.forecast import outlook_of
from twins.radio import Uplink

# Slow enough, on a narrow enough band, that the planner has to choose.
STRAINED = {"hardware.gflops": 0.002, "hardware.band-mhz": 1.0}


class Setup(Bench):
    def __init__(self, **values):
        super().__init__({"num-clients": 24, "cohort-size": 6, "batch-size": 8, **values})
        self.foresight = self.strategy.planner.foresight
        self.twins = self.foresight.estimator.twins

    def faces(self):
        """Return the same planner, behind Flower's two APIs."""
        own = self.strategy
        return Faces(own.planner, own.policy, growth=own.growth)

    def accuracy(self, arrays):
        data = self.experiment.data
        scores = self.experiment.clients.score.evaluator(arrays, data.x_test, data.y_test)
        return scores.metrics["accuracy"]


def on_trace(tmp_path, *rows, **values):
    path = tmp_path / "fleet.csv"
    path.write_text("\n".join(["device,time_s,link_mbps,gflops,online", *rows]))
    return Setup(**{"fleet": str(path), "num-clients": 0, **values})


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"twin.exploration": 0.4, "twin.threshold": 0.85, "seed": 1},
        {"twin.exploration": 0.0, "twin.threshold": 0.5, "deadline-s": 2.0},
        {"twin.shares": False, "twin.steps": False, "stop-in-time": False},
        {"pruning.mode": "after-training", "twin.candidates": 10},
        {"uplink": "independent", "pruning.units": "random"},
        {"cohort-size": 1, "pruning.min-width": 1.0},
        {"partition": "dirichlet", "dirichlet-alpha": 0.01},
    ],
    ids=str,
)
def test_every_plan_keeps_to_the_threshold_the_band_and_the_cohort(values):
    setup = Setup(**STRAINED, **values)
    config, events = setup.experiment.config, setup.run(8)
    plans = [event.state.plan for event in events if len(event.state.plan.devices)]
    assert any(event.state.finished for event in events)
    for plan in plans:
        assert (plan.probability[~plan.explored] > config.twin.threshold - 1e-6).all()
        assert len(set(plan.devices)) == len(plan.devices) <= config.cohort_size
        assert set(plan.devices) <= set(plan.candidates.devices)
        assert len(plan.candidates.devices) <= config.twin.candidates
        assert (setup.experiment.clients.partition.sizes[plan.devices] > 0).all()
        assert (plan.steps >= 1).all()
        assert ((plan.widths >= config.pruning.min_width) & (plan.widths <= 1)).all()
        assert config.twin.exploration or not plan.explored.any()
        assert plan.deadline_s == (config.deadline_s or plan.deadline_s)
        if config.uplink == "independent":
            assert plan.shares is None
        else:
            assert (plan.shares > 0).all()
            assert plan.shares.sum() <= 1 + 1e-9
    assert not any(event.state.rejected for event in events)


def test_messages_carry_the_plan_that_the_predictor_judged():
    setup = Setup(**STRAINED, **UNCOMPRESSED, **{"stop-in-time": True, "latency-s": 0.05})
    setup.run(4)
    strategy, masked = setup.faces(), 0
    estimator, predictor = setup.foresight.estimator, setup.foresight.learner.predictor
    for server_round in range(5, 9):
        messages = strategy.configure_train(
            server_round, to_record(setup.start), ConfigRecord(), setup.grid
        )
        plan, layout = strategy.state.plan, strategy.policy.layout
        assert len(messages) == len(plan.devices)
        for row, message in enumerate(messages):
            told = Instruction.from_scalars(message.content[CONFIG])
            assert message.metadata.dst_node_id == setup.channel.node_id(plan.devices[row])
            assert (told.local_steps, told.bandwidth_share) == (plan.steps[row], plan.shares[row])
            assert (told.server_round, told.time_budget_s) == (server_round, plan.deadline_s)
            sent = from_record(message.content[ARRAYS])
            assert len(sent["1.bias"]) == np.ceil(round(64 * plan.widths[row], 6))
            assert (told.mask is None) == (plan.widths[row] == 1)
            if told.mask:
                masked += 1
                kept = Mask.unpack(told.mask, layout.shapes).slice(setup.start)
                np.testing.assert_equal(sent, kept)

            outlook = outlook_of(setup.twins, plan.devices[[row]], setup.channel.now_s())
            level = np.searchsorted(estimator.widths, plan.widths[row])
            forecast = estimator.forecast(
                outlook, level, told.local_steps, told.bandwidth_share, plan.deadline_s, True
            )
            chance = predictor.probabilities(encode(forecast, "full", setup.foresight.hardware))
            assert chance.item() == pytest.approx(plan.probability[row], abs=1e-5)
        setup.channel.charge(100)
    assert masked


def test_twins_learn_true_speeds_and_the_model_learns_digits(tmp_path):
    speeds = [0.02, 0.05, 0.1, 0.2]
    rows = [f"d{device},0,20,{gflops},1" for device, gflops in enumerate(speeds)]
    setup = on_trace(tmp_path, *rows, **{"deadline-s": 30.0, "batch-size": 32})
    last = setup.run(10)[-1]
    learnt = [setup.twins[device].idle_gflops for device in range(4)]
    assert learnt == pytest.approx(speeds, rel=0.1)
    assert setup.accuracy(last.arrays) > 0.85


@pytest.mark.parametrize("features", ["seven", "full"])
def test_the_papers_rule_invites_every_eligible_device(features, tmp_path, monkeypatch):
    values = {"predictor.features": features, "twin.threshold": 0.5, "cohort-size": 2}
    setup = Setup(strategy="twin-paper", **STRAINED, **values, **{"deadline-s": 4.0})
    if features == "seven":  # These are pre-trained on each run's own task; a little will do.
        setup.foresight.cache_dir = tmp_path
        quick = partial(pretraining.pretrain, worlds=2, steps=50)
        monkeypatch.setattr(pretraining, "pretrain", quick)
    plans = [event.state.plan for event in setup.run(4)]
    assert max(len(plan.devices) for plan in plans) > 2
    for plan in plans:
        assert plan.devices.tolist() == plan.candidates.devices[plan.candidates.eligible].tolist()
        assert (plan.candidates.probability[~plan.candidates.eligible] <= 0.5).all()
        if len(plan.devices):
            assert plan.shares.sum() == pytest.approx(1)
            sizes = setup.experiment.clients.partition.sizes[plan.devices]
            assert plan.steps.tolist() == np.ceil(sizes / 8).tolist()


def assert_idle_but_alive(setup, events, note):
    assert [event.server_round for event in events] == [1, 2, 3]
    assert note in events[0].notes[0]
    assert all(event.notes and not event.state.finished for event in events)
    assert (np.diff([0, *(event.clock_s for event in events)]) > 0).all()
    assert events[-1].arrays is setup.start


def test_with_nobody_eligible_rounds_are_skipped_with_a_reason(tmp_path):
    values = {"deadline-s": 0.1, "twin.exploration": 0.0, "link-sensor": True, "latency-s": 0.0}
    setup = on_trace(tmp_path, "a,0,1e-9,1,1", "b,0,1e-9,1,1", **values)
    events = setup.run(3)
    assert_idle_but_alive(setup, events, "none of the 2 polled devices is likely to finish")
    assert not any(event.state.outcomes for event in events)


def test_with_nobody_finishing_the_run_goes_on_and_the_twins_take_note(tmp_path):
    values = {"deadline-s": 10.0, "twin.threshold": 0.0}
    setup = on_trace(tmp_path, "a,0,50,1e-6,1", "b,0,50,1e-6,1", **values)
    events = setup.run(3)
    assert_idle_but_alive(setup, events, "None of the 2 invited devices delivered")
    assert events[-1].clock_s >= 30
    assert (setup.twins.table["miss_rate"][:2] > 0).all()


def test_exploration_gives_a_fleet_that_looks_hopeless_a_try(tmp_path):
    values = {"deadline-s": 0.1, "twin.exploration": 0.1, "link-sensor": True, "latency-s": 0.0}
    plans = [e.state.plan for e in on_trace(tmp_path, "a,0,1e-9,1,1", **values).run(12)]
    tried = [plan for plan in plans if len(plan.devices)]
    assert tried
    assert all(plan.explored.all() for plan in tried)


def test_the_same_seed_gives_the_same_run():
    first, second = (Setup(**STRAINED).run(3)[-1] for _ in range(2))
    assert (first.clock_s, first.state.outcomes) == (second.clock_s, second.state.outcomes)
    np.testing.assert_equal(first.arrays, second.arrays)


def test_both_faces_send_the_same_invitations():
    def after_three_rounds():
        setup = Setup(**STRAINED)
        return setup.faces(), to_record(setup.run(3)[-1].arrays), setup.grid

    faces, model, grid = after_three_rounds()
    by_train = [
        (str(m.metadata.dst_node_id), dict(m.content[CONFIG]), to_parameters(m.content[ARRAYS]))
        for m in faces.configure_train(4, model, ConfigRecord(), grid)
    ]
    faces, model, grid = after_three_rounds()
    by_fit = faces.configure_fit(4, to_parameters(model), _ChannelClients(grid))
    assert by_train
    assert [(proxy.cid, ins.config, ins.parameters) for proxy, ins in by_fit] == by_train


def test_the_loop_goes_through_a_subclasss_own_faces():
    class Frozen(Faces):
        def configure_train(self, server_round, arrays, config, grid):
            return super().configure_train(server_round, arrays, ConfigRecord({"lr": 1e-12}), grid)

        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies[1:])

    setup = Setup(**{"start-width": 1.0, "fleet": "ideal"})
    setup.strategy = Frozen(setup.strategy.planner, setup.strategy.policy)
    (event,) = setup.run(1)
    assert len(event.state.finished) == len(event.state.plan.devices) - 1 > 0
    np.testing.assert_allclose(flat(event.arrays), flat(setup.start), atol=1e-6)


class LocalClient(ClientProxy):
    """A device that answers Flower's `Server` in this process."""

    get_parameters = evaluate = reconnect = None

    def __init__(self, cid, device, clients, fault=None):
        super().__init__(cid)
        self.device, self.clients, self.fault, self.told = device, clients, fault, []

    def get_properties(self, ins, timeout, group_id):
        if self.fault == "unreachable":
            raise ConnectionError
        samples = int(self.clients.partition.sizes[self.device])
        about = Introduction(f"device-{self.device}", samples=samples, link_mbps=20.0).to_scalars()
        return GetPropertiesRes(Status(Code.OK, ""), about)

    def fit(self, ins, timeout, group_id):
        self.told.append(Instruction.from_scalars(ins.config))
        if self.fault == "crashes":
            raise RuntimeError
        sent = dict(zip(self.clients.shapes, parameters_to_ndarrays(ins.parameters), strict=True))
        orders = orders_of(
            np.array([self.device]),
            [to_record(sent)],
            self.told[-1:],
            self.clients.shapes,
            self.clients.weights,
        )
        ((_, block, (report,), _),) = self.clients.train(orders)
        arrays = list(orders.models[0].upload(block.first, self.device).values())
        arrays = [values * np.nan for values in arrays] if self.fault == "diverges" else arrays
        return FitRes(Status(Code.OK, ""), pack(arrays), int(block.weights[0]), report.to_scalars())


@pytest.mark.parametrize("mode", ["structured", "after-training"])
@pytest.mark.parametrize("cid", ["{}", "c0ffee{}"])  # `start_server` names clients in hexadecimal.
def test_flowers_own_server_trains_through_configure_fit(mode, cid):
    setup, pruning = Setup(**{"num-clients": 6}), PruningSettings(mode=mode)
    strategy = TwinStrategy(
        setup.experiment.policy(pruning).layout,
        uplink=Uplink(),
        rounds=RoundSettings(cohort_size=6, deadline_s=30.0),
        twin=TwinSettings(threshold=0.0),
        pruning=pruning,
        cache_dir=cache_dir(),
    )
    strategy.initial_arrays, manager = to_record(setup.start), SimpleClientManager()
    faults = [None, None, None, "unreachable", "crashes", "diverges"]
    proxies = [
        LocalClient(cid.format(device + 10), device, setup.experiment.clients, fault)
        for device, fault in enumerate(faults)
    ]
    for proxy in proxies:
        manager.register(proxy)
    server = Server(client_manager=manager, strategy=strategy)
    history, _ = server.fit(num_rounds=5, timeout=None)

    assert [bool(proxy.told) for proxy in proxies] == [fault != "unreachable" for fault in faults]
    assert all(told.local_steps and told.bandwidth_share for told in proxies[0].told)
    assert len(history.metrics_distributed_fit["train_loss"]) == 5
    final = dict(zip(setup.start, parameters_to_ndarrays(server.parameters), strict=True))
    assert setup.accuracy(final) > 0.6


def test_a_device_with_a_handful_of_examples_ranks_by_what_it_can_teach():
    ranking, rng = Ranking(), np.random.default_rng(0)
    ranking.last_round = {0: 6, 1: 2}
    merit, fullness = np.array([1.0, 1, 4, 1, 4]), np.array([1, 1, 0.05, 1, 0.15])
    # In round 10 they are worth 4, 8, 2, infinity and 6.
    assert ranking.order(10, np.arange(5), merit, fullness, rng).tolist() == [3, 1, 4, 0, 2]
