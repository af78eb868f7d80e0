"""Makes one schema of the censuses of all who hold data. A central data set is one such holder."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from dtfl_flower.config.learning import TaskSettings
from dtfl_flower.config.task_kinds import kind_of, reads_text
from dtfl_flower.data.census import (
    MAX_CATEGORIES,
    Census,
    ColumnCensus,
    Label,
    Moment,
    pooled_moments,
)
from dtfl_flower.data.identifiers import distinct_values, identifies
from dtfl_flower.data.model_inputs import looks_inputs_up, takes_sequences
from dtfl_flower.data.preprocessing import PixelMax
from dtfl_flower.data.scales import channel_moments
from dtfl_flower.data.schema import (
    Schema,
    declared_classes,
    fits_shape,
    has_digits,
    input_misfit,
    label_key,
    widths_of,
)
from dtfl_flower.data.sources.columns import listed
from dtfl_flower.data.targets import pooled_targets
from dtfl_flower.data.text import agreed_text, example_length
from twins.base.errors import InputError

Columns = dict[str, list[str] | None]
Choice = TypeVar("Choice", bound=Hashable)
UNSCALED = Moment(1, 0.0, 1.0)
SLOTS_PER_VALUE, MAX_SLOTS, MAX_SLOT_VALUES = 32, 1024, 2**26
"""Few values then share a slot, and the slots of all rows together take at most 256 MiB."""
SLOT = Moment(1, 0.0, 1 / SLOTS_PER_VALUE)
"""Unscaled, they would learn slowly, as a layer's first weights shrink with its inputs' number."""
UNSAID_SHARE = 0.05


def agree(censuses: Mapping[str, Census], task: TaskSettings, model: str, source: str) -> Schema:
    """The majority decides on the form of the data, and only those that fit it are pooled."""
    # In order of name, so that nothing depends on who answered first.
    named = {name: censuses[name] for name in sorted(censuses)}
    voters = [each for each in named.values() if bool(each.text) == reads_text(task, model)]
    if not voters:
        raise InputError(f"{source}: no node's census is of the inputs that {model} takes")
    voters = _alike(voters, task)
    labels = [each.label for each in voters if each.label] or [""]
    label = _favourite(labels, voters, lambda each, choice: each.label == choice)
    voters = [each for each in voters if each.label in ("", label)]
    if writers := [each for each in voters if each.text]:
        titles = {id(each): each.text.column for each in writers if each.text}
        title = _favourite(titles.values(), writers, lambda each, own: titles[id(each)] == own)
        writers = [each for each in writers if titles[id(each)] == title]
        length, meaning = example_length(task, model), _outputs(writers, task, source)
        text = agreed_text(writers, model, length)
        return Schema(input_shape=(length,), label=label, text=text, ids=True, **meaning)
    shape, (draft, identifiers) = _shape(voters, task), _columns(voters, source)
    fitting = [each for each in voters if not input_misfit(draft, shape, each)]
    if not fitting and len(named) > 1:
        causes = (f"{name}: {input_misfit(draft, shape, each)}" for name, each in named.items())
        raise InputError(
            f"{source}: no node fits what most of them hold. {'; '.join(list(causes)[:5])}. "
            "Mend the files, or set input-columns"
        )
    fitting = fitting or voters  # A lone holder's fault is named, with its cell, on encoding.
    meaning = _outputs(fitting, task, source)
    outputs = sum(map(len, meaning.values()))
    columns, hashed, moments = _pooled_columns(draft, fitting)
    pixel_max: PixelMax = 0
    if draft:
        shape = (sum(widths_of(columns, hashed).values()),)
    elif all(each.features for each in fitting) and takes_sequences(model, shape[1:], outputs):
        shape, moments = shape[1:], pooled_moments([each.features for each in fitting])
    else:
        pixel_max = _pixel_max(fitting)
        moments = pooled_moments([channel_moments(each, shape[0], pixel_max) for each in fitting])
    if task.shape and not fits_shape(task.shape, shape):
        raise InputError(f"input-shape is {task.shape}, but {source} gives examples of {shape}")
    if not shape[0]:
        raise InputError(f"{source}: no text in {listed(draft)} recurs, so there are no inputs")
    ids = looks_inputs_up(model, shape, outputs)
    deviation = [float(np.sqrt(each.variance)) or 1.0 for each in moments]
    return Schema(
        input_shape=shape,
        **meaning,
        columns=columns,
        hashed=hashed,
        label=label,
        numbered=fitting[0].numbered,
        identifiers=identifiers,
        pixel_max=0 if ids else pixel_max,
        mean=[] if ids else [each.mean for each in moments],
        deviation=deviation if task.standardise and not ids else [],
        white=1 if task.standardise or ids else pixel_max or 1,
        ids=ids,
    )


def _outputs(fitting: list[Census], task: TaskSettings, source: str) -> dict[str, Any]:
    """Return the schema's classes or targets. Each holder has judged its own labels."""
    if task.classes:
        return {"classes": declared_classes(task)}
    if kind_of(task) == "next-token":
        return {}
    counts = sorted((len(each.targets) for each in fitting), reverse=True)
    count = _favourite(counts, fitting, lambda each, choice: len(each.targets) == choice)
    alike = [each for each in fitting if len(each.targets) == count]
    return {"targets": pooled_targets(alike)} if count else {"classes": _classes(alike, source)}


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
        return bool(census.columns), not (task.classes or census.targets) and all(words)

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


def _pixel_max(fitting: list[Census]) -> PixelMax:
    ranges: list[PixelMax] = [each.pixel_max for each in fitting]
    return _favourite(ranges, fitting, lambda each, choice: each.pixel_max == choice)


def _columns(voters: list[Census], source: str) -> tuple[Columns, list[str]]:
    """Return the columns that most hold as inputs, and the identifiers.

    Those of text have only the categories of their holders as text.
    """
    held: dict[str, list[ColumnCensus]] = {}
    for census in voters:
        for name, own in census.columns.items():
            held.setdefault(name, []).append(own)
    columns: Columns = {}
    identifiers = [name for name, owns in held.items() if identifies(owns)]
    for name, owns in held.items():
        filled = any(own.kind != "empty" for own in owns)
        if filled and name not in identifiers and 2 * len(owns) > len(voters):
            columns[name] = _words(owns)
    if held and not columns:
        raise InputError(
            f"{source}: has no inputs, as {listed(held)} are identifiers, free text, empty or "
            "not shared; to use one, name it in input-columns"
        )
    return columns, identifiers


def _words(owns: list[ColumnCensus]) -> list[str] | None:
    """Return None for numbers. `1` and `2` are categories if another holder has `3a`."""
    texts, numbers = ([own for own in owns if own.kind == kind] for kind in ("text", "numbers"))
    words = sorted({word for own in texts for word in own.categories or ()})
    are_codes = has_digits(words) and all(own.categories is not None for own in numbers)
    return words if len(texts) > len(numbers) or are_codes else None


def _pooled_columns(
    draft: Columns, fitting: list[Census]
) -> tuple[Columns, dict[str, int], list[Moment]]:
    columns: Columns = {}
    hashed: dict[str, int] = {}
    moments: list[Moment] = []
    for name, categories in draft.items():
        owns = [each.columns[name] for each in fitting]
        if categories is None:
            columns[name] = None
            moments += pooled_moments([[own.numbers or Moment(0, 0, 0)] for own in owns])
            continue
        counts = sum((Counter(own.categories) for own in owns), Counter[str]())
        kept = sorted(word for word, _ in counts.most_common(MAX_CATEGORIES))
        if slots := _slots(owns, len(kept)):
            hashed[name] = slots
        if kept or slots:
            columns[name] = kept
            moments += [UNSCALED] * len(kept)  # A rare category would otherwise be huge.
            moments += [SLOT] * slots
    return columns, hashed, moments


def _slots(owns: list[ColumnCensus], named: int) -> int:
    """Return how many inputs to give the values that recur, but too seldom on any node to leave."""
    tallies = [own.tally for own in owns if own.tally]
    cells, unnamed = sum(each.cells for each in tallies), round(distinct_values(tallies)) - named
    unsaid = sum(
        own.tally.cells if own.categories is None else own.tally.once + 2 * own.tally.twice
        for own in owns
        if own.tally
    )
    if len(owns) == 1 or named == MAX_CATEGORIES or unsaid <= UNSAID_SHARE * cells:
        return 0
    return max(0, min(SLOTS_PER_VALUE * unnamed, MAX_SLOTS, MAX_SLOT_VALUES // cells))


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
