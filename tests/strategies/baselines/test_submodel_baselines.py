import numpy as np
import pytest
from bench import Bench, timed_fleet

from strategies.protocol.contract import CONFIG
from strategies.submodels.masks import Mask


def hidden_units(bench, message):
    shapes = bench.experiment.layout.shapes
    packed = message.content[CONFIG].get("mask")
    if packed is None:
        return list(range(64))
    return np.flatnonzero(Mask.unpack(packed, shapes).kept[next(iter(shapes))][0]).tolist()


def test_heterofl_sends_the_widest_prefix_that_fits(tmp_path):
    fleet = timed_fleet(tmp_path, [0.3, 0.6, 1.2, 2.4, 4.8, 9])
    bench = Bench({**fleet, "strategy": "heterofl", "deadline-s": 1.0})
    bench.run(1)
    assert [hidden_units(bench, m) for m in bench.sent] == [
        list(range(count)) for count in (64, 32, 16, 8, 4, 4)
    ]


@pytest.mark.parametrize("assignment", ["fixed", "redrawn"])
def test_random_rates_are_kept_or_redrawn(assignment):
    values = {"fleet": "ideal", "num-clients": 30, "cohort-size": 30}
    bench = Bench({**values, "strategy": "heterofl", "heterofl.assignment": assignment})
    first, second = (event.state.plan.widths.tolist() for event in bench.run(2))
    assert set(first) == {1, 1 / 2, 1 / 4, 1 / 8, 1 / 16}
    assert (first == second) == (assignment == "fixed")


def test_heterofl_averages_each_entry_equally_over_its_holders(tmp_path):
    values = {"strategy": "heterofl", "deadline-s": 10.0, "samples-per-client": 0}
    values |= {"partition": "dirichlet", "dirichlet-alpha": 0.02}
    bench = Bench(timed_fleet(tmp_path, [6, 12]) | values | {"hardware.gflops": 1e4})
    (event,) = bench.run(1)
    blocks = {p.rows[0]: p.block for p in bench.experiment.clients.train(bench.pushes[0][1])}
    assert blocks[0].weights != blocks[1].weights
    old, new, wide, narrow = bench.start, event.arrays, blocks[0].first, blocks[1].first
    first, *_, last = old
    np.testing.assert_allclose(new[first][:16], (wide[first][:16] + narrow[first]) / 2, atol=1e-6)
    np.testing.assert_allclose(new[first][16:32], wide[first][16:], atol=1e-6)
    np.testing.assert_array_equal(new[first][32:], old[first][32:])
    alone = wide["held-classes"] & ~narrow["held-classes"]
    assert alone.any()
    np.testing.assert_allclose(new[last][alone], wide[last][alone], atol=1e-6)


def test_fedrolex_rolls_one_window_for_everyone(tmp_path):
    bench = Bench({**timed_fleet(tmp_path, [2.4, 4.8]), "strategy": "fedrolex", "deadline-s": 1.0})
    bench.run(3)
    assert [hidden_units(bench, m) for m in bench.sent] == [
        sorted((unit - step) % 64 for unit in range(count)) for step in range(3) for count in (8, 4)
    ]


def test_narrow_rates_do_not_diverge_without_normalisation():
    values = {"fleet": "ideal", "num-clients": 5, "model": "2nn", "learning-rate": 0.1}
    events = Bench({**values, "strategy": "fedrolex", "heterofl.assignment": "redrawn"}).run(4)
    losses = [reply.report.loss for event in events for reply in event.state.finished.values()]
    assert len(losses) == 20 and max(losses) < 3


def test_dropout_draws_three_quarters_afresh_for_each_device_and_round():
    bench = Bench({"strategy": "federated-dropout", "fleet": "ideal", "num-clients": 3})
    bench.run(2)
    drawn = {tuple(hidden_units(bench, message)) for message in bench.sent}
    assert [len(units) for units in drawn] == [48] * 6
