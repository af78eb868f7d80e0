import numpy as np
import pytest
from bench import Bench, flat

from strategies.aggregation.server_optimiser import ServerOptimiser
from strategies.settings import ServerSettings
from strategies.submodels.layout import ModelLayout, TensorLayout
from twins.base.errors import InputError

EVERYONE = {"fleet": "ideal", "num-clients": 3, "samples-per-client": 30}


def optimiser(**settings):
    tensors = {name: TensorLayout((2,), np.dtype(float), name == "weight") for name in arrays(0, 0)}
    return ServerOptimiser(ModelLayout(tensors), ServerSettings(**settings))


def arrays(*values):
    return {"weight": np.array(values, float), "buffer": np.array(values, float)}


@pytest.mark.parametrize(
    ("name", "theirs", "arguments"),
    [
        ("sgd", "FedAvg", ""),
        ("momentum", "FedAvgM", "server_momentum=0.9"),
        ("yogi", "FedYogi", ""),
    ],
)
def test_it_matches_flower(name, theirs, arguments):
    ours = Bench({**EVERYONE, "strategy": "fedavg", "server.optimiser": name}).run(4)
    flower = Bench({**EVERYONE, "strategy": theirs, "flower.arguments": arguments}).run(4)
    np.testing.assert_allclose(flat(ours[-1].arrays), flat(flower[-1].arrays), atol=1e-5)


def test_adam_by_hand():
    adam = optimiser(optimiser="adam", learning_rate=2.0, beta1=0.5, beta2=0.75, epsilon=1.0)
    first = adam.step(arrays(0, 0), arrays(2, -6))
    assert first["weight"] == pytest.approx([2 * 1 / (1 + 1), 2 * -3 / (3 + 1)])
    assert first["buffer"].tolist() == [2, -6]
    second = adam.step(arrays(0, 0), arrays(2, 0))
    assert second["weight"] == pytest.approx([2 * 1.5 / (1.75**0.5 + 1), -3 / (6.75**0.5 + 1)])


def test_a_parameter_that_nobody_held_keeps_its_value_and_its_momentum():
    momentum = optimiser(optimiser="momentum", beta1=0.5)
    momentum.step(arrays(0, 0), arrays(4, 4))
    held = {"weight": np.array([True, False])}
    assert momentum.step(arrays(0, 0), arrays(1, 0), held)["weight"].tolist() == [3, 0]
    assert momentum.step(arrays(0, 0), arrays(0, 0))["weight"].tolist() == [1.5, 2]


@pytest.mark.parametrize("strategy", ["twin", "oracle", "fedrolex", "refl", "fedbuff"])
def test_it_combines_with_our_strategies(strategy):
    values = {**EVERYONE, "strategy": strategy, "start-width": 1.0}
    plain = Bench(values)
    change = flat(plain.run(1)[0].arrays) - flat(plain.start)
    (event,) = Bench({**values, "server.optimiser": "adam"}).run(1)
    by_hand = 0.01 * 0.1 * change / (0.1 * abs(change) + 1e-3)
    assert abs(change).max() > 1e-3
    np.testing.assert_allclose(flat(event.arrays) - flat(plain.start), by_hand, atol=1e-6)


def test_flower_classes_refuse_it():
    with pytest.raises(InputError, match="takes no other optimiser"):
        Bench({"strategy": "FedProx", "server.optimiser": "adam"})
