"""The counts and sums of some examples, from which their holders agree on a schema."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from dtfl_flower.data.preprocessing import moments_of
from simulation.tables.errors import DataError

if TYPE_CHECKING:
    from dtfl_flower.data.table import Table

MAX_CATEGORIES = 256

Count = Annotated[int, Field(ge=0, le=2**53)]
Label = bool | int | str


class Moment(NamedTuple):
    count: Count  # type: ignore[assignment]
    mean: Annotated[float, Field(ge=-1e39, le=1e39)]
    variance: Annotated[float, Field(ge=0, le=1e79)]


class Stated(BaseModel):
    """What comes from a node or a file, and is checked on the way in."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class ColumnCensus(Stated):
    """A column of `yes` and `no` has both numbers and categories, and an empty one neither."""

    identifier: bool = False
    """Nothing else is then said of it."""
    numbers: Moment | None = None
    categories: dict[str, Count] | None = Field(None, max_length=MAX_CATEGORIES)
    missing: Count = 0
    fault: str = ""
    """Why its numbers cannot be read."""

    @property
    def is_text(self) -> bool:
        return self.numbers is None and self.categories is not None

    @property
    def is_numbers(self) -> bool:
        return self.categories is None and bool(self.numbers or self.fault)


class Census(Stated):
    examples: Count
    unlabelled: Count = 0
    classes: list[Label] = []
    label: str = ""
    """The label's column, if it has one."""
    columns: dict[str, ColumnCensus] = {}
    shape: tuple[Annotated[int, Field(ge=1, le=2**31)], ...] = Field((), max_length=3)
    """Of one example, where there are no named columns."""
    channels: list[Moment] = []
    features: list[Moment] = []
    """Along the last axis, of examples that may be sequences rather than grey images."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if bool(self.columns) == bool(self.shape):
            raise ValueError("it needs either columns or a shape")
        first, last = (self.shape[0], self.shape[-1]) if self.shape else (0, 0)
        if len(self.channels) != first or len(self.features) not in (0, last):
            raise ValueError("its sums do not fit its shape")
        return self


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
        channels=_moments(inputs, fewest_values),
        features=[] if by_feature is None else _moments(by_feature, fewest_rows * inputs.shape[-2]),
    )


def _moments(inputs: NDArray[Any], fewest: int) -> list[Moment]:
    found = zip(*(each.tolist() for each in moments_of(inputs)), strict=True)
    return [Moment(*each) if each[0] >= fewest else Moment(0, 0, 0) for each in found]


def _columns(table: "Table", kept: Collection[str], fewest_rows: int) -> dict[str, ColumnCensus]:
    from dtfl_flower.data.identifiers import is_identifier

    said: dict[str, dict[str, Any]] = {name: {} for name in table.columns}
    numbers = {}
    for name, cells in table.columns.items():
        if name not in kept and is_identifier(cells):
            said[name]["identifier"] = True
            continue
        if cells.is_text or cells.is_flag:
            said[name]["categories"] = _commonest(table, name, fewest_rows)
        if cells.is_text:
            continue
        try:
            said[name]["missing"] = int(np.isnan(cells.numbers).sum())
        except DataError as error:
            said[name]["fault"] = error.cause
            continue
        if said[name]["missing"] < len(cells.numbers):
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
