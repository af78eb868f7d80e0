"""Reads a sweep file."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dtfl_flower.config.registry import require_strategy
from dtfl_flower.config.schema import (
    DEFAULTS,
    FIELDS,
    Values,
    anchored,
    flatten,
    read_config,
    read_toml,
    suggestion,
)
from dtfl_flower.sweep.ranges import Range, read_range
from twins.base.errors import InputError

SweepSource = str | os.PathLike[str] | Mapping[str, Any]
Axes = dict[str, list[Any]]
"""The values to try, by key, as the file spells them."""
Space = Mapping[str, list[Any] | Range]

MAX_CELLS, MAX_TRIALS = 50_000, 1_000
SECTIONS = ("base", "seeds", "config", "grid", "strategies", "tuning")
METRICS = ("time_to_target_s", "final_metric", "final_accuracy")
TUNING_KEYS = ("seeds", "metric", "trials", "start", "stop-early")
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
    trials: int = 0
    """For each search. With 0, every setting of a grid is tried."""
    starts: list[Values] = field(default_factory=list)
    stop_early: bool = True

    def starts_for(self, strategy: str) -> list[Values]:
        return [each for each in self.starts if strategy in _names(each.get("strategy", strategy))]


@dataclass(frozen=True)
class Sweep:
    name: str
    folder: Path
    """Where the paths in the grids start."""
    shared: Values
    seeds: list[int]
    grid: Axes
    strategies: dict[str, Space]
    tuning: Tuning | None

    @property
    def swept_keys(self) -> list[str]:
        every_key = (key for axes in (self.grid, *self.strategies.values()) for key in axes)
        return list(dict.fromkeys(every_key))

    def is_tuned(self, strategy: str) -> bool:
        return self.tuning is not None and _size(self.strategies[strategy]) > 1

    def is_searched(self, strategy: str) -> bool:
        return bool(self.tuning and self.tuning.trials) and self.is_tuned(strategy)

    def count_cells(self) -> int:
        """At most: a search may need fewer."""
        return int(_size(self.grid) * sum(map(self._cells_of, self.strategies)))

    def _cells_of(self, strategy: str) -> float:
        size = _size(self.strategies[strategy])
        if self.tuning and self.is_tuned(strategy):
            return min(size, self.tuning.trials or size) * len(self.tuning.seeds) + len(self.seeds)
        return size * len(self.seeds)


def varied(space: Space) -> Space:
    return {key: axis for key, axis in space.items() if _size({key: axis}) > 1}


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
    for key in (key for key, value in config.items() if isinstance(value, Mapping)):
        raise InputError(f"config.{key}: it takes one value; a range belongs in a strategy's table")
    shared = {**_base(table.get("base"), folder), **config, **pinned}
    own_seed = shared.get("seed", DEFAULTS["seed"])
    seeds = _seeds("seeds", own_seed if "seed" in pinned else table.get("seeds", own_seed))
    grid = _lists("grid", _axes("grid", table.get("grid", {}), pinned))
    own_axes = _own_axes(_table("strategies", table.get("strategies", {})), pinned)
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
    for strategy, space in strategies.items():
        _require_tunable(sweep, strategy, varied(space))
    if (count := sweep.count_cells()) > MAX_CELLS:
        raise InputError(f"the sweep has {count:,} cells; the limit is {MAX_CELLS:,}")
    return sweep


def _require_tunable(sweep: Sweep, strategy: str, space: Space) -> None:
    if not sweep.is_searched(strategy):
        _lists(f"strategies.{strategy}", space)
    if sweep.tuning is None:
        return
    for key in (key for key in JUDGING if key in space):
        raise InputError(f"strategies.{strategy}.{key}: tuning judges by it; move it to [grid]")
    for start in sweep.tuning.starts_for(strategy):
        for key in (key for key in space if key in start and start[key] not in space[key]):
            raise InputError(
                f"tuning.start: {key} = {start[key]!r} is not among the values that "
                f"{strategy} searches"
            )


def _lists(where: str, space: Space) -> Axes:
    for key in (key for key, axis in space.items() if isinstance(axis, Range)):
        raise InputError(f"{where}.{key}: a range needs a strategy's table, and tuning.trials")
    return {key: axis for key, axis in space.items() if isinstance(axis, list)}


def _names(heading: str) -> list[str]:
    return [name.strip() for name in str(heading).split(",")]


def _own_axes(tables: Mapping[str, Any], pinned: Values) -> dict[str, Space]:
    """The table that names the fewest strategies wins, and among equals the last."""
    own: dict[str, Space] = {name: {} for heading in tables for name in _names(heading)}
    for heading in sorted(tables, key=lambda heading: -len(_names(heading))):
        axes = _axes(f"strategies.{heading}", tables[heading], pinned)
        own |= {name: {**own[name], **axes} for name in _names(heading)}
    return own


def _size(space: Space) -> float:
    return math.prod(math.inf if isinstance(axis, Range) else len(axis) for axis in space.values())


def _base(path: Any, folder: Path) -> Values:
    if path is None:
        return {}
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"base = {path!r}: it should be the path of a config file")
    return read_config(folder / Path(path).expanduser())


def _table(where: str, table: Any) -> Mapping[str, Any]:
    if not isinstance(table, Mapping):
        raise InputError(f"{where} = {table!r}: it should be a table, as in [{where}]")
    return table


def _flat(table: Mapping[str, Any], prefix: str = "") -> Values:
    """Unlike `flatten`, leave whole a table that is a key's value."""
    values: Values = {}
    for name, value in table.items():
        is_topic = isinstance(value, Mapping) and not {"low", "high"} & value.keys()
        key = f"{prefix}{name}"
        values |= _flat(value, f"{key}.") if is_topic and key not in FIELDS else {key: value}
    return values


def _config_keys(where: str, table: Any) -> Values:
    values = _flat(_table(where, table))
    for key in values:
        if key not in FIELDS:
            misplaced = key in ("base", "seeds")
            hint = "; it belongs above the first table" if misplaced else suggestion(key, FIELDS)
            raise InputError(f"unknown key {key!r} in [{where}]{hint}")
    return values


def _axes(where: str, table: Any, pinned: Values) -> Space:
    axes: dict[str, list[Any] | Range] = {}
    for key, values in _config_keys(where, table).items():
        if key in NOT_SWEPT:
            raise InputError(f"{where}.{key}: {NOT_SWEPT[key]}")
        if key in pinned:
            axes[key] = [pinned[key]]
        elif isinstance(values, Mapping):
            axes[key] = read_range(f"{where}.{key}", key, values)
        else:
            axes[key] = _distinct(f"{where}.{key}", values)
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
        if key not in TUNING_KEYS:
            raise InputError(
                f"unknown key {key!r} in [tuning], which takes {', '.join(TUNING_KEYS)}"
            )
    seeds, metric = _seeds("tuning.seeds", table.get("seeds", [])), table.get("metric", METRICS[0])
    if metric not in METRICS:
        raise InputError(f"tuning.metric = {metric!r}: it should be {' or '.join(METRICS)}")
    if both := sorted(set(seeds) & set(report_seeds)):
        raise InputError(
            f"tuning.seeds and seeds both hold {both}; a setting would be reported on the "
            "seeds that chose it"
        )
    if "trials" not in table:
        for key in (key for key in ("start", "stop-early") if key in table):
            raise InputError(f"tuning.{key} is for a search, which needs tuning.trials")
        return Tuning(seeds, metric)
    trials, stop_early = table["trials"], table.get("stop-early", True)
    if type(trials) is not int or not 1 <= trials <= MAX_TRIALS:
        raise InputError(
            f"tuning.trials = {trials!r}: it should be a whole number from 1 to {MAX_TRIALS:,}"
        )
    if not isinstance(stop_early, bool):
        raise InputError(f"tuning.stop-early = {stop_early!r}: it should be true or false")
    return Tuning(seeds, metric, trials, _starts(table.get("start", [])), stop_early)


def _starts(tables: Any) -> list[Values]:
    tables = tables if isinstance(tables, list | tuple) else [tables]
    starts = [_config_keys("tuning.start", table) for table in tables]
    for name in (
        name for each in starts if "strategy" in each for name in _names(each["strategy"])
    ):
        try:
            require_strategy(name)
        except InputError as error:
            raise InputError(f"tuning.start: {error}") from None
    return starts
