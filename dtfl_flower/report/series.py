"""Groups runs that differ only in seed, and names each group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from dtfl_flower.config.metrics import Metric
from dtfl_flower.config.schema import DEFAULT_NUM_CLIENTS, DEFAULTS, Values
from dtfl_flower.records.folder import Run
from dtfl_flower.records.outcome import final_metric, final_metrics, metric_of, target_of
from dtfl_flower.report.checks import ALWAYS_MEASURED, MAYBE_MEASURED, check_config_and_summary
from dtfl_flower.report.contents import by_contents
from twins.base.arrays import Floats

REPEAT_KEYS = ("seed", "out-dir", "engine", "tensorboard", "checkpoint-every-s")
BOUND = "oracle"
RESOLVED_DEFAULTS: Values = {
    **DEFAULTS,
    "fleet": "synthetic",
    "uplink": "shared",
    "num-clients": DEFAULT_NUM_CLIENTS,
}
"""The defaults as a run's config.toml spells them."""


@dataclass(frozen=True, eq=False)
class Series:
    label: str
    settings: Values
    runs: tuple[Run, ...]
    """In order of seed."""
    repeats: int = 0
    """How many more runs were copies or exact repeats of these."""

    @property
    def strategy(self) -> str:
        return str(self.settings["strategy"])

    @property
    def metric(self) -> Metric:
        return metric_of(self.runs[0].summary)

    @property
    def target(self) -> float | None:
        return target_of(self.settings)

    @property
    def clock(self) -> str:
        return "wall" if self.settings["fleet"] == "real" else "simulated"

    @property
    def seeds(self) -> list[int]:
        return [_seed(run) for run in self.runs]

    def measured(self, key: str) -> Floats:
        """Return a summary value for each run that has it."""
        return np.array([r.summary[key] for r in self.runs if r.summary[key] is not None], float)

    def finals(self, metric: Metric) -> Floats:
        """Return the final model's `metric` for each run that has it."""
        return _or_worst([final_metrics(run.summary) for run in self.runs], metric.name, metric)

    def on_devices(self, key: str) -> Floats:
        """Return a summary's figure over devices for each run that has it."""
        return _or_worst([run.summary for run in self.runs], key, self.metric)


def _or_worst(figures: Sequence[Mapping[str, Any]], key: str, metric: Metric) -> Floats:
    """To leave out the runs that diverged would flatter a series."""
    values = [each[key] for each in figures if key in each]
    return np.array([metric.worst if value is None else value for value in values], float)


def group_runs(runs: Sequence[Run]) -> list[Series]:
    """Return the series in order of strategy, then settings; the bound comes last."""
    groups: dict[str, tuple[Values, list[Run]]] = {}
    for run in runs:
        check_config_and_summary(run)
    # A run from before a key existed behaved as the key's default does.
    configs = by_contents(runs, [{**RESOLVED_DEFAULTS, **run.config} for run in runs])
    for run, values in zip(runs, configs, strict=True):
        settings = {key: value for key, value in values.items() if key not in REPEAT_KEYS}
        identity = repr(sorted((key, setting_text(value)) for key, value in settings.items()))
        identity += repr(metric_of(run.summary))
        groups.setdefault(identity, (settings, []))[1].append(run)
    series = []
    for settings, members in sorted(groups.values(), key=lambda group: _order(group[0])):
        siblings = [s for s, _ in groups.values() if s["strategy"] == settings["strategy"]]
        distinct = sorted({_outcome(run): run for run in members[::-1]}.values(), key=_seed)
        repeats = len(members) - len(distinct)
        series.append(Series(_label(settings, siblings), settings, tuple(distinct), repeats))
    return series


def setting_text(value: Any) -> str:
    if value is None:
        return "unset"
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def short_setting(key: str, settings: Values, among: Sequence[Values]) -> str:
    """Spell a value, with a path cut to its file's name unless another has that name too."""

    def cut(text: str) -> str:
        return (PurePath(text).name or text) if PurePath(text).is_absolute() else text

    texts, own = {setting_text(each.get(key)) for each in among}, setting_text(settings.get(key))
    return cut(own) if len(set(map(cut, texts))) == len(texts) else own


def is_default(key: str, settings: Values) -> bool:
    return setting_text(settings.get(key)) == setting_text(RESOLVED_DEFAULTS.get(key))


def _seed(run: Run) -> int:
    return int({**DEFAULTS, **run.config}["seed"])


def _outcome(run: Run) -> tuple[Any, ...]:
    figures = (run.summary[key] for key in ALWAYS_MEASURED + MAYBE_MEASURED)
    return _seed(run), final_metric(run.summary), *figures


def _order(settings: Values) -> tuple[Any, ...]:
    changed = [
        (key, value if isinstance(value, int | float) else 0, str(value))
        for key, value in settings.items()
        if not is_default(key, settings) and key != "strategy"
    ]
    return settings["strategy"] == BOUND, settings["strategy"], len(changed), changed


def _label(settings: Values, siblings: list[Values]) -> str:
    keys = _telling_keys(siblings)
    if len(keys) > 1:  # In an ablation, each series then names only what it changes.
        keys = [key for key in keys if not is_default(key, settings)]
    name = f"{BOUND} (bound)" if settings["strategy"] == BOUND else settings["strategy"]
    return ", ".join([name, *(f"{key}={short_setting(key, settings, siblings)}" for key in keys)])


def _telling_keys(siblings: list[Values]) -> list[str]:
    """Pick keys greedily until they tell all the settings apart."""

    def kinds(keys: list[str]) -> int:
        return len({tuple(setting_text(each.get(key)) for key in keys) for each in siblings})

    every_key = dict.fromkeys(key for each in siblings for key in each)
    varying = [key for key in every_key if kinds([key]) > 1]
    chosen: list[str] = []
    while kinds(chosen) < kinds(varying):
        chosen.append(max(varying, key=lambda key: kinds([*chosen, key])))
    return [key for key in varying if key in chosen]
