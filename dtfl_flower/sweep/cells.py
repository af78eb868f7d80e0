"""Turns a sweep into checked cells. A cell is one run: one setting on one seed."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from dtfl_flower.config.conflicts import require_fit
from dtfl_flower.config.idle_keys import idle_keys
from dtfl_flower.config.learning import BUILT_IN_DATASETS, BUILT_IN_MODELS, PRETRAINED
from dtfl_flower.config.metrics import AUTO, METRICS
from dtfl_flower.config.references import is_reference, load_callable, references_in
from dtfl_flower.config.registry import require_strategy
from dtfl_flower.config.schema import (
    DEFAULT_NUM_CLIENTS,
    DEFAULTS,
    NAMED_FLEETS,
    Config,
    Values,
    anchored,
    make_config,
    require_files,
    suggestion,
)
from dtfl_flower.config.task_kinds import kind_of
from dtfl_flower.sweep.inputs import input_digests
from dtfl_flower.sweep.spec import Axes, Sweep
from twins.base.errors import InputError

Phase = Literal["tune", "report"]


@dataclass(frozen=True, eq=False)
class Cell:
    phase: Phase
    swept: Values
    """Its place in the grids, as the sweep file spells it."""
    values: Values
    """Every config key."""
    digests: dict[str, str]
    """Of the files and the code that it uses, by key."""

    @cached_property
    def name(self) -> str:
        """The same for the same run, wherever it stands in a sweep. Keys at their defaults are
        left out, so that a key added to the schema renames nothing."""
        changed = changed_from_defaults(spelt_out(self.values))
        digest = hashlib.sha256(json.dumps([changed, self.digests], sort_keys=True).encode())
        strategy = re.sub(r"[^A-Za-z0-9]+", "-", self.values["strategy"])[:40].strip("-")
        return f"{strategy}-seed{self.values['seed']}-{digest.hexdigest()[:12]}"

    @property
    def label(self) -> str:
        return describe(self.values["strategy"], {**self.swept, "seed": self.values["seed"]})


@dataclass(frozen=True, eq=False)
class Setting:
    """One point of a strategy's own grid."""

    own: Values
    tune: list[Cell]
    report: list[Cell]
    idle: dict[str, str]


@dataclass(frozen=True, eq=False)
class Entrant:
    """One strategy at one combination of [grid]."""

    label: str
    axes: Axes
    settings: list[Setting]

    @property
    def is_tuned(self) -> bool:
        return bool(self.settings[0].tune)


def describe(strategy: str, values: Values) -> str:
    return " ".join([strategy, *(f"{key}={value}" for key, value in values.items())]).strip()


def spelt_out(values: Values) -> Values:
    """Return what decides a simulated run, with each `auto` replaced by what it stands for."""
    values = {key: value for key, value in values.items() if key != "out-dir"}
    for key, meaning in (("fleet", "synthetic"), ("uplink", "shared")):
        if values[key] == "auto":
            values[key] = meaning
    if values["fleet"] in NAMED_FLEETS:
        values["num-clients"] = values["num-clients"] or DEFAULT_NUM_CLIENTS
    return values


def changed_from_defaults(spelt: Values) -> Values:
    defaults = spelt_out(DEFAULTS)
    return {key: value for key, value in spelt.items() if value != defaults.get(key)}


def plan(sweep: Sweep) -> list[Entrant]:
    """Check every config that the sweep could run."""
    entrants = [
        Entrant(
            describe(strategy, point),
            axes,
            [_setting(sweep, strategy, point, own) for own in _combinations(axes)],
        )
        for point in _combinations(sweep.grid)
        for strategy, axes in sweep.strategies.items()
    ]
    _require_effect(sweep.grid, entrants)
    for position, axes in enumerate(sweep.strategies.values()):
        _require_effect(axes, entrants[position :: len(sweep.strategies)])
    return entrants


def _require_effect(axes: Axes, entrants: list[Entrant]) -> None:
    """Refuse to sweep a key that no cell uses: the same runs would be reported as different."""
    idle = [setting.idle for entrant in entrants for setting in entrant.settings]
    for key, values in axes.items():
        if len(values) > 1 and all(key in each for each in idle):
            raise InputError(f"{key} is swept but has no effect, as {idle[0][key]}")


def _combinations(axes: Axes) -> Iterator[Values]:
    return (dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values()))


def _setting(sweep: Sweep, strategy: str, point: Values, own: Values) -> Setting:
    swept = point | own
    given = {**sweep.shared, **anchored(swept, sweep.folder), "strategy": strategy}
    tuning = sweep.tuning if sweep.is_tuned(strategy) else None
    tuning_seeds = tuning.seeds if tuning else []
    try:
        config = make_config({**given, "seed": max(sweep.seeds + tuning_seeds)})
        _require_runnable(config)
        if tuning and tuning.metric == "time_to_target_s" and config.target_value is None:
            raise InputError(
                "tuning on time_to_target_s needs a target or target-accuracy; or use "
                '"final_metric" as tuning.metric'
            )
    except InputError as error:
        raise InputError(f"{error} (in the cells of {describe(strategy, swept)})") from None
    values = config.values()
    digests = input_digests(values)
    return Setting(
        own,
        [Cell("tune", swept, {**values, "seed": seed}, digests) for seed in tuning_seeds],
        [Cell("report", swept, {**values, "seed": seed}, digests) for seed in sweep.seeds],
        idle_keys(config),
    )


def _require_runnable(config: Config) -> None:
    require_files(config)
    if config.fleet == "real":
        raise InputError('fleet: a sweep simulates its fleet, so it cannot be "real"')
    for key, name in references_in(config.values()).items():
        if name.startswith("__main__:"):
            raise InputError(f"{key}: workers cannot import {name!r}; move it to a module")
        load_callable(key, name)
    require_strategy(config.strategy)
    require_fit(config, kind_of(config))
    is_named = is_reference(config.model) or config.model.startswith(PRETRAINED)
    if config.model not in BUILT_IN_MODELS and not is_named:
        hint = suggestion(config.model, BUILT_IN_MODELS)
        raise InputError(f"model: unknown name {config.model!r}{hint}")
    if config.metric != AUTO and not is_reference(config.task):
        if config.metric not in METRICS:
            hint = suggestion(config.metric, METRICS)
            raise InputError(f"metric: unknown name {config.metric!r}{hint}")
        config.goal(METRICS)  # Whether the task has it is known only with the data.
    dataset = config.dataset
    is_bare_name = Path(dataset).name == dataset and not is_reference(dataset)
    if is_bare_name and dataset not in BUILT_IN_DATASETS:
        hint = suggestion(dataset, BUILT_IN_DATASETS)
        raise InputError(
            f"dataset: unknown name {dataset!r}{hint or '.'} Write a Hugging Face name as "
            "owner/name, and a folder as ./name"
        )
