"""The figures of hierarchical and paid runs."""

import re
import subprocess
import sys

import pytest
from fabricated import PAYMENTS, add_table, figure_texts, make_run, page_of

from dtfl_flower.records.rows import OUTCOMES
from dtfl_flower.report import measures, optional_tables
from dtfl_flower.report.charts import hierarchy as hierarchy_charts
from dtfl_flower.report.charts import incentives as incentive_charts
from dtfl_flower.report.charts.canvas import paper_style
from dtfl_flower.report.comparison import comparison_table
from dtfl_flower.report.series import group_runs
from twins.base.errors import InputError

HIERARCHY = (
    (1, "a", 0, 1, 1, 0, 1.0, 2, 5, 10, 20),
    (1, "b", "", 1, 1, 0, 0.0, 2, 5, 30, 40),
    (2, "a", 1, 1, 1, 0, 3.0, 2, 7, 10, 20),
    (2, "b", "", 1, 1, 0, 0.0, 2, 7, 30, 40),
    (3, "a", 1, 1, 1, 0, 5.0, 2, 6, 10, 20),
)


def tiered_run(folder, rows=HIERARCHY, **settings):
    return add_table(make_run(folder, **settings), "hierarchy.csv", rows)


def test_places_and_energy_by_device(tmp_path):
    table = optional_tables.hierarchy(tiered_run(tmp_path / "a"))
    places = hierarchy_charts.usual_places(table).fillna("none")
    assert places.to_numpy().tolist() == [[10, 20, 1, "1"], [30, 40, 0, "none"]]
    assert hierarchy_charts.budget_shares(table).to_dict() == {"a": 1.5, "b": 0}


def test_latency_is_compared_across_hierarchy_keys_and_needs_no_positions(tmp_path):
    slower = [(*row[:8], 2 * row[8], "", "") for row in HIERARCHY]
    runs = [
        tiered_run(tmp_path / "a", strategy="hierarchical", hierarchy={"tried": 1}),
        tiered_run(tmp_path / "b", slower, strategy="hierarchical", hierarchy={"tried": 2}),
        make_run(tmp_path / "c"),
    ]
    with paper_style():
        assert hierarchy_charts.map_chart(group_runs(runs)) is None
        figure = hierarchy_charts.latency_chart(group_runs(runs)).figure
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [[5, 7, 6], [10, 14, 12]]
    assert figure.legends[0].texts[1].get_text() == "hierarchical, hierarchy.tried=2 (mean 12.0 s)"


def test_speed_ups_stay_within_one_energy_budget(tmp_path):
    runs = [
        make_run(tmp_path / str(time_s), time_s, strategy=strategy, hierarchy={"budget-j": joules})
        for strategy, joules, time_s in (("dacm", 1, 10), ("game", 1, 30), ("game", 0.5, 90))
    ]
    assert sorted(comparison_table(runs)["speed_up"].dropna()) == [1, 3]


def test_payments_are_compared_across_schemes(tmp_path):
    equal = [(*row[:6], 25, *row[7:]) for row in PAYMENTS[:3]]
    runs = [
        add_table(make_run(tmp_path / name, incentive={"scheme": name}), "payments.csv", rows)
        for name, rows in (("ebflim", PAYMENTS), ("equal", equal))
    ]
    with paper_style():
        (axes,) = incentive_charts.payments_chart(group_runs(runs)).figure.axes
    assert [bar.get_width() for bar in axes.patches] == [47.5, 10, 0, 25, 25]
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert labels == ["twin, incentive.scheme=ebflim", "twin, incentive.scheme=equal"]


def test_the_honest_share_moves_with_behaviour_and_not_with_selection(tmp_path):
    adapting = add_table(make_run(tmp_path / "a"), "payments.csv", PAYMENTS)
    assert list(incentive_charts.honest_share(optional_tables.payments(adapting))) == [0.5, 0.75]
    fixed = add_table(make_run(tmp_path / "b"), "payments.csv", PAYMENTS[:5])
    assert incentive_charts.honesty_chart(group_runs([fixed])) is None


def test_the_page_has_every_figure_and_keeps_text_as_text(tmp_path):
    run = tiered_run(tmp_path / "a", invited=[], incentive={"scheme": "<b>$x$"})
    add_table(run, "edges.csv", [(0, 0, 0), (1, 50, 50), ("$\\e</text>", 9, 9)])
    page = page_of(add_table(run, "payments.csv", PAYMENTS))
    added = ["edges", "energy-budget", "latency", "payments", "reputation", "honest-share", "game"]
    assert re.findall('<h2 id="(.*?)"', page) == ["accuracy", *added, "settings"]
    assert "<b>" not in page
    assert {"$\\e</text>", "twin, incentive.scheme=<b>$x$"} <= set(figure_texts(page))


def test_a_loss_in_any_edge_round_shows_on_the_timeline(tmp_path):
    invited = [(1, "a", None, outcome) for outcome in ("completed", "late", "completed")]
    grid = measures.timeline(make_run(tmp_path / "a", invited=invited))
    assert (grid.outcomes[0, 0], grid.has_repeats) == (OUTCOMES.index("late"), True)


def test_a_damaged_hierarchy_is_named(tmp_path):
    run = tiered_run(tmp_path / "a", [(*HIERARCHY[0][:6], "much", *HIERARCHY[0][7:])])
    with pytest.raises(InputError, match=r"hierarchy\.csv: row 1: energy_j is 'much'"):
        page_of(run)


@pytest.mark.slow
def test_the_report_does_not_import_torch():
    script = "import sys, dtfl_flower.report.page; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
