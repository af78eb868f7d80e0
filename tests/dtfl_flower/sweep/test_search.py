"""Whole searches, on made-up runs whose times are known."""

import json
import math
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from dtfl_flower import InputError, find_runs, run_sweep
from dtfl_flower.config.schema import DEFAULTS
from dtfl_flower.records.rows import RoundRow
from dtfl_flower.records.tables import table_bytes
from dtfl_flower.sweep import schedule
from dtfl_flower.sweep.closing import has_failed
from dtfl_flower.sweep.ranges import Range, read_range
from dtfl_flower.sweep.search.study import suggestions
from dtfl_flower.sweep.spec import read_sweep
from dtfl_flower.sweep.stopping import Referee, Rule, slowdown

DEADLINES = {"low": 2, "high": 32, "log": True}
SPACE = {"deadline-s": DEADLINES, "batch-size": [8, 16]}
BLANK = RoundRow(*[0] * 12, "")


def true_time_s(values):
    return 100 * (1 + math.log(values["deadline-s"] / 10) ** 2) * values["batch-size"] / 8


class MadeUpRuns:
    """Accuracy rises in a line, and passes the target of 0.5 in the tenth round."""

    def __init__(self):
        self.size, self.ran, self.before = 1, [], lambda cell: None

    def run(self, cell, attempt):
        self.before(cell)
        self.ran.append(cell)
        referee, rows = Referee(cell.rule or Rule()), []
        while len(rows) < 10 and not (rows and referee.gives_up(rows[-1])):
            share = (len(rows) + 1) / 10
            clock_s = share * true_time_s(cell.values)
            rows.append(BLANK._replace(clock_s=clock_s, metric=share / 2))
            if clock_s >= (cell.values["max-clock-s"] or math.inf):
                break
        summary = {"format_version": 1, "final_metric": share / 2, "clock_s": clock_s}
        summary["time_to_target_s"] = clock_s if share == 1 else None
        (folder := attempt.run_folder).mkdir()
        (folder / "rounds.csv").write_bytes(table_bytes([RoundRow._fields, *rows]))
        (folder / "summary.json").write_text(json.dumps(summary))
        if cell.rule:
            referee.write_verdict(folder)
        return ""

    def close(self):
        pass


@pytest.fixture(autouse=True)
def pool(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    pool = MadeUpRuns()
    monkeypatch.setattr(schedule, "open_pool", lambda *_: pool)
    return pool


def source(space=SPACE, names="fedavg", config=(), **tuning):
    return {
        "config": {"target-accuracy": 0.5, "deadline-s": 4, "batch-size": 16, **dict(config)},
        "strategies": {names: space},
        "tuning": {"seeds": [1], "trials": 5, **tuning},
    }


def search(*arguments, out="out", **options):
    return run_sweep(source(*arguments, **options), out=out, quiet=True, report=False)


def test_it_finds_the_optimum_and_stops_only_slower_trials(pool):
    table = search(trials=14)
    (best,) = table.attrs["best"]
    trials, least_s = table[table.phase == "tune"].to_dict("records"), math.inf
    for trial in trials:
        assert trial["deadline-s"] == float(f"{trial['deadline-s']:.3g}")
        assert trial["status"] == "finished" or true_time_s(trial) > least_s
        assert trial["status"] == "stopped" or true_time_s(trial) < least_s / 0.9
        least_s = min(least_s, true_time_s(trial))
    assert true_time_s(best) == least_s < 105
    assert len({(each["deadline-s"], each["batch-size"]) for each in trials}) == 14
    assert "stopped" in set(table.status)
    assert len(find_runs([Path("out")])) == 1

    again = search(trials=1, start=table.attrs["best"], out="again")
    assert again.attrs["best"] == [best]


def test_trials_depend_on_neither_workers_nor_interruptions_nor_other_strategies(pool):
    whole = search(out="whole")
    pool.size, pool.ran = 3, []
    search(trials=2)

    def interrupt(cell):
        if cell.trial == 4:
            raise KeyboardInterrupt

    pool.before = interrupt
    with pytest.raises(KeyboardInterrupt):
        search()
    pool.before = lambda cell: None
    table = search(names="oort, fedavg")
    assert table[table.strategy == "fedavg"].reset_index(drop=True).equals(whole)
    assert [c.trial for c in pool.ran if c.trial and "fedavg" in c.label] == [1, 2, 3, 4, 5]


def test_a_search_is_reported_while_another_is_at_its_first_trial(pool):
    reported = threading.Event()

    def hold_oort(cell):
        if cell.phase == "report":
            reported.set()
        assert "oort" not in cell.label or reported.wait(30)

    pool.size, pool.before = 2, hold_oort
    search(names="oort, fedavg", trials=2)
    assert [cell.values["strategy"] for cell in pool.ran[:2]] == ["fedavg"] * 2


def test_starts_come_first_and_are_filled_in_from_the_config():
    starts = [
        {"strategy": "oort", "deadline-s": 5},
        {"batch-size": 8, "oort.percentile": 20},
        {"batch-size": 8},
        {"deadline-s": 6.4321},
    ]
    table = search(start=starts, trials=2)
    assert table[["deadline-s", "batch-size"]][:2].to_numpy().tolist() == [[4, 8], [6.4321, 16]]
    outside = search(config={"deadline-s": 0}, trials=1)
    assert outside["deadline-s"][0] == 8


def test_a_small_space_is_tried_once_and_a_key_without_effect_makes_no_new_setting():
    space = {"deadline-s": [4, 10], "partition": ["iid", "shards"], "shards-per-client": [1, 2]}
    table = search(space, trials=20)
    assert table.trial.max() == 2 * (1 + 2)
    assert table.attrs["best"][0]["deadline-s"] == 10


def test_a_refused_combination_fails_only_its_trial():
    space = {"model": ["mlp", "gru"], "text-length": [DEFAULTS["text-length"], 16]}
    table = search(space, start=[{"model": "mlp", "text-length": 16}, {}], trials=2)
    assert list(table.status) == ["failed", "finished", "finished"]
    assert table.error[0].startswith("text-length: is for text")
    assert not has_failed(table)
    assert has_failed(search(space, start=[{"model": "mlp", "text-length": 16}], trials=1))


def test_the_metric_decides_until_a_trial_reaches_the_target_and_an_edge_is_named():
    space = {"deadline-s": {"low": 2, "high": 5}}
    starts = [{"deadline-s": each} for each in (2, 4.9, 3)]
    table = search(space, config={"max-clock-s": 150}, start=starts, trials=3)
    assert set(table.status) == {"finished"}
    said = Path("out/tuning.txt").read_text()
    assert "No setting reached the target" in said
    assert "deadline-s=4.9 is on the edge of its range, so try higher values" in said


def test_later_seeds_get_what_is_left_of_the_best_total_and_none_follows_a_stop():
    starts = [{"deadline-s": each, "batch-size": 8} for each in (10, 18, 2)]
    table = search(seeds=[1, 2], start=starts, trials=3)
    assert list(table.status[:-1]) == ["finished"] * 3 + ["stopped"] * 2
    # 200 s in all, in rounds of 13.5 s: ten of them on the first seed leave five for the second.
    assert table.clock_s[3] == pytest.approx(true_time_s(starts[1]) / 2)


def test_the_narrowest_table_wins():
    tables = {"oort": {"batch-size": 1}, "fedavg, oort": {"batch-size": 2, "momentum": 0.5}}
    assert read_sweep({"strategies": tables}).strategies == {
        "oort": {"batch-size": [1], "momentum": [0.5]},
        "fedavg": {"batch-size": [2], "momentum": [0.5]},
    }


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (source({"deadline-s": {"low": 3, "high": 2}}), "deadline-s: low should be less"),
        (
            source({"deadline-s": {"low": 0, "high": 2, "log": True}}),
            "deadline-s: low should be ab",
        ),
        (source({"deadline-s": {"low": 1, "hihg": 2}}), "deadline-s: a range has low and high"),
        (source({"deadline-s": {"low": 1, "high": math.inf}}), "high = inf should be a finite"),
        (source({"deadline-s": {"low": 1, "high": 2, "step": 0}}), "deadline-s: step should"),
        (source({"deadline-s": {"low": -1, "high": 2}}), "deadline-s = -1.0"),
        (source({"deadline": DEADLINES}), "did you mean 'deadline-s'"),
        (
            source({"batch-size": {"low": 1.5, "high": 4}}),
            "batch-size: low = 1.5 should be a whole",
        ),
        (source({"model": DEADLINES}), "model: it takes no range"),
        (source({**SPACE, "model": ["mlp", "lenett"]}), "did you mean 'lenet'"),
        (source({"oort.percentile": DEADLINES}), "oort.percentile is swept but has no effect"),
        (source({"target-accuracy": {"low": 0.1, "high": 1}}), "tuning judges by it"),
        (source(trials=0), "tuning.trials = 0"),
        (source(start=[{"deadline-s": 1}]), "tuning.start: deadline-s = 1 is not among"),
        (source(start=[{"strategy": "fedvag"}]), "tuning.start: strategy: unknown name"),
        (source(config={"momentum": DEADLINES}), "config.momentum: it takes one value"),
        ({"strategies": {"fedavg": SPACE}}, "fedavg.deadline-s: a range needs"),
        ({"grid": SPACE}, "grid.deadline-s: a range needs"),
        ({"tuning": {"seeds": [1], "start": []}}, "needs tuning.trials"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_written(sweep, message):
    with pytest.raises(InputError, match=message):
        run_sweep(sweep, out="out")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("key", "table", "values"),
    [
        ("batch-size", {"low": 8, "high": 30, "step": 8}, {8, 16, 24}),
        ("batch-size", {"low": 1, "high": 4, "log": True}, {1, 2, 3, 4}),
        ("momentum", {"low": 0.1, "high": 0.3, "step": 0.1}, {0.1, 0.2, 0.3}),
        ("momentum", {"low": 0.9981, "high": 0.9992}, {0.9981, 0.999}),
    ],
)
def test_a_range_gives_these_values(key, table, values):
    found = {read_range(key, key, table).at(i / 100) for i in range(101)}
    assert found == values
    assert set(map(type, found)) == set(map(type, values))


def test_the_sampler_closes_in_on_a_bowl_in_ten_dimensions():
    space, tried = {str(i): Range(0, 1) for i in range(10)}, []
    for _ in range(24):
        values = next(suggestions(space, tried, {}, seed=0))
        tried.append((values, 4 * ((values["0"] - 0.9) ** 2 + (values["1"] - 0.2) ** 2)))
    assert min(score for _, score in tried) < tried[0][1] / 10


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(
    ("clock_s", "badness", "loss", "reason"),
    [
        (29, 9, 1, ""),
        (30, 9, 1, "far behind the best"),
        (39, 4, 1, ""),
        (40, 4, 1, "far behind the best"),
        (89, 1, 1, ""),
        (90, 1, 1, "slower than the best"),
        (1, 1, math.inf, "diverged"),
    ],
)
def test_when_a_trial_is_stopped(sign, clock_s, badness, loss, reason):
    rule = Rule(90, 90, [(10, 5), (20, 3), (90, 1)], lower_is_better=sign > 0)
    referee = Referee(Rule.from_json(rule.to_json()))
    referee.gives_up(BLANK._replace(clock_s=clock_s, metric=sign * badness, loss=loss))
    assert referee.reason == reason


def test_a_slowdown_is_read_off_the_best_curve():
    assert slowdown([(5, 6), (30, 4)], 45, best=[(10, 5), (20, 3)]) == 45 / 15


@pytest.mark.slow
def test_a_grid_does_not_import_optuna():
    code = "import sys, dtfl_flower.sweep.driver, dtfl_flower.sweep.schedule; print(*sys.modules)"
    assert "optuna" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
