"""Reads a sweep file."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dtfl_flower.config.schema import (
    DEFAULTS,
    FIELDS,
    Values,
    anchored,
    flatten,
    read_toml,
    read_values,
    suggestion,
)
from twins.base.errors import InputError

SweepSource = str | os.PathLike[str] | Mapping[str, Any]
Axes = dict[str, list[Any]]
"""The values to try, by key, as the file spells them."""

MAX_CELLS = 50_000
SECTIONS = ("base", "seeds", "config", "grid", "strategies", "tuning")
METRICS = ("time_to_target_s", "final_metric", "final_accuracy")
JUDGING = ("metric", "target", "target-accuracy")
NOT_SWEPT = {
    "resume": "start the sweep again to resume it",
    "seed": "list the seeds in `seeds`",
    "out-dir": "name the folder with --out",
}


@dataclass(frozen=True)
class Tuning:
    seeds: list[int]
    metric: str


@dataclass(frozen=True)
class Sweep:
    name: str
    folder: Path
    """Where the paths in the grids start."""
    shared: Values
    seeds: list[int]
    grid: Axes
    strategies: dict[str, Axes]
    tuning: Tuning | None

    @property
    def swept_keys(self) -> list[str]:
        every_key = (key for axes in (self.grid, *self.strategies.values()) for key in axes)
        return list(dict.fromkeys(every_key))

    def is_tuned(self, strategy: str) -> bool:
        return self.tuning is not None and _size(self.strategies[strategy]) > 1

    def count_cells(self) -> int:
        tuning_seeds = len(self.tuning.seeds) if self.tuning else 0
        return _size(self.grid) * sum(
            _size(axes) * tuning_seeds + len(self.seeds)
            if self.is_tuned(strategy)
            else _size(axes) * len(self.seeds)
            for strategy, axes in self.strategies.items()
        )


def read_sweep(source: SweepSource, overrides: Mapping[str, Any] | None = None) -> Sweep:
    """Check the shape of a sweep. An override wins over everything, and pins a swept key."""
    pinned = anchored(flatten(overrides or {}), Path.cwd())
    if isinstance(source, Mapping):
        return _parse(source, pinned, "sweep", Path.cwd())
    path = Path(source)
    table = read_toml(path)
    try:
        return _parse(table, pinned, path.stem, path.parent.resolve())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse(table: Mapping[str, Any], pinned: Values, name: str, folder: Path) -> Sweep:
    if not table:
        raise InputError("the sweep is empty; give it seeds or a [grid]")
    for key in table:
        if key not in SECTIONS:
            is_config = key in FIELDS and key != "seed"
            hint = "; it belongs under [config]" if is_config else suggestion(key, SECTIONS)
            raise InputError(f"unknown key {key!r}{hint}")
    config = anchored(_config_keys("config", table.get("config", {})), folder)
    shared = {**_base(table.get("base"), folder), **config, **pinned}
    own_seed = shared.get("seed", DEFAULTS["seed"])
    seeds = _seeds("seeds", own_seed if "seed" in pinned else table.get("seeds", own_seed))
    grid = _axes("grid", table.get("grid", {}), pinned)
    own_axes = {
        strategy: _axes(f"strategies.{strategy}", axes, pinned)
        for strategy, axes in _table("strategies", table.get("strategies", {})).items()
    }
    for strategy, axes in own_axes.items():
        for key in axes:
            if key in grid or key == "strategy":
                raise InputError(f"strategies.{strategy}.{key}: [grid] or the heading sets it")
    names = [*grid.pop("strategy", [config["strategy"]] if "strategy" in config else []), *own_axes]
    if "strategy" in pinned or not names:
        names = [shared.get("strategy", DEFAULTS["strategy"])]
    if wrong := [each for each in names if not isinstance(each, str)]:
        raise InputError(f"strategy = {wrong[0]!r}: it should be a name")
    strategies = {strategy: own_axes.get(strategy, {}) for strategy in names}
    tuning = _tuning(table["tuning"], seeds) if "tuning" in table else None
    sweep = Sweep(name, folder, shared, seeds, grid, strategies, tuning)
    for strategy in filter(sweep.is_tuned, strategies):
        for key in (key for key in JUDGING if len(strategies[strategy].get(key, ())) > 1):
            raise InputError(f"strategies.{strategy}.{key}: tuning judges by it; move it to [grid]")
    if (count := sweep.count_cells()) > MAX_CELLS:
        raise InputError(f"the sweep has {count:,} cells; the limit is {MAX_CELLS:,}")
    return sweep


def _size(axes: Axes) -> int:
    return math.prod(map(len, axes.values()))


def _base(path: Any, folder: Path) -> Values:
    if path is None:
        return {}
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"base = {path!r}: it should be the path of a config file")
    return read_values(folder / Path(path).expanduser())


def _table(where: str, table: Any) -> Mapping[str, Any]:
    if not isinstance(table, Mapping):
        raise InputError(f"{where} = {table!r}: it should be a table, as in [{where}]")
    return table


def _config_keys(where: str, table: Any) -> Values:
    values = flatten(_table(where, table))
    for key in values:
        if key not in FIELDS:
            misplaced = key in ("base", "seeds")
            hint = "; it belongs above the first table" if misplaced else suggestion(key, FIELDS)
            raise InputError(f"unknown key {key!r} in [{where}]{hint}")
    return values


def _axes(where: str, table: Any, pinned: Values) -> Axes:
    axes = {}
    for key, values in _config_keys(where, table).items():
        if key in NOT_SWEPT:
            raise InputError(f"{where}.{key}: {NOT_SWEPT[key]}")
        axes[key] = [pinned[key]] if key in pinned else _distinct(f"{where}.{key}", values)
    return axes


def _distinct(where: str, values: Any) -> list[Any]:
    if hasattr(values, "tolist"):  # NumPy's arrays and scalars, from Python.
        values = values.tolist()
    values = values if isinstance(values, list | tuple | range) else [values]
    if not 0 < len(values) <= MAX_CELLS:
        raise InputError(f"{where}: it should list from 1 to {MAX_CELLS:,} values")
    seen: dict[str, Any] = {}
    for value in values:
        if repr(value) in seen:
            raise InputError(f"{where}: {value!r} is listed twice")
        seen[repr(value)] = value
    return list(seen.values())


def _seeds(where: str, values: Any) -> list[int]:
    seeds = _distinct(where, values)
    for seed in seeds:
        if type(seed) is not int or seed < 0:
            raise InputError(f"{where}: {seed!r} should be a whole number, 0 or more")
    return seeds


def _tuning(table: Any, report_seeds: list[int]) -> Tuning:
    for key in _table("tuning", table):
        if key not in ("seeds", "metric"):
            raise InputError(f"unknown key {key!r} in [tuning], which takes seeds and metric")
    seeds, metric = _seeds("tuning.seeds", table.get("seeds", [])), table.get("metric", METRICS[0])
    if metric not in METRICS:
        raise InputError(f"tuning.metric = {metric!r}: it should be {' or '.join(METRICS)}")
    if both := sorted(set(seeds) & set(report_seeds)):
        raise InputError(
            f"tuning.seeds and seeds both hold {both}; a setting would be reported on the "
            "seeds that chose it"
        )
    return Tuning(seeds, metric)
