"""From a sweep file to cells, and from tuning runs to a choice. Nothing trains here."""

import pytest

from dtfl_flower import InputError, run_sweep
from dtfl_flower.config import schema as config
from dtfl_flower.sweep.cells import Cell, plan
from dtfl_flower.sweep.spec import read_sweep
from dtfl_flower.sweep.tuning import choose

TUNED = {
    "seeds": [5],
    "config": {"target-accuracy": 0.9},
    "strategies": {"fedavg": {"deadline-s": [10, 20, 40]}},
    "tuning": {"seeds": [0, 1]},
}


def cells_of(source, overrides=None):
    entrants = plan(read_sweep(source, overrides))
    return [cell for entrant in entrants for each in entrant.settings for cell in each.report]


def test_grids_multiply_and_each_layer_wins_over_the_last(tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/fleet.csv").touch()
    (tmp_path / "bases/run.toml").write_text(
        'fleet = "fleet.csv"\nbatch-size = 1\nlocal-epochs = 2\ncohort-size = 3'
    )
    (tmp_path / "sweep.toml").write_text("""
        base = "bases/run.toml"
        seeds = [1, 2]
        config = { local-epochs = 20, cohort-size = 30 }
        [grid]
        strategy = ["twin"]
        hardware.gflops = [1, 2]
        [strategies.fedavg]
        deadline-s = [10, 20]
        momentum = 0.5
    """)
    cells = cells_of(tmp_path / "sweep.toml", {"cohort-size": 300})
    keys = ("strategy", "deadline-s", "momentum", "hardware.gflops", "seed")
    assert sorted(tuple(cell.values[key] for key in keys) for cell in cells) == [
        (*setting, gflops, seed)
        for setting in [("fedavg", 10, 0.5), ("fedavg", 20, 0.5), ("twin", 0, 0)]
        for gflops in (1, 2)
        for seed in (1, 2)
    ]
    layered = [cells[0].values[key] for key in ("batch-size", "local-epochs", "cohort-size")]
    assert layered == [1, 20, 300]
    assert cells[0].values["fleet"] == str(tmp_path / "bases/fleet.csv")


def test_an_override_pins_a_swept_key():
    sweep = {"seeds": [1, 2], "grid": {"strategy": ["twin", "fedavg"], "batch-size": [8, 16]}}
    (cell,) = cells_of(sweep, {"strategy": "fedavg", "batch-size": 4, "seed": 7})
    assert cell.label == "fedavg batch-size=4 seed=7"


def test_a_cell_is_named_by_what_it_runs(monkeypatch):
    (cell,) = cells_of({"grid": {"deadline-s": 10}})
    same = {"deadline-s": 10.0, "out-dir": "elsewhere", "fleet": "synthetic", "num-clients": 50}
    assert cells_of({"config": same})[0].name == cell.name
    assert cells_of({"grid": {"deadline-s": 11}})[0].name != cell.name
    monkeypatch.setitem(config.DEFAULTS, "added-later", 3)
    assert Cell("tune", {}, {**cell.values, "added-later": 3}, {}).name == cell.name


def test_only_the_data_in_a_data_dir_names_a_cell(tmp_path):
    sweep = {"config": {"dataset": "mnist", "data-dir": str(tmp_path)}}
    (tmp_path / "train-images-idx3-ubyte").write_text("old")
    name = cells_of(sweep)[0].name
    (tmp_path / "notes.txt").write_text("unrelated")
    assert cells_of(sweep)[0].name == name
    (tmp_path / "train-images-idx3-ubyte").write_text("newer")
    assert cells_of(sweep)[0].name != name


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({}, "the sweep is empty"),
        ({"gird": {}}, "did you mean 'grid'"),
        ({"model": "cnn"}, r"belongs under \[config\]"),
        ({"config": {"seeds": [1]}}, "above the first table"),
        ({"base": "missing.toml"}, "missing.toml: No such file"),
        ({"seeds": [1, 1]}, "seeds: 1 is listed twice"),
        ({"seeds": [1.5]}, "seeds: 1.5 should be a whole number"),
        ({"grid": {"seed": [1, 2]}}, "grid.seed"),
        ({"grid": {"batch-size": []}}, "grid.batch-size: it should list"),
        ({"grid": {"batch-size": [8, 0]}}, "batch-size = 0"),
        ({"grid": {"deadline": [1]}}, "did you mean 'deadline-s'"),
        ({"grid": {"model": ["mlp", "lenett"]}}, "did you mean 'lenet'"),
        ({"grid": {"dataset": ["digits", "mnits"]}}, "did you mean 'mnist'"),
        ({"grid": {"fleet": ["ideal", "gone.csv"]}}, "gone.csv does not exist"),
        ({"grid": {"fleet": "real"}}, 'cannot be "real"'),
        ({"grid": {"model": "__main__:make"}}, "move it to a module"),
        ({"strategies": {"fedavgg": {}}}, "strategy: unknown name 'fedavgg'"),
        ({"strategies": ["twin"]}, "should be a table"),
        ({**TUNED, "grid": {"deadline-s": 1}}, "strategies.fedavg.deadline-s"),
        ({**TUNED, "seeds": [1, 2]}, r"both hold \[1\]"),
        ({**TUNED, "config": {}}, "needs a target or target-accuracy"),
        ({**TUNED, "tuning": {"seeds": [0], "metric": "loss"}}, "tuning.metric"),
        ({"seeds": range(999), "grid": {"batch-size": range(1, 999)}}, "the limit is 50,000"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(sweep, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_sweep(sweep, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def chosen(results, metric="time_to_target_s"):
    """`results` holds (time, accuracy) by deadline and seed; None is a failed cell."""
    (entrant,) = plan(read_sweep(TUNED))
    summaries = {
        setting: [{"time_to_target_s": r[0], "final_accuracy": r[1]} if r else {} for r in by_seed]
        for setting, by_seed in zip(entrant.settings, results, strict=True)
    }
    best, lines = choose(entrant, summaries, metric)
    return best and best.own["deadline-s"], "\n".join(lines)


def test_a_miss_or_a_failure_is_worse_than_any_time():
    results = [[(1, 1.0), (None, 1.0)], [(500, 0.9), (700, 0.9)], [(1, 1.0), None]]
    best, said = chosen(results)
    assert best == 20
    assert "edge" not in said
    assert chosen(results, "final_accuracy")[0] == 10


def test_accuracy_decides_among_misses_and_an_edge_is_pointed_out():
    best, said = chosen([[(None, accuracy)] * 2 for accuracy in (0.5, 0.6, 0.7)])
    assert best == 40
    assert "No setting reached the target" in said
    assert "deadline-s=40 is on the edge of its grid, so try higher values" in said


def test_nothing_is_chosen_when_every_cell_failed():
    assert chosen([[None, None]] * 3)[0] is None
