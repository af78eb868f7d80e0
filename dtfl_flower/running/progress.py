"""A run's progress: a live bar on a terminal, and plain lines when piped."""

import time
from collections.abc import Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dtfl_flower.config.idle_keys import idle_keys
from dtfl_flower.config.learning import PRETRAINED
from dtfl_flower.config.metrics import Metric
from dtfl_flower.config.schema import DEFAULTS, Config
from dtfl_flower.records.coverage import Coverage
from dtfl_flower.records.devices import SPREAD
from dtfl_flower.records.folder import Run
from dtfl_flower.records.outcome import final_metric, final_metrics, metric_of, target_of
from dtfl_flower.records.rows import RoundRow
from strategies.protocol.contract import printable

PIPED_LINES = 10
PIPED_SILENCE_S = 15.0
NAMES_SHOWN = 10


class RunProgress:
    def __init__(self, console: Console, label: str, rounds: int, metric: Metric) -> None:
        self._console, self._rounds, self._metric = console, rounds, metric
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            TimeRemainingColumn(),
            console=console,
            transient=True,
        )
        self._task = self._bar.add_task(label, total=rounds, status="")
        self._figure = ""
        self._printed_s = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def show(self, row: RoundRow, coverage: Coverage) -> None:
        if row.note:
            self._console.print(f"Round {row.round}: {row.note}")
        if row.metric is not None:
            self._figure = f"  {self._metric.label} {self._metric.text(row.metric)}"
            self._figure += f" on {_basis(coverage.evaluation)}" if coverage.evaluation else ""
        status = f"clock {row.clock_s:,.1f} s  updates {row.completed}/{row.selected}{self._figure}"
        self._bar.update(self._task, completed=row.round, status=status)
        milestone = row.round % max(1, self._rounds // PIPED_LINES) == 0
        overdue = time.monotonic() - self._printed_s > PIPED_SILENCE_S
        if not self._console.is_terminal and (milestone or overdue):
            self._console.print(f"round {row.round}/{self._rounds}  {status}")
            self._printed_s = time.monotonic()


def opening_lines(config: Config) -> str:
    data = (
        "the nodes' own data"
        if config.nodes_hold_data
        else f"{config.dataset} ({config.partition})"
    )
    devices = "" if config.fleet == "real" else f" of {config.num_clients:,} devices"
    values = config.values()
    notes = (
        f"Note: {key} has no effect, as {why}."
        for key, why in idle_keys(config).items()
        if values[key] != DEFAULTS[key]
    )
    return "\n".join([f"{config.model} on {data}, over the fleet {config.fleet}{devices}", *notes])


def closing_lines(run: Run) -> str:
    summary, target = run.summary, target_of(run.config)
    clock = "wall" if run.config["fleet"] == "real" else "simulated"
    metric, value = metric_of(summary), final_metric(summary)
    was_scored = metric.name in final_metrics(summary)
    figure = metric.text(value) if was_scored else "unknown"
    lines = [
        f"{metric.title} {figure} after {summary['rounds']} rounds and "
        f"{summary['clock_s']:,.1f} {clock} seconds; {summary['lost_share']:.1%} of updates lost."
    ]
    if target is not None:
        verdict = "missed" if summary["time_to_target_s"] is None else "reached"
        lines.append(f"The target of {metric.text(target)} was {verdict}.")
    if was_scored and final_metrics(summary).get("loss", 0) is None:
        lines.append("The model has diverged. Try a lower learning-rate.")
    lines += _on_devices(summary, metric)
    if (width := summary.get("model_width", 1)) < 1:
        adapted = str(run.config["model"]).startswith(PRETRAINED)
        whole = "the adapted layers" if adapted else "the model's width"
        lines.append(f"The run ended with {width:.0%} of {whole} in use.")
    return "\n".join([*lines, *_omissions(summary), f"Results: {run.folder}"])


def _on_devices(summary: Mapping[str, Any], metric: Metric) -> Iterator[str]:
    def spread(prefix: str) -> str:
        median, worst = (metric.text(summary[f"{prefix}_{key}"]) for key in SPREAD)
        return f"median {median}, worst tenth {worst}"

    if count := summary.get("devices_evaluated"):
        whose = "own held-out" if summary["device_examples"] == "own" else "shares of the test"
        yield f"On {count:,} devices' {whose} examples: {spread('device')}."
    elif count == 0:
        yield f"No device's held-out examples gave a value of {metric.label}."
    if "fine_tuned_median" in summary:
        yield f"After fine-tuning on each: {spread('fine_tuned')}."


def _omissions(summary: Mapping[str, Any]) -> Iterator[str]:
    if evaluation := summary.get("evaluation"):
        number, left_out = evaluation["round"], evaluation["left_out"]
        when = "" if number == summary["rounds"] else f", in round {number}"
        yield f"The {metric_of(summary).label} is on {_basis(evaluation)}{when}."
        if left_out:
            yield f"It leaves out {_listed(left_out)}."
    if count := summary["never_heard_count"]:
        yield f"Never heard from in training: {_listed(summary['never_heard'], count)}."
    if count := summary["only_scored_count"]:
        yield f"Scored the model, but never trained it: {_listed(summary['only_scored'], count)}."
    if count := summary["missing_nodes"]:
        yield f"{count:,} of the nodes that num-clients expects never introduced themselves."
    if weak := [f"{name} ({share:.0%})" for name, share in summary["weak_classes"].items()]:
        yield f"Classes near zero: {_listed(weak)}."


def _basis(evaluation: Mapping[str, Any]) -> str:
    return f"{evaluation['examples']:,} examples of {_listed(evaluation['nodes'])}"


def _listed(names: Sequence[str], count: int = 0) -> str:
    rest = max(count, len(names)) - NAMES_SHOWN
    shown = ", ".join(map(printable, names[:NAMES_SHOWN]))
    return f"{shown} and {rest:,} more" if rest > 0 else shown
