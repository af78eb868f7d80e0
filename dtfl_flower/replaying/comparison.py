"""A replay's times beside those that were observed."""

import numpy as np
import pandas as pd

from dtfl_flower.config.metrics import ACCURACY, Metric
from dtfl_flower.records.folder import Run
from dtfl_flower.records.outcome import final_metrics, metric_of


def compare(real: Run, replayed: Run, with_metric: bool) -> pd.DataFrame:
    """Return the columns `observed` and `predicted`, with a row for each measure."""
    common = int(min(real.rounds["round"].max(), replayed.rounds["round"].max()))
    runs = {"observed": real, "predicted": replayed}
    metric = metric_of(replayed.summary) if with_metric else None
    times = pd.DataFrame({name: _measures(run, common, metric) for name, run in runs.items()})
    times.attrs["metric"] = metric
    return times


def _measures(run: Run, common: int, metric: Metric | None) -> dict[str, float]:
    clock_s, clients = run.rounds.groupby("round").clock_s.last(), run.clients
    completed = clients.outcome == "completed"
    measures = {
        "rounds": len(clock_s),
        "clock_s": clock_s.iloc[-1],
        "common_rounds_s": clock_s[clock_s.index <= common].max(),
        "first_round_s": clock_s.iloc[0],
        "mean_round_s": clock_s.diff().mean(),
        "median_round_s": clock_s.diff().median() if len(clock_s) > 1 else np.nan,
        "median_update_s": clients.duration_s[completed].median(),
        "invitations": len(clients),
        "lost_share": 1 - completed.mean(),
    }
    if metric:  # A run that was stopped has no summary.
        summary = run.summary if (run.folder / "summary.json").exists() else {}
        measures |= {name: summary.get(name) for name in ("time_to_target_s", "final_accuracy")}
        measures["final_metric"] = final_metrics(summary).get(metric.name)
    return {name: np.nan if value is None else float(value) for name, value in measures.items()}


def comparison_lines(times: pd.DataFrame) -> str:
    common = times.loc["rounds"].min()
    labels = {
        "rounds": ("Rounds", ",.0f"),
        "clock_s": ("Clock at the end, s", ",.2f"),
        "common_rounds_s": (f"Clock after round {common:,.0f}, s", ",.2f"),
        "first_round_s": ("Clock after round 1, s", ",.2f"),
        "mean_round_s": ("Mean later round, s", ",.3f"),
        "median_round_s": ("Median later round, s", ",.3f"),
        "median_update_s": ("Median update, s", ",.3f"),
        "time_to_target_s": ("Time to target, s", ",.2f"),
        "invitations": ("Invitations", ",.0f"),
        "lost_share": ("Updates lost", ".1%"),
        "final_accuracy": ("Accuracy", ".1%"),
    }
    if (metric := times.attrs.get("metric")) not in (None, ACCURACY):
        labels["final_metric"] = metric.title, ".1%" if metric.percent else ",.4g"
    if common == 1 or common == times.loc["rounds"].max():
        del labels["common_rounds_s"]
    lines = [f"{'':<28}{'observed':>12}{'predicted':>12}{'difference':>12}"]
    for name, (label, form) in labels.items():
        if not np.isnan(pair := times.reindex([name]).to_numpy(float)[0]).all():
            cells = ["-" if np.isnan(value) else format(value, form) for value in pair]
            if name.endswith("_s") and (pair > 0).all():
                cells.append(f"{pair[1] / pair[0] - 1:+.1%}")
            lines.append(f"{label:<28}" + "".join(f"{cell:>12}" for cell in cells))
    return "\n".join(lines)
