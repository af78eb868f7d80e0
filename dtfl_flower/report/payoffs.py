"""Estimates the payoffs of the incentive game from runs' ledgers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import pandas as pd

from dtfl_flower.config.schema import DEFAULTS
from dtfl_flower.records.folder import Run
from dtfl_flower.report.optional_tables import payments
from strategies.incentives.game import Game
from twins.base.errors import InputError

PAYOFFS = tuple(field.name for field in fields(Game))
BUDGETS_OF_VALUE = 2


@dataclass(frozen=True)
class Estimate:
    payoffs: dict[str, float]
    """Only those that the runs give evidence of."""
    notes: list[str]
    costs_are_alike: bool = False
    """Whether the groups' means are within two standard errors."""
    profits_are_alike: bool = False

    @property
    def game(self) -> Game | None:
        return Game(**self.payoffs) if len(self.payoffs) == len(PAYOFFS) else None


def estimate(runs: Sequence[Run], value: float | None = None) -> Estimate:
    """Pool the runs' updates. `value` is what a unit of quality is worth, in payment units."""
    updates = pd.concat([_updates(run).assign(run=n) for n, run in enumerate(runs)])
    origin = "as given"
    if value is None:
        budgets = updates.drop_duplicates(["run", "round"])["budget"].sum()
        quality = updates["useful_quality"].sum()
        value = BUDGETS_OF_VALUE * budgets / quality if quality > 0 else 0.0
        origin = f"which assumes that a round's updates are worth {BUDGETS_OF_VALUE} budgets"
    updates["benefit"] = value * updates["useful_quality"]
    honest, dishonest = updates[updates["honest"]], updates[~updates["honest"]]
    means = {
        f"{letter}{number}": float(group[column].mean())
        for letter, column in (("s", "payment"), ("c", "cost"), ("e", "benefit"))
        for number, group in ((1, honest), (2, dishonest))
    }
    notes = [f"Estimated from {len(honest):,} honest and {len(dishonest):,} dishonest updates."]
    if honest.empty or dishonest.empty:
        notes.append(f"Only {'dishonest' if honest.empty else 'honest'} participants are present.")
    if updates["behaviour"].isna().any():
        notes.append("Behaviour is unknown, so flagged updates count as dishonest.")
    if updates["true_cost"].isna().any():
        notes.append("Audited costs stand in for true costs that are unknown.")
    notes.append(f"A unit of quality is valued at {value:.4g}, {origin}.")
    return Estimate(
        {name: mean for name, mean in means.items() if not math.isnan(mean)},
        notes,
        costs_are_alike=_is_within_chance(honest, dishonest, "cost"),
        profits_are_alike=_is_within_chance(honest, dishonest, "profit"),
    )


def _updates(run: Run) -> pd.DataFrame:
    if not run.folder.is_dir():
        raise InputError(f"{run.folder} is not a run's folder")
    table = payments(run)
    if table is None:
        raise InputError(
            f"{run.folder / 'payments.csv'} is missing or has no rows: run with an incentive.scheme"
        )
    cost = _setting(run, "incentive.cost-price") * table.true_cost.fillna(table.audited_cost)
    return table.assign(
        cost=cost,
        profit=table["payment"] - cost,
        # An update that was screened out is never aggregated, so it is worth nothing.
        useful_quality=table["quality"].where(table["accepted"] == 1, 0.0),
        budget=_setting(run, "incentive.budget"),
    )


def _setting(run: Run, key: str) -> float:
    value = run.config.get(key, DEFAULTS[key])
    if not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise InputError(f"{run.folder / 'config.toml'}: {key} must be a number, 0 or more")
    return float(value)


def _is_within_chance(first: pd.DataFrame, second: pd.DataFrame, column: str) -> bool:
    """Errors are over devices, since one device's rounds are not independent."""
    means = (group.groupby(["run", "device"])[column].mean() for group in (first, second))
    errors: list[Any] = [each.sem() for each in means]
    return bool(abs(first[column].mean() - second[column].mean()) <= 2 * math.hypot(*errors))
