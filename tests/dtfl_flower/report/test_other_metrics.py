"""Reports and tuning go by each run's metric, in its direction."""

import json
import math

import pytest
from fabricated import figure_texts, make_run

import dtfl_flower as dtfl
from dtfl_flower.report.tables import readable
from dtfl_flower.sweep.tuning import rank


def summary_of(metric, value, time_s=None):
    lower = metric != "r2"
    finals = {"final_metric": value, "final_metrics": {metric: value}, "final_accuracy": None}
    return {"metric": metric, "lower_is_better": lower, "time_to_target_s": time_s, **finals}


def watching(folder, metric, values, time_s=None, **settings):
    make_run(folder, time_s, metric=metric, target_accuracy=0.0, **settings)
    last = values[-1] if math.isfinite(values[-1]) else None
    summary = json.loads((folder / "summary.json").read_text()) | summary_of(metric, last, time_s)
    (folder / "summary.json").write_text(json.dumps(summary | {"worst_class_accuracy": None}))
    rows = [f"{n},{10 * n},,1,,{value}" for n, value in enumerate(values, 1)]
    (folder / "rounds.csv").write_text(
        "\n".join(["round,clock_s,accuracy,loss,note,metric", *rows])
    )
    return dtfl.Run(folder)


@pytest.fixture
def runs(tmp_path):
    return [
        watching(tmp_path / "a", "r2", [-50, -1, 0.25], 30, target=0.0, strategy="fedavg"),
        watching(tmp_path / "b", "r2", [-2, 0.1, 0.5], 10, target=0.0),
        *(
            watching(tmp_path / f"c{seed}", "rmse", [9e3, 50, last], seed=seed, strategy="oort")
            for seed, last in enumerate([5, 7, math.inf])
        ),
        watching(tmp_path / "d", "rmse", [1e300, math.inf, math.inf], strategy="refl"),
        make_run(tmp_path / "e", 20, strategy="fedcs"),
    ]


def test_each_metric_has_its_column_and_a_diverged_run_is_the_worst(runs):
    text = readable(dtfl.comparison_table(runs))
    columns = dict(zip(text.header, map(list, zip(*text.rows, strict=True)), strict=True))
    none = "\N{EN DASH}"
    assert columns["Series"] == ["fedavg", "fedcs", "oort", "refl", "twin"]
    assert columns["Target"] == ["R² 0", "accuracy 80%", none, none, "R² 0"]
    assert columns["R²"] == ["0.25", none, none, none, "0.5"]
    assert columns["RMSE"] == [none, none, "7", "diverged", none]
    assert columns["Accuracy (%)"] == [none, "80.0", none, none, none]
    assert [cell[:4] for cell in columns["Speed-up"]] == ["1.00", none, none, none, "3.00"]


@pytest.mark.slow
def test_each_metric_has_its_axes(runs, tmp_path):
    (runs[2].folder / "devices.csv").write_text("device,metric,fine_tuned_metric\na,3,2\nb,4,inf")
    page = dtfl.write_report([run.folder for run in runs], tmp_path / "report").read_text()
    labels = {"Test R²", "Test RMSE, log scale", "Test accuracy (%)", "Devices at or below it (%)"}
    assert labels <= set(figure_texts(page))
    assert "Lower is better for RMSE" in page


@pytest.mark.parametrize("by", ["final_metric", "time_to_target_s", "final_accuracy"])
@pytest.mark.parametrize(("metric", "good", "bad"), [("rmse", 2, 900), ("r2", -0.5, -7)])
def test_tuning_prefers_the_better_value_and_any_to_none(by, metric, good, bad):
    settings = [[good, good], [good, bad], [bad, bad], [good, None], [None, None]]
    ranks = [rank([summary_of(metric, value) for value in each], by) for each in settings]
    assert ranks == sorted(set(ranks))
    assert rank([summary_of(metric, good), {}], by) == ranks[3]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"target": [0.5, 0.9]}, "tuning judges by it"),
        ({"metric": "rsme"}, "did you mean 'rmse'"),
        ({"metric": "auroc", "target": 90}, "at most 1"),
    ],
)
def test_a_sweep_refuses_a_bad_goal_before_any_cell_runs(tmp_path, axes, message):
    with pytest.raises(dtfl.InputError, match=message):
        dtfl.run_sweep({"strategies": {"fedavg": axes}, "tuning": {"seeds": [9]}}, out=tmp_path)
