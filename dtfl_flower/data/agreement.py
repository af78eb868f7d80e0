"""Makes one schema of the censuses of all who hold data. A central data set is one such holder."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from dtfl_flower.config.learning import TaskSettings
from dtfl_flower.data.census import MAX_CATEGORIES, Census, ColumnCensus, Label, Moment
from dtfl_flower.data.model_inputs import looks_inputs_up, takes_sequences
from dtfl_flower.data.schema import (
    Schema,
    declared_classes,
    fits_shape,
    input_misfit,
    label_key,
    width_of,
)
from dtfl_flower.data.sources.columns import listed
from twins.base.errors import InputError

Columns = dict[str, list[str] | None]
Choice = TypeVar("Choice", bound=Hashable)
UNSCALED = Moment(1, 0.0, 1.0)


def agree(censuses: Mapping[str, Census], task: TaskSettings, model: str, source: str) -> Schema:
    """The majority decides on the form of the data, and only those that fit it are pooled."""
    # In order of name, so that nothing depends on who answered first.
    named = {name: censuses[name] for name in sorted(censuses)}
    voters = _alike(list(named.values()), task)
    shape, draft = _shape(voters, task), _columns(voters, source)
    fitting = [each for each in voters if not input_misfit(draft, shape, each)]
    if not fitting and len(named) > 1:
        causes = (f"{name}: {input_misfit(draft, shape, each)}" for name, each in named.items())
        raise InputError(
            f"{source}: no node fits what most of them hold. {'; '.join(list(causes)[:5])}. "
            "Mend the files, or set input-columns"
        )
    fitting = fitting or voters  # A lone holder's fault is named, with its cell, on encoding.
    classes = declared_classes(task) if task.classes else _classes(fitting, source)
    columns, moments = _pooled_columns(draft, fitting)
    if draft:
        shape = (width_of(columns),)
    elif all(each.features for each in fitting) and takes_sequences(model, shape[1:], len(classes)):
        shape, moments = shape[1:], _pooled([each.features for each in fitting])
    else:
        moments = _pooled([each.channels * (shape[0] // each.shape[0]) for each in fitting])
    if task.shape and not fits_shape(task.shape, shape):
        raise InputError(f"input-shape is {task.shape}, but {source} gives examples of {shape}")
    if not shape[0]:
        raise InputError(f"{source}: no text in {listed(draft)} recurs, so there are no inputs")
    ids = looks_inputs_up(model, shape, len(classes))
    deviation = [float(np.sqrt(each.variance)) or 1.0 for each in moments]
    flagged = (name for each in fitting for name, own in each.columns.items() if own.identifier)
    return Schema(
        input_shape=shape,
        classes=classes,
        columns=columns,
        identifiers=[name for name in dict.fromkeys(flagged) if name not in columns],
        mean=[] if ids else [each.mean for each in moments],
        deviation=deviation if task.standardise and not ids else [],
        ids=ids,
    )


def _favourite(
    choices: Iterable[Choice], voters: Sequence[Census], fits: Callable[[Census, Choice], bool]
) -> Choice:
    """Return the choice that fits the most nodes, or at a tie the most examples."""

    def support(choice: Choice) -> tuple[int, int]:
        sizes = [each.examples for each in voters if fits(each, choice)]
        return len(sizes), sum(sizes)

    return max(dict.fromkeys(choices), key=support)


def _alike(voters: list[Census], task: TaskSettings) -> list[Census]:
    """Return those that share the commonest kinds of inputs and of labels."""

    def kind(census: Census) -> tuple[bool, bool]:
        words = (not label_key(each).removeprefix("-").isdecimal() for each in census.classes)
        return bool(census.columns), not task.classes and all(words)

    if task.shape:
        flat = len(task.shape) == 1
        shaped = [v for v in voters if (flat if v.columns else fits_shape(v.shape, task.shape))]
        voters = shaped or voters
    usual = _favourite(map(kind, voters), voters, lambda each, choice: kind(each) == choice)
    return [each for each in voters if kind(each) == usual]


def _shape(voters: list[Census], task: TaskSettings) -> tuple[int, ...]:
    shapes = [each.shape for each in voters]
    if task.shape and all(fits_shape(shape, task.shape) for shape in shapes):
        return task.shape
    return _favourite(shapes, voters, lambda each, shape: fits_shape(each.shape, shape))


def _columns(voters: list[Census], source: str) -> Columns:
    """Return the columns that most hold as inputs; those of text have no categories yet."""
    held: dict[str, list[ColumnCensus]] = {}
    for census in voters:
        for name, own in census.columns.items():
            held.setdefault(name, []).append(own)
    columns: Columns = {}
    for name, owns in held.items():
        inputs = [own for own in owns if not own.identifier]
        filled = any(own.numbers or own.fault or own.is_text for own in inputs)
        if filled and 2 * len(inputs) > len(voters):
            is_text = sum(own.is_text for own in inputs) > sum(own.is_numbers for own in inputs)
            columns[name] = [] if is_text else None
    if held and not columns:
        raise InputError(
            f"{source}: has no inputs, as {listed(held)} are identifiers, free text, empty or "
            "not shared; to use one, name it in input-columns"
        )
    return columns


def _pooled_columns(draft: Columns, fitting: list[Census]) -> tuple[Columns, list[Moment]]:
    columns: Columns = {}
    moments: list[Moment] = []
    for name, categories in draft.items():
        owns = [each.columns[name] for each in fitting]
        if categories is None:
            columns[name] = None
            moments += _pooled([[own.numbers or Moment(0, 0, 0)] for own in owns])
        elif counts := sum((Counter(own.categories) for own in owns), Counter[str]()):
            columns[name] = kept = sorted(word for word, _ in counts.most_common(MAX_CATEGORIES))
            moments += [UNSCALED] * len(kept)  # A rare category would otherwise be huge.
    return columns, moments


def _pooled(moments: list[list[Moment]]) -> list[Moment]:
    """Return, for each channel, the moments of all holders' values together."""
    count, mean, variance = np.array(moments, float).transpose(2, 0, 1)
    share = count / np.maximum(count.sum(0), 1)
    # Measuring from one holder's mean keeps a constant's variance at zero.
    origin = np.take_along_axis(mean, count.argmax(0)[None], 0)[0]
    centre = origin + (share * (mean - origin)).sum(0)
    spread = (share * (variance + (mean - centre) ** 2)).sum(0)
    return list(map(Moment, count.sum(0).astype(int).tolist(), centre.tolist(), spread.tolist()))


def _classes(fitting: list[Census], source: str) -> list[Label]:
    # One holder's own spellings stay apart, as its reader has judged them already.
    classes = list(fitting[0].classes)
    known = set(map(label_key, classes))
    for label in (label for each in fitting[1:] for label in each.classes):
        if label_key(label) not in known:
            known.add(label_key(label))
            classes.append(label)
    if len(classes) < 2:
        raise InputError(f"{source}: needs at least two classes; to add absent ones, set classes")
    if len(fitting) == 1:
        return classes
    return sorted(classes, key=lambda label: (isinstance(label, str), label))
