"""Takes the census of an array or a table."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.config.learning import DataSettings, Kind
from dtfl_flower.config.task_kinds import reads_text
from dtfl_flower.data.census import MAX_CATEGORIES, Census, ColumnCensus, Moment
from dtfl_flower.data.identifiers import has_identifying_title, identifies, tally_of
from dtfl_flower.data.preprocessing import moments_of, pixel_max_of
from dtfl_flower.data.sources.columns import Examples, label_source
from dtfl_flower.data.targets import target_names
from dtfl_flower.data.text import example_length, text_census
from simulation.tables.errors import DataError

if TYPE_CHECKING:
    from dtfl_flower.data.table import Table


def examples_census(
    found: Examples,
    kind: Kind,
    classes: list[Any],
    settings: DataSettings,
    model: str,
    kept: Collection[str],
    sequences: bool,
    fewest_rows: int = 1,
) -> Census:
    """Return the census of the training examples' inputs and of their labels."""
    inputs, said = found["x_train"], label_source(found)
    if kind == "regression":
        moments = _moments(found["y_train"], fewest_rows)
        said["targets"] = dict(zip(target_names(said["label"], len(moments)), moments, strict=True))
    if reads_text(settings, model):
        text = text_census(inputs, model, example_length(settings, model), fewest_rows)
        return Census(examples=len(inputs), classes=classes, text=text, **said)
    census = take_census(inputs, classes, kept=kept, sequences=sequences, fewest_rows=fewest_rows)
    return census.model_copy(update=said)


def take_census(
    inputs: "NDArray[Any] | Table",
    classes: list[Any],
    *,
    kept: Collection[str] = (),
    sequences: bool = False,
    fewest_rows: int = 1,
) -> Census:
    """Nothing is said that rests on under `fewest_rows`. The `kept` columns are no identifiers."""
    if not isinstance(inputs, np.ndarray):
        columns = _columns(inputs, kept, fewest_rows)
        return Census(examples=len(inputs), classes=classes, columns=columns)
    fewest_values = fewest_rows * inputs[0, 0].size
    by_feature = inputs.reshape(-1, inputs.shape[-1]) if sequences else None
    return Census(
        examples=len(inputs),
        classes=classes,
        shape=inputs.shape[1:],
        pixel_max=pixel_max_of(inputs),
        channels=_moments(inputs, fewest_values),
        features=[] if by_feature is None else _moments(by_feature, fewest_rows * inputs.shape[-2]),
    )


def _moments(inputs: NDArray[Any], fewest: int) -> list[Moment]:
    found = zip(*(each.tolist() for each in moments_of(inputs)), strict=True)
    return [Moment(*each) if each[0] >= fewest else Moment(0, 0, 0) for each in found]


def _columns(table: "Table", kept: Collection[str], fewest_rows: int) -> dict[str, ColumnCensus]:
    from dtfl_flower.data.table import FEW_VALUES

    said: dict[str, dict[str, Any]] = {name: {"kept": name in kept} for name in table.columns}
    numbers = {}
    for name, cells in table.columns.items():
        own = said[name]
        if name not in kept and has_identifying_title(cells):
            own["identifier"] = True
            continue
        own["kind"] = "text" if cells.is_text else "flags" if cells.is_flag else "numbers"
        try:
            own["missing"] = 0 if cells.is_text else int(np.isnan(cells.numbers).sum())
        except DataError as error:
            own["fault"] = error.cause
            continue
        if not cells.is_text and own["missing"] == len(cells.numbers):
            own["kind"] = "empty"
            continue
        own["tally"] = tally = tally_of(cells, fewest_rows)
        if identifies([ColumnCensus(**own)]):
            continue
        if own["kind"] != "numbers" or (tally and tally.distinct <= FEW_VALUES):
            own["categories"] = _commonest(table, name, fewest_rows)
        if not cells.is_text:
            numbers[name] = table.numbers(name)
    if numbers:
        moments = _moments(np.column_stack(list(numbers.values())), fewest_rows)
        for name, moment in zip(numbers, moments, strict=True):
            said[name]["numbers"] = moment
    return {name: ColumnCensus(**fields) for name, fields in said.items()}


def _commonest(table: "Table", name: str, fewest_rows: int) -> dict[str, int]:
    words, codes = table.categories(name)
    counts = zip(words, np.bincount(codes, minlength=len(words)).tolist(), strict=True)
    usable = (c for c in counts if c[0] and c[1] >= fewest_rows)
    return dict(sorted(usable, key=lambda each: (-each[1], each[0]))[:MAX_CATEGORIES])
