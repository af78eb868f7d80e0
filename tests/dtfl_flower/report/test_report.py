"""The report, on small fabricated run folders."""

import csv
import math
import re
from pathlib import Path

import matplotlib as mpl
import pytest
from fabricated import figure_texts, make_run, page_of

from dtfl_flower.records.rows import OUTCOMES
from dtfl_flower.records.tables import append_bytes, table_bytes
from dtfl_flower.report import details, measures, tables
from dtfl_flower.report.charts.canvas import OUTCOME_COLOURS, paper_style
from dtfl_flower.report.charts.curves import accuracy_chart
from dtfl_flower.report.discovery import search
from dtfl_flower.report.page import comparison_table, find_runs, write_report
from dtfl_flower.report.series import group_runs
from twins.base.errors import InputError


def make_seeds(folder, times_s, **settings):
    return [make_run(folder / str(n), t, seed=n, **settings) for n, t in enumerate(times_s)]


def compared(folder):
    return comparison_table(find_runs([folder])).set_index("series")


def labels(folder):
    return [series.label for series in group_runs(find_runs([folder]))]


def test_runs_that_differ_in_seed_engine_or_folder_are_one_series(tmp_path):
    make_run(tmp_path / "a", seed=1, engine="flower", out_dir="/x")
    make_run(tmp_path / "deep/er/b", seed=2, engine="batched", cohort_size=20)
    make_run(tmp_path / "c", strategy="oracle")
    assert compared(tmp_path)["runs"].to_dict() == {"twin": 2, "oracle (bound)": 1}


def test_labels_hold_only_the_keys_needed(tmp_path):
    make_run(tmp_path / "a", cohort_size=10, momentum=0.9)
    make_run(tmp_path / "b", cohort_size=5, momentum=0.5)
    make_run(tmp_path / "c", strategy="fedavg", cohort_size=7)
    assert labels(tmp_path) == ["fedavg", "twin, cohort-size=5", "twin, cohort-size=10"]


def test_an_ablation_names_what_each_series_changes(tmp_path):
    make_run(tmp_path / "a")
    make_run(tmp_path / "b", twin={"shares": False})
    make_run(tmp_path / "c", fleet="/data/cork.csv")
    assert labels(tmp_path) == ["twin", "twin, fleet=cork.csv", "twin, twin.shares=false"]


def test_files_of_one_name_keep_their_paths(tmp_path):
    make_run(tmp_path / "a", fleet="/a/f.csv")
    make_run(tmp_path / "b", fleet="/b/f.csv")
    assert labels(tmp_path) == ["twin, fleet=/a/f.csv", "twin, fleet=/b/f.csv"]


def test_misses_count_in_the_median(tmp_path):
    make_seeds(tmp_path / "f", [100, 200, 300], strategy="fedavg")
    make_seeds(tmp_path / "t", [10, 50, None])
    make_seeds(tmp_path / "o", [10, None], strategy="oort")
    table = compared(tmp_path)
    assert table["time_to_target_s"].to_dict() == {"fedavg": 200, "oort": math.inf, "twin": 50}
    assert table["speed_up"].dropna().to_dict() == {"fedavg": 1, "twin": 4}
    rows = tables.readable(table.reset_index()).rows
    assert rows[1][3:7] == ["1/2", "missed", "10.0 to missed", tables.EMPTY]
    assert rows[2][3:7] == ["2/3", "50.0", "10.0 to missed", f"4.00{tables.TIMES}"]


def test_without_fedavg_the_slowest_to_reach_the_target_is_the_baseline(tmp_path):
    for strategy, time_s in {"twin": 20, "oort": 60, "fedcs": None}.items():
        make_run(tmp_path / strategy, time_s, strategy=strategy)
    assert compared(tmp_path)["speed_up"].dropna().to_dict() == {"oort": 1, "twin": 3}


def test_the_fastest_fedavg_is_the_baseline(tmp_path):
    make_run(tmp_path / "a", 80, strategy="fedavg", cohort_size=5)
    make_run(tmp_path / "b", 40, strategy="fedavg", cohort_size=10)
    make_run(tmp_path / "c", 20)
    twin = compared(tmp_path).loc["twin"]
    assert (twin["speed_up"], twin["baseline"]) == (2, "fedavg, cohort-size=10")


def test_a_baseline_that_missed_gives_a_lower_bound(tmp_path):
    make_run(tmp_path / "a", None, strategy="fedavg")
    make_run(tmp_path / "b", 12)
    assert tables.speed_up_text(compared(tmp_path).loc["twin"]) == f"> 2.50{tables.TIMES}"


@pytest.mark.parametrize("change", [{"target_accuracy": 0.5}, {"fleet": "real"}, {"model": "cnn"}])
def test_different_tasks_are_not_compared(tmp_path, change):
    make_run(tmp_path / "a", 100, strategy="fedavg")
    make_run(tmp_path / "b", 10, **change)
    assert compared(tmp_path)["speed_up"].isna().all()


def test_the_band_steps_and_says_where_a_seed_is_held(tmp_path):
    runs = [
        make_run(tmp_path / "a", curve=[(10, 0.2), (30, 0.6)]),
        make_run(tmp_path / "b", curve=[(5, None), (20, 0.4), (40, 0.8)], seed=1),
    ]
    band = measures.metric_band(runs, "clock_s")
    assert (band.x.tolist(), band.first_end) == ([20, 30, 40], 30)
    assert (band.low.tolist(), band.high.tolist()) == ([0.2, 0.4, 0.6], [0.4, 0.6, 0.8])
    assert band.median == pytest.approx([0.3, 0.5, 0.7])
    with paper_style():
        assert "held at its last value" in accuracy_chart(group_runs(runs)).caption


def test_the_time_axis_names_its_clock_and_scale(tmp_path):
    run = make_run(tmp_path / "a", curve=[(1, 0.1), (1000, 0.5)], fleet="real")
    with paper_style():
        axes = accuracy_chart(group_runs([run])).figure.axes[0]
    assert (axes.get_xlabel(), axes.get_xscale()) == ("Wall time (s, log scale)", "log")


def test_calibration_and_losses(tmp_path):
    outcomes = [(1.0, "completed"), (0.9, "late"), (0.2, "offline"), (0.5, "discarded")]
    run = make_run(tmp_path / "a", invited=[(1, str(n), *each) for n, each in enumerate(outcomes)])
    curve = measures.calibration([run])
    assert curve.predicted == pytest.approx([0.2, 0.95])
    assert curve.observed.tolist() == [0, 0.5]
    assert curve.error == pytest.approx((0.2 + 2 * 0.45) / 3)
    assert measures.outcome_shares([run])["late"] == 0.25


def test_every_outcome_has_a_colour_of_its_own():
    assert len({OUTCOME_COLOURS[outcome] for outcome in OUTCOMES}) == len(OUTCOMES)


def test_the_timeline_places_each_outcome(tmp_path):
    grid = measures.timeline(make_run(tmp_path / "a"))
    assert grid.devices == ["a", "b"]
    assert str(grid.outcomes.tolist()) == "[[0.0, 0.0, nan], [1.0, nan, nan]]"


def test_a_big_run_is_cut_down_and_says_so(tmp_path):
    rounds = range(1, 301)
    run = make_run(
        tmp_path / "a",
        curve=[(n, 0.5) for n in rounds],
        invited=[(n, f"d{n}", None, "completed") for n in rounds],
        notes={n: "Skipped." if n <= 10 else f"Note {n}." for n in rounds},
    )
    page = page_of(run)
    for phrase in ("first 200 rounds", "60 of 200 devices", "7, 8 and 2 more", "251 more notes"):
        assert phrase in page


def test_a_run_gains_only_its_page_which_leaves_out_what_is_empty(tmp_path):
    run = make_run(tmp_path / "a", invited=[], curve=[(0, 0.1)], target_accuracy=0.0, momentum=0.9)
    before = set(run.folder.iterdir())
    page = page_of(run)
    assert set(run.folder.iterdir()) - before == {run.folder / "report.html"}
    assert re.findall(r'<h2 id="(.*?)"', page) == ["accuracy", "settings"]
    assert re.findall("<code>(.*?)</code>", page) == ["momentum=0.9"]
    assert "Time to target" not in page and "http" not in page.replace("http-equiv", "")


def test_a_repeated_seed_is_pointed_out(tmp_path):
    runs = [make_run(tmp_path / "a"), make_run(tmp_path / "b")]
    assert "share a seed" in " ".join(details.remarks(group_runs(runs), comparison_table(runs)))


def test_a_sweep_counts_only_its_report_rows(tmp_path):
    for name in ("tuned", "=used", "stray", "stopped"):
        make_run(tmp_path / "sweep" / name)
    (tmp_path / "sweep/stopped/summary.json").unlink()
    rows = [("tuned", "tune", "finished"), ("=used", "report", "finished")]
    rows = [("folder", "phase", "status"), *rows, ("crashed", "report", "failed")]
    append_bytes(tmp_path / "sweep/results.csv", table_bytes(rows))
    (tmp_path / "sweep/loop").symlink_to(tmp_path)
    found = search([tmp_path, tmp_path / "sweep"])
    assert ([run.folder.name for run in found.runs], found.tuning_runs) == (["=used"], 1)
    assert {path.name: why.split(":")[0] for path, why in found.left_out.items()} == {
        "crashed": "failed",
        "stopped": "unfinished",
        "stray": "not listed in results.csv",
    }
    assert len(find_runs([tmp_path / "sweep/tuned", tmp_path])) == 2


def test_the_full_report_keeps_text_as_text(tmp_path):
    names = ["=1+1", "_$\\frac{x$", "[<b>|*&%\n"]
    invited = [(1, "$\\nope$\x01<i>", 0.5, "late")]
    for index, name in enumerate(names):
        folder, notes = tmp_path / f"<u>{index}", {1: "<script>"}
        make_run(folder, 10, strategy=name, notes=notes, invited=[] if index else invited)
    make_run(tmp_path / "<s>").folder.joinpath("summary.json").unlink()
    out = tmp_path / "<u>0"
    own = {path: path.read_bytes() for path in out.iterdir()}
    with mpl.rc_context({"text.usetex": True}):
        page = write_report([tmp_path], out).read_text(encoding="utf-8")

    assert all(path.read_bytes() == content for path, content in own.items())
    assert not re.search("<(b|i|u|s|script)>", page)
    assert "&lt;s&gt; (unfinished" in page and "&lt;script&gt;" in page
    assert {"_$\\frac{x$", "$\\nope$\\x01<i>"} <= set(figure_texts(page))
    with (out / "comparison.csv").open(newline="") as file:
        assert [row["series"] for row in csv.DictReader(file)] == ["'=1+1", names[2], names[1]]
    assert r"| \[\<b\>\|\*\&%\\n |" in (out / "comparison.md").read_text(encoding="utf-8")
    latex = (out / "comparison.tex").read_text(encoding="utf-8")
    assert r"\_\$\textbackslash{}frac\{x\$ & 80 & 1/1 & 10.0 & 1.00$\times$" in latex
    assert r"{[}\textless{}b\textgreater{}\textbar{}{*}\&\%" in latex
    pdf = (out / "figures/accuracy.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert len(list((out / "figures").iterdir())) == 2 * page.count("<img") == 16


def test_an_earlier_reports_figures_do_not_linger(tmp_path):
    run = make_run(tmp_path / "a", invited=[])
    (figures := tmp_path / "out/figures").mkdir(parents=True)
    (figures / "calibration.pdf").touch()
    (figures / "mine.pdf").touch()
    write_report([run.folder], tmp_path / "out")
    assert {path.name for path in figures.iterdir()} == {"accuracy.pdf", "accuracy.png", "mine.pdf"}


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("config.toml", lambda text: ""),
        ("config.toml", lambda text: text.replace("0.8", '"high"')),
        ("summary.json", lambda text: text[:20]),
        ("summary.json", lambda text: text.replace("1500.0", '"much"')),
        ("rounds.csv", lambda text: ""),
        ("rounds.csv", lambda text: text.splitlines()[0]),
        ("rounds.csv", lambda text: text.replace("clock_s", "time")),
        ("rounds.csv", lambda text: text.replace("0.5", "half")),
        ("rounds.csv", lambda text: text.replace("2,20", "2,")),
        ("clients.csv", lambda text: text.splitlines()[0]),
        ("clients.csv", lambda text: text.replace("late", "lazy")),
        ("clients.csv", lambda text: text.replace("0.9", "-3")),
        ("../results.csv", lambda text: ""),
        ("../results.csv", lambda text: "folder,phase\na,report"),
        ("../results.csv", lambda text: "folder,phase,status\na,report"),
        ("../results.csv", lambda text: "folder,phase,status\ngone,report,finished"),
    ],
)
def test_a_damaged_file_is_named_and_nothing_is_written(tmp_path, name, damage):
    path = make_run(tmp_path / "a").folder / name
    path.write_text(damage(path.read_text() if path.exists() else ""))
    with pytest.raises(InputError, match=Path(name).name):
        write_report([tmp_path], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_folders_without_finished_runs_are_named(tmp_path):
    (tmp_path / "empty").mkdir()
    make_run(tmp_path / "stopped").folder.joinpath("summary.json").unlink()
    for name in ("missing", "empty", "stopped", "stopped/rounds.csv"):
        with pytest.raises(InputError, match=name):
            find_runs([tmp_path / name])
