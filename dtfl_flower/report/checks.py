"""Checks what the report reads, so that a damaged file is named instead of drawn."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dtfl_flower.config.metrics import OFF
from dtfl_flower.config.schema import DEFAULTS
from dtfl_flower.records.devices import SPREAD_KEYS
from dtfl_flower.records.folder import Run
from dtfl_flower.records.rows import OUTCOMES
from twins.base.errors import InputError

ROUNDING = 1e-6
ALWAYS_MEASURED = ("rounds", "clock_s", "lost_share", "bytes_up", "bytes_down")
MAYBE_MEASURED = (
    "final_accuracy",
    "worst_class_accuracy",
    "time_to_target_s",
    "energy_j",
    "fairness",
)


def check_config_and_summary(run: Run) -> None:
    path = run.folder / "config.toml"
    if not isinstance(run.config.get("strategy"), str):
        raise InputError(f"{path}: not a run's config, as it names no strategy")
    for key in ("seed", "target-accuracy"):
        if not _is_number(run.config.get(key, DEFAULTS[key])):
            raise InputError(f"{path}: {key} is not a number")
    for key in ALWAYS_MEASURED + MAYBE_MEASURED:
        value = run.summary.get(key, "")
        if not (_is_number(value) or (value is None and key in MAYBE_MEASURED)):
            raise InputError(f"{run.folder / 'summary.json'}: {key} is missing or not a number")
    _check_metrics(run)


def _check_metrics(run: Run) -> None:
    """Earlier versions wrote none of these keys. A metric may be negative."""
    if (target := run.config.get("target", OFF)) != OFF and not _is_finite(target):
        raise InputError(f"{run.folder / 'config.toml'}: target is not a number")
    path, finals = run.folder / "summary.json", run.summary.get("final_metrics", {})
    if not isinstance(finals, dict):
        raise InputError(f"{path}: final_metrics is not a table of numbers")
    figures = {key: run.summary.get(key) for key in ("final_metric", *SPREAD_KEYS)}
    for key, value in (finals | figures).items():
        if value is not None and not _is_finite(value):
            raise InputError(f"{path}: {key} is not a number")


def check_tables(run: Run) -> None:
    path = run.folder / "rounds.csv"
    _check_columns(path, run.rounds, ("round", "clock_s"), ("accuracy",), ("note",))
    watched = run.rounds.get("metric", pd.Series())
    if pd.to_numeric(watched, errors="coerce").count() != watched.count():
        raise InputError(f"{path}: metric holds something that is not a number")
    _check_count(path, len(run.rounds), run.summary["rounds"], "rounds")
    if not (run.rounds["round"].is_monotonic_increasing and run.rounds["round"].is_unique):
        raise InputError(f"{path}: its rounds are out of order")
    if not run.rounds["clock_s"].is_monotonic_increasing:
        raise InputError(f"{path}: clock_s runs backwards")
    path, shares = run.folder / "clients.csv", ("probability", "pruning_ratio", "bandwidth_share")
    _check_columns(path, run.clients, ("round",), shares, ("device", "outcome"))
    if unknown := set(run.clients["outcome"].unique()) - set(OUTCOMES):
        raise InputError(f"{path}: unknown outcome {unknown.pop()!r}")
    outcomes = run.summary.get("outcomes")
    if isinstance(outcomes, dict) and all(map(_is_number, outcomes.values())):
        _check_count(path, len(run.clients), sum(outcomes.values()), "invitations")


def _is_number(value: Any) -> bool:
    return _is_finite(value) and value >= 0


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _check_count(path: Path, rows: int, expected: int, what: str) -> None:
    if rows != expected:
        raise InputError(f"{path}: holds {rows} {what}, but summary.json counts {expected}")


def _check_columns(
    path: Path,
    table: pd.DataFrame,
    numbers: Sequence[str],
    optional_shares: Sequence[str],
    texts: Sequence[str],
) -> None:
    for column in (*numbers, *optional_shares, *texts):
        if column not in table:
            raise InputError(f"{path}: has no column {column}")
    for column in (*numbers, *optional_shares):
        try:
            values = table[column].to_numpy(float)
        except (ValueError, TypeError) as error:
            raise InputError(f"{path}: {column} holds something that is not a number") from error
        if column in numbers and not np.all(np.isfinite(values) & (values >= 0)):
            raise InputError(f"{path}: {column} has an empty, negative or infinite value")
        if column in optional_shares and np.any(np.abs(values - 0.5) > 0.5 + ROUNDING):
            raise InputError(f"{path}: {column} has a value outside 0 to 1")
