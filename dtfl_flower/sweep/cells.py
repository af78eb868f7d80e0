"""Turns a sweep into checked cells. A cell is one run: one setting on one seed."""

import hashlib
import itertools
import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

from dtfl_flower.config.idle_keys import idle_keys
from dtfl_flower.config.learning import ON_NODES
from dtfl_flower.config.references import references_in
from dtfl_flower.config.runnable import require_runnable
from dtfl_flower.config.schema import (
    DEFAULT_NUM_CLIENTS,
    DEFAULTS,
    NAMED_FLEETS,
    Config,
    Values,
    anchored,
    make_config,
)
from dtfl_flower.sweep.inputs import input_digests
from dtfl_flower.sweep.ranges import Range
from dtfl_flower.sweep.spec import Space, Sweep, varied
from dtfl_flower.sweep.stopping import Rule
from twins.base.errors import InputError

Phase = Literal["tune", "report"]
PROBES = 40
"""A searched value is refused if so many random settings that hold it are."""


@dataclass(frozen=True, eq=False)
class Cell:
    phase: Phase
    swept: Values
    """Its place in the grids, as the sweep file spells it."""
    values: Values
    """Every config key."""
    digests: dict[str, str]
    """Of the files and the code that it uses, by key."""
    trial: int | None = None
    """Its number in a search."""
    rule: Rule | None = None
    """When to give up on it."""
    refusal: str = ""
    """Why it fails without running."""

    @cached_property
    def name(self) -> str:
        """The same for the same run, wherever it stands in a sweep. Keys at their defaults are
        left out, so that a key added to the schema renames nothing."""
        changed = changed_from_defaults(spelt_out(self.values))
        parts = [changed, self.digests, *([self.rule.digest] if self.rule else [])]
        digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode())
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

    strategy: str
    point: Values
    axes: Space
    settings: list[Setting]
    """All of a grid's. Of a search's, enough to hold each choice and each end of a range."""

    @property
    def label(self) -> str:
        return describe(self.strategy, self.point)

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
        Entrant(strategy, point, axes, _settings(sweep, strategy, point))
        for point in _combinations(sweep.grid)
        for strategy, axes in sweep.strategies.items()
    ]
    _require_effect(sweep.grid, entrants)
    for position, axes in enumerate(sweep.strategies.values()):
        _require_effect(axes, entrants[position :: len(sweep.strategies)])
    return entrants


def _settings(sweep: Sweep, strategy: str, point: Values) -> list[Setting]:
    space = sweep.strategies[strategy]
    if sweep.is_searched(strategy):
        return _probes(
            space, partial(setting_at, sweep, strategy, point), describe(strategy, point)
        )
    settings = []
    for own in _combinations(space):
        try:
            settings.append(setting_at(sweep, strategy, point, own))
        except InputError as error:
            raise _refusal(str(error), describe(strategy, point | own)) from None
    return settings


def _probes(space: Space, check: Callable[[Values], Setting], label: str) -> list[Setting]:
    """Refuse a value that is wrong in itself, and not just beside some values of other keys."""
    rng, probes = random.Random(0), list[Setting]()

    def drawn(axis: list[Any] | Range) -> Any:
        return axis.at(rng.random()) if isinstance(axis, Range) else rng.choice(axis)

    def holding(key: str, value: Any) -> Setting:
        errors = Counter[str]()
        for _ in range(PROBES):
            try:
                return check({other: drawn(axis) for other, axis in space.items()} | {key: value})
            except InputError as error:
                errors[str(error)] += 1
        raise _refusal(errors.most_common(1)[0][0], describe(label, {key: value}))

    corners = {key: _listed(axis) for key, axis in space.items()}
    for index in range(max(map(len, corners.values()))):  # Usually these few are enough.
        with suppress(InputError):
            probes.append(check({key: each[index % len(each)] for key, each in corners.items()}))
    for key in varied(space):
        for value in corners[key]:
            if not any(probe.own[key] is value for probe in probes):
                probes.append(holding(key, value))
    return probes


def _listed(axis: list[Any] | Range) -> list[Any]:
    return [axis.low, axis.high] if isinstance(axis, Range) else axis


def _refusal(error: str, label: str) -> InputError:
    return InputError(f"{error} (in the cells of {label})")


def _require_effect(axes: Space, entrants: list[Entrant]) -> None:
    """Refuse to sweep a key that no cell uses: the same runs would be reported as different."""
    idle = [setting.idle for entrant in entrants for setting in entrant.settings]
    for key in varied(axes):
        if all(key in each for each in idle):
            raise InputError(f"{key} is swept but has no effect, as {idle[0][key]}")


def _combinations(axes: Space) -> Iterator[Values]:
    every = itertools.product(*map(_listed, axes.values()))
    return (dict(zip(axes, each, strict=True)) for each in every)


def given_values(sweep: Sweep, strategy: str, swept: Values) -> Values:
    return {**sweep.shared, **anchored(swept, sweep.folder), "strategy": strategy}


def setting_at(sweep: Sweep, strategy: str, point: Values, own: Values) -> Setting:
    """Raise InputError if it could not run."""
    swept = point | own
    tuning = sweep.tuning if sweep.is_tuned(strategy) else None
    tuning_seeds = tuning.seeds if tuning else []
    given = given_values(sweep, strategy, swept)
    config = make_config({**given, "seed": max(sweep.seeds + tuning_seeds)})
    _require_sweepable(config)
    require_runnable(config)
    if tuning and tuning.metric == "time_to_target_s" and config.target_value is None:
        raise InputError(
            "tuning on time_to_target_s needs a target or target-accuracy; or use "
            '"final_metric" as tuning.metric'
        )
    values = config.values()
    digests = input_digests(values)
    return Setting(
        own,
        [Cell("tune", swept, {**values, "seed": seed}, digests) for seed in tuning_seeds],
        [Cell("report", swept, {**values, "seed": seed}, digests) for seed in sweep.seeds],
        idle_keys(config),
    )


def refused_setting(sweep: Sweep, strategy: str, point: Values, own: Values, why: str) -> Setting:
    swept, seeds = point | own, sweep.tuning.seeds if sweep.tuning else []
    values = DEFAULTS | given_values(sweep, strategy, swept)
    cells = [Cell("tune", swept, {**values, "seed": seed}, {}, refusal=why) for seed in seeds]
    return Setting(own, cells, [], {})


def _require_sweepable(config: Config) -> None:
    if config.fleet == "real":
        raise InputError('fleet: a sweep simulates its fleet, so it cannot be "real"')
    if config.dataset == ON_NODES:
        raise InputError(f'dataset: a sweep simulates its nodes, so it cannot be "{ON_NODES}"')
    for key, name in references_in(config.values()).items():
        if name.startswith("__main__:"):
            raise InputError(f"{key}: workers cannot import {name!r}; move it to a module")
