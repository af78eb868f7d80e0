"""Tells measurements from classes, and prepares them for regression."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.config.learning import DataSettings, Kind
from dtfl_flower.config.task_kinds import kind_of
from dtfl_flower.data.census import MAX_TARGETS, Census, pooled_moments
from dtfl_flower.data.preprocessing import checked_labels
from dtfl_flower.data.schema import Target
from dtfl_flower.data.sources.columns import LABEL, Examples
from simulation.tables.errors import DataError
from twins.base.arrays import Floats, Ints

FEW_CLASSES = 20
SLIPS = 0.02
"""A smaller share of fractions among a few whole numbers is taken for mistakes."""
STRATA = 10


def kind_in(found: Examples, settings: DataSettings) -> Kind:
    """Return the kind that the settings name, or else the one that the labelled examples imply."""
    if (kind := kind_of(settings)) != "auto":
        return kind
    is_table = found["x_train"].ndim <= 2
    measured = are_measurements(found["y_train"], found.get(LABEL, ""), is_table)
    return "regression" if measured else "classification"


def are_measurements(labels: NDArray[Any], title: str = "", is_table: bool = True) -> bool:
    if labels.dtype.kind not in "iuf" or not labels.size:
        return False
    if labels.size > len(labels):  # One-hot rows are classes, and get their own advice.
        return not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())
    labels = labels[np.isfinite(labels)].astype(float)
    values, counts = np.unique(labels, return_counts=True)
    if (fractions := values % 1 != 0).any():
        return (~fractions).sum() > FEW_CLASSES or counts[fractions].sum() > SLIPS * len(labels)
    if not (len(values) and is_table) or "class" in title.lower().split("_"):
        return False
    span = values[-1] - values[0] + 1
    if len(labels) >= 3 * len(values) or span <= FEW_CLASSES:
        return len(values) > FEW_CLASSES and _lie_along_a_scale(values, counts)
    # They hardly recur. So do a few examples of many classes, but those spread evenly from 0.
    gap = span / len(values)
    is_even = gap < 4 and values[0] <= 1 + 6 * gap and labels.mean() > values[-1] / 3
    return len(values) > FEW_CLASSES / 4 and not (is_even and len(values) < len(labels))


def _lie_along_a_scale(values: Floats, counts: Ints) -> bool:
    """Neighbouring measurements are about as common as each other. Classes need not be, and if
    they are, they are numbered from 0 or 1."""
    gaps, counts = np.diff(values), counts.astype(np.int64)
    places, rows = (values[-1] - values[0]) / gaps.min() + 1, counts.sum()
    if places > 10 * len(values) and (counts == 1).mean() > 0.1:
        return True
    squares, neighbours = counts @ counts, (counts[1:] * counts[:-1])[gaps == gaps.min()].sum()
    level = rows**2 / places
    if squares - level > rows / 2 and neighbours - level > (squares - level) / 2:  # A hump.
        return True
    is_jagged = squares - neighbours > 4 * rows  # Chance alone gives once as much.
    return not (is_jagged or (values[0] in (0, 1) and gaps.min() == 1))


def with_checked_labels(found: Examples, kind: Kind, place: str = "") -> Examples:
    check = checked_targets if kind == "regression" else checked_labels
    checked = {n: check(found[n], place + n) for n in ("y_train", "y_test") if n in found}
    if len({each.shape[1:] for each in checked.values() if len(each)}) > 1:
        raise DataError(f"{place}y_train and y_test have different numbers of targets")
    return found | checked


def checked_targets(labels: NDArray[Any], source: str) -> Floats:
    """Return them as [example, target]."""
    if labels.dtype.kind not in "biuf" or labels.ndim > 2 or labels[:1].size > MAX_TARGETS:
        raise DataError(
            f"{source} must hold up to {MAX_TARGETS:,} numbers for each example, for regression"
        )
    values = (labels if labels.ndim == 2 else labels[:, None]).astype(float)
    if len(wrong := np.flatnonzero(~(np.abs(values) <= np.finfo(np.float32).max).all(1))):
        raise DataError(f"{source}[{wrong[0]}] is infinite or too large")
    return values


def target_names(label: str, count: int) -> list[str]:
    if count == 1:
        return [label or "y"]
    titles = label.split(", ")
    return titles if len(titles) == count else [f"{label or 'y'}_{n}" for n in range(count)]


def pooled_targets(censuses: Sequence[Census]) -> list[Target]:
    holders = [each.targets for each in censuses if each.targets]
    moments = pooled_moments([list(own.values()) for own in holders])
    return [
        Target(name=name, mean=each.mean, deviation=float(np.sqrt(each.variance)) or 1.0)
        for name, each in zip(holders[0], moments, strict=True)
    ]


def scaled_targets(values: Floats, targets: Sequence[Target]) -> NDArray[np.float32]:
    mean, deviation = np.array([(each.mean, each.deviation) for each in targets]).T
    return ((values.reshape(-1, len(targets)) - mean) / deviation).astype(np.float32)


def strata_of(y: NDArray[Any]) -> Ints:
    """Return what stands for a class in splitting examples: the tenth that the first target lies
    in. Text has only one."""
    if y.ndim == 1:
        return y
    if y.dtype.kind != "f":
        return np.zeros(len(y), np.int64)
    bounds = np.unique(np.quantile(y[:, 0], np.linspace(0, 1, STRATA + 1)[1:-1]))
    return np.unique(np.searchsorted(bounds, y[:, 0]), return_inverse=True)[1].astype(np.int64)
