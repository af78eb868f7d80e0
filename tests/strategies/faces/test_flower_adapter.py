import random

import numpy as np
import pytest
from bench import Bench, flat, timed_fleet

from twins.base.errors import InputError

SMALL = {"fleet": "ideal", "num-clients": 20, "cohort-size": 4, "strategy": "FedAvg"}


def cohorts(values):
    return [event.state.plan.devices.tolist() for event in Bench(SMALL | values).run(3)]


def test_sampling_follows_the_seed_and_leaves_the_global_generator_alone():
    first = cohorts({})
    random.random()
    before = random.getstate()
    assert cohorts({}) == first != cohorts({"seed": 1})
    assert random.getstate() == before
    assert first[0] != first[1]


@pytest.mark.parametrize(("size", "invited"), [(1, 1), (7, 7), (50, 20)])
def test_cohort_size_sets_how_many_are_invited(size, invited):
    assert [len(cohort) for cohort in cohorts({"cohort-size": size})] == [invited] * 3


def test_proximal_mu_reaches_the_client():
    values = {**SMALL, "num-clients": 1, "samples-per-client": 16, "learning-rate": 0.1}

    def change(strategy, epochs, arguments=""):
        keys = {"strategy": strategy, "local-epochs": epochs, "flower.arguments": arguments}
        bench = Bench(values | keys)
        return flat(bench.run(1)[0].arrays) - flat(bench.start)

    # The pull is zero on the first step, and rate x mu x that step on the second.
    pull = change("FedProx", 2, "proximal-mu=2.0") - change("FedAvg", 2)
    np.testing.assert_allclose(pull, -0.1 * 2.0 * change("FedAvg", 1), atol=1e-6)


def test_stragglers_are_lost_and_the_clock_moves_until_somebody_is_online(tmp_path):
    fleet = timed_fleet(tmp_path, [1, 50], leaves_s={0: 5, 1: 5})
    first, second = Bench({**fleet, "strategy": "FedAdam", "deadline-s": 10.0}).run(2)
    assert first.state.outcomes == second.state.outcomes == {0: "completed", 1: "late"}
    # The trace starts again 1e6 s after its last row.
    assert (first.clock_s, second.clock_s) == pytest.approx((10, 3e6 + 10), abs=1e-3)
    assert flat(second.arrays).dtype == np.float32


def test_updates_that_make_no_model_are_not_recorded_as_completed():
    values = {"strategy": "Bulyan", "flower.arguments": "num_malicious_nodes=1"}
    (event,) = Bench(SMALL | values).run(1)
    assert list(event.state.outcomes.values()) == ["rejected"] * 4
    assert "Bulyan made no model from 4 updates" in event.notes[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mu=1", "unexpected keyword"),
        ("mu 1", "should read"),
        ("fraction_train=0.5", "cohort-size"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(InputError, match=message):
        Bench({**SMALL, "flower.arguments": arguments})
