"""What a run's examples mean: their columns, categories, scale and classes."""

import hashlib
import unicodedata
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt, model_serializer, model_validator

from dtfl_flower.config.learning import Kind, TaskSettings
from dtfl_flower.data.census import Census, Label, Stated
from dtfl_flower.data.preprocessing import (
    Inputs,
    PixelMax,
    Scaling,
    checked_inputs,
    pixel_gain,
    pixel_max_of,
    require_room,
)
from dtfl_flower.data.sources.columns import listed
from simulation.tables.errors import DataError
from twins.base.arrays import Ints

if TYPE_CHECKING:
    from dtfl_flower.data.table import Table

COLOURS = 3


class Target(Stated):
    """What regression predicts. The model learns it less `mean`, and divided by `deviation`."""

    name: str
    mean: float
    deviation: PositiveFloat


class TextFormat(Stated):
    column: str
    characters: str = ""
    """In the order of their ids. There are none if the model has a tokeniser of its own."""
    vocabulary: PositiveInt
    usual_length: PositiveInt
    """To which a batch is typically padded."""


class Schema(Stated):
    input_shape: tuple[PositiveInt, ...] = Field(min_length=1, max_length=3)
    """Of one example, as the model takes it."""
    classes: list[Label] = Field(default_factory=list)
    targets: list[Target] = Field(default_factory=list)
    """With neither classes nor targets, the model predicts the text's next token."""
    text: TextFormat | None = None
    columns: dict[str, list[str] | None] = Field(default_factory=dict)
    """A table's inputs in order. A text column has its categories, each of which is one input."""
    hashed: dict[str, PositiveInt] = Field(default_factory=dict)
    """How many more inputs a text column has, among which its other values go by a checksum."""
    label: str = ""
    """The label's column, if it has one."""
    numbered: int = 0
    """How many columns the file had, if it had no header."""
    identifiers: list[str] = Field(default_factory=list)
    """The columns that were left out as such."""
    mean: list[float] = Field(default_factory=list)
    """Of each channel or feature. It also takes the place of a table's missing numbers."""
    deviation: list[PositiveFloat] = Field(default_factory=list)
    """Without it, inputs are only divided by `white`."""
    white: PositiveFloat = 1.0
    pixel_max: PixelMax = 0
    """If images run up to 1 or up to 255, those of the other range are brought to it."""
    ids: bool = False
    """The model looks its inputs up, so they are not scaled."""
    is_agreed: bool = True
    """Otherwise it is a run of version 0.1.0, and rests on the config alone: a table's columns go
    by their order, and `uint8` images are divided by 255."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        shape = self.input_shape
        length = shape[-1] if len(shape) == 2 else shape[0]
        if len(self.mean) not in (0, length) or len(self.deviation) not in (0, len(self.mean)):
            raise ValueError("mean and deviation do not fit input_shape")
        if self.columns and shape != (sum(self.widths.values()),):
            raise ValueError("the columns do not fit input_shape")
        if len(self.classes) == 1 or not (self.classes or self.targets or self.text):
            raise ValueError("it needs two classes, a target or text")
        return self

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """A classifier's schema is stored and checksummed as it was before there were others."""
        return {k: v for k, v in dump(self).items() if v or k not in ("targets", "text")}

    @property
    def kind(self) -> Kind:
        return "classification" if self.classes else "regression" if self.targets else "next-token"

    @property
    def outputs(self) -> int:
        """How many numbers the model gives for an example."""
        return len(self.classes or self.targets) or self.vocabulary

    @property
    def vocabulary(self) -> int:
        return self.text.vocabulary if self.text else 0

    @property
    def widths(self) -> dict[str, int]:
        return widths_of(self.columns, self.hashed)

    def misfit(self, census: Census) -> str:
        """Say why the examples of this census cannot be used, if they cannot."""
        if self.label and census.label not in ("", self.label):
            return f"its label is the column {census.label}, but the run's is {self.label}"
        if bool(self.text) != bool(census.text):
            return "it and the run differ in whether they read text"
        if self.text and census.text and census.text.column != self.text.column:
            return (
                f"its text is the column {census.text.column}, but the run's is {self.text.column}"
            )
        if cause := "" if self.text else input_misfit(self.columns, self.input_shape, census):
            return cause
        if self.targets:
            return target_misfit(len(self.targets), census)
        if census.targets:
            return f"{label_place(census.label)} looks like measurements, but the run has classes"
        numbers = zip(census.classes, class_numbers(census.classes, self.classes), strict=True)
        if unknown := [str(label) for label, number in numbers if number < 0]:
            return (
                f"{label_place(census.label)} has {listed(unknown)}, but the run's classes are "
                f"{listed(list(map(str, self.classes)))}"
            )
        return ""

    def encoded(self, examples: "NDArray[Any] | Table", source: str) -> NDArray[Any]:
        """Return a batch in the model's shape, still unscaled and with its gaps."""
        if not isinstance(examples, np.ndarray):
            examples = self._matrix(examples, source)
        inputs = examples
        if examples.ndim and examples.size:
            inputs = checked_inputs(examples, source, gaps=bool(self.mean))
        if examples.shape[1:] == self.input_shape:
            inputs = examples
        if not (examples.size and fits_shape(inputs.shape[1:], self.input_shape)):
            raise DataError(
                f"{source}: has shape {examples.shape}, but must be a batch of examples of shape "
                f"{self.input_shape}; write a single one as [example]"
            )
        if len(self.input_shape) == 2:
            return inputs.reshape(-1, *self.input_shape)
        if not (self.is_agreed or self.ids) and inputs.dtype == np.uint8 and inputs.ndim == 4:
            inputs = inputs / np.float32(255)
        elif self.pixel_max and (gain := pixel_gain(pixel_max_of(inputs), self.pixel_max)) != 1:
            inputs = np.multiply(inputs, gain, dtype=np.float32)
        return np.broadcast_to(inputs, (len(inputs), *self.input_shape))

    def filled(self, inputs: NDArray[Any]) -> NDArray[Any]:
        if inputs.ndim == 2 and inputs.dtype.kind == "f" and (gaps := np.isnan(inputs)).any():
            return np.where(gaps, self.mean, inputs)
        return inputs

    def scaled(self, inputs: NDArray[Any]) -> Inputs:
        if not self.deviation:
            return Scaling(0.0, self.white)(inputs)
        shape = (-1, 1, 1) if len(self.input_shape) == 3 else (-1,)
        return Scaling(np.reshape(self.mean, shape), np.reshape(self.deviation, shape))(inputs)

    def named(self, table: "Table", source: str) -> "Table":
        """Return a table that has all the columns. If its own are only numbered, go by order."""
        if table.is_numbered and len(table.columns) == len(self.columns):
            return table.renamed(list(self.columns))
        if table.is_numbered and len(table.columns) == self.numbered - 1:  # It lacks the label.
            table = table.renamed([str(n) for n in range(self.numbered) if str(n) != self.label])
        if absent := [name for name in self.columns if name not in table.columns]:
            raise DataError(f"{source}: {_lacks(absent)}", _lacks(absent))
        return table

    def _matrix(self, table: "Table", source: str) -> NDArray[Any]:
        table, columns = self.named(table, source), self.columns or dict.fromkeys(table.columns)
        require_room(len(table) * sum(widths_of(columns, self.hashed).values()), source)
        parts = []
        for name, categories in columns.items():
            if categories is None:
                parts.append(table.numbers(name))
            else:
                words, codes = table.categories(name)
                places = {word: place for place, word in enumerate(categories)}
                if slots := self.hashed.get(name, 0):
                    places = {w: len(places) + _checksum(w) % slots for w in words if w} | places
                found = np.array([places.get(word, -1) for word in words], np.int64)
                parts.append(found[codes, None] == np.arange(len(categories) + slots))
        return np.column_stack(parts)


def _checksum(word: str) -> int:
    return int.from_bytes(hashlib.sha256(word.encode()).digest()[:8])


def widths_of(columns: dict[str, list[str] | None], hashed: dict[str, int]) -> dict[str, int]:
    return {n: 1 if own is None else len(own) + hashed.get(n, 0) for n, own in columns.items()}


def has_digits(categories: list[str]) -> bool:
    """Say whether a holder of plain numbers may well mean these categories."""
    return any(map(str.isdecimal, "".join(categories)))


def fits_shape(own: Sequence[int], wanted: Sequence[int]) -> bool:
    """A grey image can also be a sequence, or a colour image."""
    own, wanted = tuple(own), tuple(wanted)
    grey = (1, *wanted[1:]) if len(wanted) == 3 and wanted[0] == COLOURS else wanted
    return own in (wanted, grey) or (len(wanted) == 2 and own == (1, *wanted))


def input_misfit(columns: dict[str, list[str] | None], shape: Sequence[int], census: Census) -> str:
    if columns and not census.columns:
        return f"its inputs have no names, but the run's are the columns {listed(columns)}"
    if census.columns and not columns:
        return f"it holds named columns, but the run's examples are arrays of shape {tuple(shape)}"
    if not (columns or fits_shape(census.shape, shape)):
        return f"its examples have shape {census.shape}, but the run's have shape {tuple(shape)}"
    if absent := [name for name in columns if name not in census.columns]:
        return _lacks(absent)
    for name, categories in columns.items():
        own = census.columns[name]
        if categories is None and (own.fault or own.kind == "text"):
            return own.fault or f"the column {name} holds text, but the run's holds numbers"
        if categories and own.kind == "numbers" and not has_digits(categories):
            return f"the column {name} holds numbers, but the run's holds {listed(categories)}"
    return ""


def target_misfit(targets: int, census: Census) -> str:
    """A holder of a few whole numbers takes them for classes, but they will do as one target."""
    if any(isinstance(label, str) for label in census.classes):
        return f"{label_place(census.label)} holds text, but the run's holds measurements"
    own = len(census.targets) or 1
    return "" if own == targets else f"it has {own} targets, but the run has {targets}"


def _lacks(names: list[str]) -> str:
    return f"it lacks the column{'s' * (len(names) > 1)} {listed(names)}"


def label_place(column: str) -> str:
    return f"the column {column}" if column else "the label"


def as_label(value: Any) -> Label:
    """Return one of `np.unique(labels).tolist()` as it is stored and shown."""
    if isinstance(value, str):  # A folder's name need not be valid Unicode.
        value = value.encode(errors="backslashreplace")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return int(value) if isinstance(value, float) else value


def label_key(label: Label) -> str:
    """Return what two nodes' spellings of a class share. Single letters may differ in case."""
    text = unicodedata.normalize("NFKC", str(label))
    text = text.casefold().rstrip(".") if len(text) > 1 else text
    return {"true": "1", "false": "0"}.get(text, text)


def class_numbers(own: Sequence[Label], classes: Sequence[Label]) -> Ints:
    """Return the position in `classes` of each of `own`, or -1."""
    exact = {str(label): number for number, label in enumerate(classes)}
    alike = {label_key(label): number for number, label in enumerate(classes)}
    return np.array([exact.get(str(c), alike.get(label_key(c), -1)) for c in own], np.int64)


def declared_classes(task: TaskSettings) -> list[Label]:
    names = task.class_names
    whole = all(name.removeprefix("-").isdecimal() and str(int(name)) == name for name in names)
    return [int(name) if whole else name for name in names]
