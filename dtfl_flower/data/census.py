"""The counts and sums of some examples, from which their holders agree on a schema."""

from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from dtfl_flower.data.preprocessing import PixelMax

MAX_CATEGORIES = 256
MAX_CHARACTERS = 4096
MAX_TARGETS = 10_000

Count = Annotated[int, Field(ge=0, le=2**53)]
Label = bool | int | str


class Moment(NamedTuple):
    count: Count  # type: ignore[assignment]
    mean: Annotated[float, Field(ge=-1e39, le=1e39)]
    variance: Annotated[float, Field(ge=0, le=1e79)]


class Tally(NamedTuple):
    """How often the cells of a column of text or whole numbers recur. It quotes none."""

    cells: Count
    distinct: Count
    once: Count
    twice: Count
    """How many of the distinct values occur that often."""
    in_order: bool = False
    by_chance: Annotated[float, Field(ge=0, le=2**53)] = 0.0
    """The repeats to expect of measurements that lie so close together."""


class Stated(BaseModel):
    """What comes from a node or a file, and is checked on the way in."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class ColumnCensus(Stated):
    """A column of `yes` and `no`, or of a few whole numbers, has both numbers and categories."""

    identifier: bool = False
    """By its title. Nothing else is then said of it."""
    kept: bool = False
    """The user has named it as an input."""
    kind: Literal["empty", "numbers", "flags", "text"] = "empty"
    tally: Tally | None = None
    numbers: Moment | None = None
    categories: dict[str, Count] | None = Field(None, max_length=MAX_CATEGORIES)
    """Neither is given of what its holder alone would take for an identifier."""
    missing: Count = 0
    fault: str = ""
    """Why its numbers cannot be read."""


class TextCensus(Stated):
    column: str
    usual_length: Count
    """To which a batch is typically padded."""
    cut: Count = 0
    """How many rows are longer than an example may be."""
    characters: dict[Annotated[str, Field(min_length=1, max_length=1)], Count] = Field(
        {}, max_length=MAX_CHARACTERS
    )
    """How many rows have each, unless the model has a tokeniser of its own."""


class Census(Stated):
    examples: Count
    unlabelled: Count = 0
    classes: list[Label] = []
    targets: dict[str, Moment] = Field({}, max_length=MAX_TARGETS)
    """In place of classes, where the labels are measurements."""
    text: TextCensus | None = None
    label: str = ""
    """The label's column, if it has one."""
    numbered: Count = 0
    """How many columns its file has, if that has no header."""
    columns: dict[str, ColumnCensus] = {}
    shape: tuple[Annotated[int, Field(ge=1, le=2**31)], ...] = Field((), max_length=3)
    """Of one example, where there are no named columns."""
    pixel_max: PixelMax = 0
    channels: list[Moment] = []
    features: list[Moment] = []
    """Along the last axis, of examples that may be sequences rather than grey images."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if bool(self.columns) + bool(self.shape) + bool(self.text) != 1:
            raise ValueError("it needs one of columns, a shape and text")
        first, last = (self.shape[0], self.shape[-1]) if self.shape else (0, 0)
        if len(self.channels) != first or len(self.features) not in (0, last):
            raise ValueError("its sums do not fit its shape")
        return self


def pooled_moments(moments: list[list[Moment]]) -> list[Moment]:
    """Return, for each channel, the moments of all holders' values together."""
    count, mean, variance = np.array(moments, float).transpose(2, 0, 1)
    share = count / np.maximum(count.sum(0), 1)
    # Measuring from one holder's mean keeps a constant's variance at zero.
    origin = np.take_along_axis(mean, count.argmax(0)[None], 0)[0]
    centre = origin + (share * (mean - origin)).sum(0)
    spread = (share * (variance + (mean - centre) ** 2)).sum(0)
    return list(map(Moment, count.sum(0).astype(int).tolist(), centre.tolist(), spread.tolist()))
