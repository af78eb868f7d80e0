from dataclasses import astuple

import pytest
from bench import Bench, timed_fleet

from strategies.settings import TwinSettings
from strategies.twin.pace import Pace, haste_in


def test_haste_holds_and_then_fades():
    assert [haste_in(n, 50) for n in (1, 50, 75, 100, 500)] == [1, 1, 0.5, 0, 0]
    assert haste_in(1, 0) == 0


@pytest.mark.parametrize(
    ("haste", "neglect", "expected"),
    [
        (0, 0, (0.2, 4, 1, 1)),
        (1, 0, (0.05, 8, 1, 1)),
        (1, 0.5, (0.45, 4.5, 0.5, 3)),
        (1, 1, (0.85, 1, 0, 5)),
    ],
)
def test_neglect_overrules_haste(haste, neglect, expected):
    assert astuple(Pace.of(TwinSettings(), haste, neglect)) == pytest.approx(expected)


def test_hasty_rounds_are_shorter_and_ask_for_more_steps(tmp_path):
    values = timed_fleet(tmp_path, [1 + device / 2 for device in range(21)])
    values |= {"twin.hasty-rounds": 2, "start-width": 1.0, "twin.scouts": 0, "cohort-size": 2}
    hasty, *_, calm = (event.state.plan for event in Bench(values).run(4))
    assert hasty.deadline_s < calm.deadline_s
    assert (hasty.steps.max(), calm.steps.max()) == (8, 4)
