import pytest

import dtfl_flower as dtfl
from dtfl_flower.config.schema import FLOWER_DEFAULTS, make_config, parse_assignments
from dtfl_flower.sweep.cells import plan
from dtfl_flower.sweep.spec import read_sweep


@pytest.mark.parametrize(
    ("stored", "width", "first"),
    [
        ('strategy = "twin"', 0.25, 0.25),
        ('strategy = "twin"', 0.5, 0.5),
        ('strategy = "twin"', 1.0, 1),
        ('strategy = "oracle"', 0.5, 0.5),
        ('strategy = "twin"\npruning.units = "rolling"', 0.5, 1),
        ('strategy = "twin"\npruning.min-width = 1.0', 0.25, 1),
        ('strategy = "twin-paper"', 0.25, 1),
        ('strategy = "fedavg"', 0.25, 1),
        ('strategy = "heterofl"', 0.5, 1),
    ],
)
def test_a_stored_start_width_holds_only_where_the_strategy_grew(tmp_path, stored, width, first):
    (path := tmp_path / "config.toml").write_text(f"{stored}\n[twin]\nstart-width = {width}\n")
    assert dtfl.Experiment(dtfl.load_config(path)).start_width == first


@pytest.mark.parametrize(
    ("stored", "chosen", "first"),
    [("twin", "fedavg", 1), ("twin", "twin-paper", 1), ("fedavg", "twin", 0.5)],
)
def test_it_goes_by_the_strategy_that_runs_in_the_end(tmp_path, stored, chosen, first):
    (path := tmp_path / "base.toml").write_text(f'strategy = "{stored}"\ntwin.start-width = 0.5')
    assert dtfl.Experiment(dtfl.load_config(path, {"strategy": chosen})).start_width == first
    (entrant,) = plan(read_sweep({"base": path, "grid": {"strategy": [chosen]}}))
    values = entrant.settings[0].report[0].values
    assert dtfl.Experiment(dtfl.load_config(values)).start_width == first


def test_the_old_key_is_answered_with_the_new():
    with pytest.raises(dtfl.InputError, match="did you mean 'start-width'"):
        parse_assignments(["twin.start-width=0.5"])


@pytest.mark.parametrize(
    ("values", "clock"),
    [
        ({}, (1, False)),
        ({"fleet": "ideal"}, (0, False)),
        ({"fleet": "square", "strategy": "game"}, (0, True)),
        ({"fleet": "ideal", "latency-s": 1.0}, (1, False)),
        ({"strategy": "twin-paper"}, (1, True)),
        ({"strategy": "twin-paper", "link-sensor": False}, (1, False)),
    ],
)
def test_the_clocks_defaults_follow_the_fleet_and_the_strategy(values, clock):
    for config in (make_config(values), make_config(FLOWER_DEFAULTS | values)):
        assert (config.latency_s, config.link_sensor) == clock
