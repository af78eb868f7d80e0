from types import SimpleNamespace

import numpy as np
import pytest
import torch
from bench import Bench, ended_round, flat, recorded
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
from torch import nn

import dtfl_flower as dtfl
from dtfl_flower.config.registry import STRATEGIES
from dtfl_flower.records.recorder import Recorder
from dtfl_flower.tasks.models.built_in import build_model
from dtfl_flower.tasks.models.description import describe_model
from dtfl_flower.tasks.models.shrinking import shrink
from strategies.protocol.contract import Instruction
from strategies.rounds import growth
from strategies.rounds.growth import Growth, muted
from strategies.submodels.layout import ModelLayout
from strategies.submodels.masks import Mask, input_gain


def arrays_of(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def first_round(bench):
    """Of a run that is long enough to start narrow."""
    return next(bench.rounds(30))


def widths(losses):
    grower, found = Growth(SimpleNamespace(awake=0.25, layout=ModelLayout({}))), []
    for loss in losses:
        grower.after(1, ended_round([0], {0: (1.0, 10, float(loss))}))
        found.append(grower.width)
    return found


def test_a_stalled_model_widens_whenever_the_time_has_grown_two_and_a_half_times():
    found = widths([1.0] * 700)
    changes = {number + 2: found[number + 1] for number in np.flatnonzero(np.diff(found))}
    assert changes == {40: 0.35, 100: 0.5, 250: 0.7, 625: 1.0}


def test_a_model_that_is_still_learning_stays_narrow():
    assert set(widths(1 / np.sqrt(np.arange(1, 200)))) == {0.25}


@pytest.mark.parametrize("name", ["mlp", "2nn", "lenet", "cnn"])
def test_the_muted_model_computes_nearly_what_its_awake_part_does(name):
    model = build_model(name, (1, 28, 28), 10, seed=0)
    layout = describe_model(model, (1, 28, 28))
    awake, x = layout.mask(0.25), torch.rand(16, 1, 28, 28, generator=torch.manual_seed(0))

    def gap():
        return (model(x) - shrink(model, awake)(x)).norm().item()

    before = gap()
    quiet = muted(layout, arrays_of(model), awake)
    model.load_state_dict({key: torch.tensor(values) for key, values in quiet.items()})
    assert gap() < before / 3


def test_devices_train_only_what_is_awake_and_scale_by_their_share_of_that():
    bench = Bench({"pruning.units": "prefix"})
    event = first_round(bench)
    shapes = bench.strategy.policy.layout.shapes
    assert event.state.model_width == 0.25
    for message in bench.sent:
        asked = Instruction.from_scalars(message.content["config"])
        kept = Mask.unpack(asked.mask, shapes).shapes["3.weight"]
        if message.metadata.message_type == "train":
            gain = input_gain(shapes["3.weight"], kept, asked.activation_scaling)
            assert gain == pytest.approx((16 / kept[1]) ** 0.5)
        else:
            assert kept == (10, 16)
    before, after = (arrays["1.weight"] for arrays in (bench.start, event.arrays))
    assert np.array_equal(before[16:], after[16:])
    assert not np.array_equal(before[:16], after[:16])


def test_weights_that_the_user_supplies_are_never_altered():
    bench = Bench({"learning-rate": 1e-9})
    bench.strategy = dtfl.TwinStrategy(bench.strategy.layout, cache_dir=dtfl.cache_dir())
    event = first_round(bench)
    assert event.state.model_width == 1
    np.testing.assert_allclose(flat(event.arrays), flat(bench.start), atol=1e-6)


@pytest.mark.parametrize("rounds", [1, 9])
def test_a_run_that_ends_by_its_rounds_has_trained_every_unit(rounds):
    bench = Bench({"target-accuracy": 0.99})
    last = bench.run(rounds)[-1]
    before, after = (arrays["1.weight"] for arrays in (bench.start, last.arrays))
    assert last.state.model_width == 1
    assert (before != after).any(1).all()


def fresh():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def loaded():
    """A new head on a layer that looks as random as a lightly trained one does."""
    model = fresh()
    model[1].weight.data = torch.randn(32, 64, generator=torch.Generator().manual_seed(0)) / 8
    return model


def frozen():
    model = fresh()
    model[1].requires_grad_(False)
    return model


@pytest.mark.parametrize(("factory", "width"), [(fresh, 0.25), (loaded, 1), (frozen, 1)])
def test_only_a_model_known_to_be_new_starts_narrow(factory, width, monkeypatch):
    monkeypatch.setattr(nn, "factory", factory, raising=False)
    assert first_round(Bench({"model": "torch.nn:factory"})).state.model_width == width


def test_every_layer_starts_with_four_units_or_more():
    assert first_round(Bench({"model": "lenet"})).state.model_width == 0.7  # Of 6 channels.


@pytest.mark.parametrize(
    "values",
    [
        {"deadline-s": 600.0},
        {"pruning.min-width": 1.0},
        {"pruning.units": "rolling"},
        {"pruning.mode": "after-training"},
        {"start-width": 1.0},
    ],
)
def test_the_model_starts_whole_where_a_narrow_one_cannot_help(values):
    assert first_round(Bench(values)).state.model_width == 1


def test_a_norm_over_all_units_rules_out_silencing_some():
    def separable(middle):
        model = nn.Sequential(nn.Linear(8, 16), middle, nn.ReLU(), nn.Linear(16, 3))
        return describe_model(model, (8,)).separable

    assert separable(nn.BatchNorm1d(16))
    assert not separable(nn.LayerNorm(16))


@pytest.mark.parametrize("strategy", ["twin", "fedbuff"])
@pytest.mark.slow
def test_a_run_resumes_across_a_widening(tmp_path, monkeypatch, strategy):
    monkeypatch.setattr(growth, "FEWEST_ROUNDS", 4)
    monkeypatch.setattr(growth, "STALLED", 0.0)
    options = {"quiet": True, "report": False}
    values = {"num-server-rounds": 15, "checkpoint-every-s": 0.0}
    values |= {"strategy": strategy, "start-width": 0.25, "latency-s": 0.0}
    whole, record = dtfl.run(values, out=tmp_path / "whole", **options), Recorder.record
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Recorder, "record", lambda r, e: record(r, e) if e.server_round < 6 else 1 / 0
        )
        dtfl.run(values, out=tmp_path / "parts", **options)
    parts = dtfl.run(values, out=tmp_path / "parts", resume=True, **options)
    assert parts.clients.equals(whole.clients)
    least = whole.clients.groupby("round").pruning_ratio.min()
    assert least[8] < least.loc[:4].min()
    assert whole.rounds.model_width[4] > whole.rounds.model_width[3] == 0.25
    assert parts.summary["final_accuracy"] == whole.summary["final_accuracy"]


def test_the_awake_part_exports_as_the_model_that_was_scored(tmp_path):
    run = recorded(tmp_path, {"target-accuracy": 0.5, "latency-s": 0.0, "num-server-rounds": 300})
    x = torch.from_numpy(run.data.x_test)
    whole, narrow = run.model()(x), run.model(width=0.25)(x)
    assert run.summary["model_width"] == run.rounds.model_width.max() == 0.25
    assert (whole - narrow).norm() < 0.05 * whole.norm()


GROWING = [*STRATEGIES.keys() - {"twin-paper"}, "FedAvg", "FedAdam", "Krum"]


@pytest.mark.parametrize("strategy", sorted(GROWING))
def test_any_strategy_can_start_narrow_and_ends_whole(strategy):
    values = {"strategy": strategy, "num-clients": 6, "samples-per-client": 20, "fleet": "ideal"}
    values |= {"hierarchy.edge-rounds": 1, "predictor.rule": True, "pruning.units": "prefix"}
    bench = Bench(values | {"start-width": 0.25})
    first, *_, last = bench.run(6)
    assert [event.state.model_width for event in (first, last)] == [0.25, 1]
    assert max(len(model.arrays["1.bias"]) for model in bench.pushes[0][1].models) <= 16
    moved = np.abs(first.arrays["1.weight"] - bench.start["1.weight"]).max(1) > 1e-6
    assert 0 < moved.sum() <= 16
    assert Bench(values).strategy.growth.width == (0.25 if strategy in ("twin", "oracle") else 1)


def test_fedavg_that_grows_trains_its_awake_part_as_a_model_of_that_size():
    values = {"strategy": "fedavg", "num-clients": 1, "samples-per-client": 64, "fleet": "ideal"}
    bench = Bench(values | {"start-width": 0.5, "batch-size": 64, "learning-rate": 0.1})
    event, (sent,) = first_round(bench), bench.pushes[0][1].models
    small = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    small.load_state_dict({name: torch.tensor(own) for name, own in sent.arrays.items()})
    data, rows = bench.experiment.data, bench.experiment.clients.partition.indices(0)
    x, y = torch.from_numpy(data.x_train[rows]), torch.from_numpy(data.y_train[rows])
    nn.functional.cross_entropy(small(x), y).backward()
    torch.optim.SGD(small.parameters(), 0.1).step()
    np.testing.assert_allclose(
        flat(sent.mask.slice(event.arrays)), flat(arrays_of(small)), atol=1e-6
    )


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"model": "torch.nn:loaded", "strategy": "fedavg"}, "not all of its weights"),
        ({"model": "torch.nn:frozen"}, "frozen layers"),
        ({"strategy": "twin-paper"}, "seven features"),
    ],
)
def test_growth_that_is_asked_for_and_impossible_is_refused(values, reason, monkeypatch):
    for factory in (loaded, frozen):
        monkeypatch.setattr(nn, factory.__name__, factory, raising=False)
    with pytest.raises(dtfl.InputError, match=f"start-width: .*{reason}"):
        Bench(values | {"start-width": 0.5})


def test_a_privacy_strategys_noise_stays_out_of_the_dormant_units(monkeypatch):
    def private():
        return DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1.0, 1.0, 10)

    monkeypatch.setattr(nn, "private", private, raising=False)
    bench = Bench({"strategy": "torch.nn:private", "start-width": 0.25, "fleet": "ideal"})
    moved = (first_round(bench).arrays["1.weight"] != bench.start["1.weight"]).any(1)
    assert moved.sum() == 16


@pytest.mark.parametrize("resume", [False, True])
def test_a_new_run_refuses_a_start_width_that_it_cannot_follow(tmp_path, monkeypatch, resume):
    monkeypatch.setattr(nn, "factory", frozen, raising=False)
    values = {"model": "torch.nn:factory", "start-width": 0.25}
    with pytest.raises(dtfl.InputError, match="cannot grow"):
        dtfl.run(values, out=tmp_path / "new", resume=resume, quiet=True)
