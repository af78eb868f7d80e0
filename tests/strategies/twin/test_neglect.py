import numpy as np
import pytest
from bench import Bench, recorded, timed_fleet
from sklearn.datasets import load_digits

from strategies.twin.neglect import Neglect


def levels(scout_losses, invited=0.5, neglect=None, rounds=12):
    neglect, found = neglect or Neglect(), []
    for _ in range(rounds):
        neglect.hear([(loss, invited) for loss in scout_losses])
        neglect.end_round()
        found.append(neglect.level)
    return found


def test_the_level_rises_only_on_a_large_gap_and_enough_scores():
    assert levels([1.1] * 4)[:8] == [0, 0.25, 0.5, 0.75, 1, 1, 1, 1]
    assert max(levels([0.75] * 4)) == max(levels([])) == 0
    assert max(levels([1e11, *[0.5] * 7])) == 0
    assert max(levels([1e11, *[0.7] * 3])) == 0
    assert max(levels([0.15] * 4, invited=0.03)) == 0  # A model that fits both groups well.


def test_the_level_falls_once_the_gap_has_closed():
    neglect = Neglect()
    assert levels([2.0] * 4, neglect=neglect)[-1] == 1
    assert levels([0.5] * 4, neglect=neglect, rounds=70)[-1] == 0


@pytest.mark.slow
def test_a_long_run_on_alike_devices_never_slows_and_ends_whole(tmp_path):
    run = recorded(tmp_path, {"num-server-rounds": 300, "evaluate-every": 100})
    assert run.rounds.selected.max() <= 20
    assert run.summary["model_width"] == 1


def test_nobody_waits_for_a_scout_and_it_takes_none_of_the_band(tmp_path):
    fleet = {**timed_fleet(tmp_path, [0.5, 0.5, 0.5, 900]), "uplink": "shared", "deadline-s": 0.5}
    (event,) = (bench := Bench({**fleet, "twin.exploration": 0.0})).run(1)
    assert list(bench.channel.lasting()) == [3]
    assert event.state.plan.shares.sum() == pytest.approx(1)
    assert event.clock_s - event.state.started_s == pytest.approx(
        max(event.state.arrivals_s.values())
    )


@pytest.mark.slow
def test_twin_learns_the_classes_that_only_slow_devices_hold(tmp_path):
    digits, rng = load_digits(), np.random.default_rng(0)
    x, y = digits.data / 16, digits.target
    client = np.where(y < 3, rng.integers(6, size=len(y)), rng.integers(6, 20, size=len(y)))
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_test=x, y_test=y, client=client)
    values = {
        **timed_fleet(tmp_path, [1.0] * 6 + [0.1] * 14),
        "uplink": "shared",
        "dataset": str(tmp_path / "d.npz"),
        "client-column": "client",
        "samples-per-client": 0,
        "learning-rate": 0.2,
        "num-server-rounds": 30,
    }
    hasty, fair = (recorded(tmp_path, {**values, "twin.scouts": n}) for n in (0, 4))
    assert hasty.summary["worst_class_accuracy"] < 0.2 < 0.7 < fair.summary["worst_class_accuracy"]
    assert fair.summary["energy_j"] > fair.clients.energy_j.sum()
