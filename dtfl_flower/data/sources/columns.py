"""Decides which of a source's columns are the label, the client and the inputs."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.config.learning import DataSettings
from dtfl_flower.config.schema import suggestion
from dtfl_flower.config.task_kinds import kind_of
from simulation.tables.errors import DataError

LABEL_COLUMNS = ("label", "labels", "fine_label", "target", "class")
ID_COLUMNS = ("id", "idx", "index", "unnamed: 0", "unnamed_0", "__index_level_0__", "#")
CLIENTS = "client_train"
"""The array in which a reader returns each training example's client."""
HELD_OUT_CLIENTS = "client_test"
LABEL, NUMBERED, NOTES = "label", "numbered", "notes"
"""Under these it may return the label's column, the width of a file without a header, and what
the run should announce."""

Examples = dict[str, Any]
"""What a reader returns: `x_train`, `y_train` and so on. An `x` is an array or a `Table`."""


@dataclass(frozen=True)
class Roles:
    labels: list[str]
    """Regression may have several, and next-token prediction has none."""
    client: str | None
    inputs: list[str]

    @property
    def label(self) -> str:
        return ", ".join(self.labels)

    def joined(self, columns: list[NDArray[Any]], rows: int) -> NDArray[Any]:
        """Return the labels' `columns` as one array. Without any, all rows have the same label."""
        if len(columns) < 2:
            return columns[0] if columns else np.zeros(rows, np.int64)
        return np.column_stack(columns)

    def note(self, columns: Collection[str], untitled: int = 0) -> str:
        used = {*self.labels, self.client, *self.inputs}
        dropped = [name for name in columns if name not in used]
        dropped += [f"{untitled} without a title"] if untitled else []
        unused = f" Columns left out: {listed(dropped)}." if dropped else ""
        said = "The targets are the columns" if self.labels[1:] else "The label is the column"
        return f"{said} {self.label}.{unused}" if self.labels else unused.strip()


def label_source(found: Examples) -> dict[str, Any]:
    """Return the fields of a census that say where the label is from."""
    return {"label": found.get(LABEL, ""), "numbered": found.get(NUMBERED, 0)}


def roles_of(
    columns: Collection[str], settings: DataSettings, source: str, fallback: str | None = None
) -> Roles:
    """`fallback` is the label if the settings name none and no column has a usual name."""
    client = find_column("client-column", settings.client_column, columns, source)
    usual = [name for name in columns if name.lower() in LABEL_COLUMNS and name != client]
    if kind_of(settings) == "next-token":
        if settings.label_column:
            raise DataError("label-column: next-token prediction takes its labels from the text")
        return Roles([], client, [name for name in columns if name != client])
    if "," in (wanted := settings.label_column) and wanted.lower() not in map(str.lower, columns):
        found = (find_column("label-column", n.strip(), columns, source) for n in wanted.split(","))
        labels = list(dict.fromkeys(filter(None, found)))
        if len(labels) > 1 and kind_of(settings) == "classification":
            raise DataError("label-column: only regression takes several columns; set task")
        return Roles(labels, client, [name for name in columns if name not in (*labels, client)])
    label = find_column("label-column", wanted, columns, source)
    if not label and len(usual) > 1:
        raise DataError(f"{source}: {' or '.join(usual)} could be the label; set label-column")
    if not (label := label or next(iter(usual), fallback)):
        raise DataError(
            f"{source}: cannot tell which of {listed(columns)} is the label; set label-column"
        )
    return Roles([label], client, [name for name in columns if name not in (label, client)])


def find_column(key: str, wanted: str, columns: Collection[str], source: str) -> str | None:
    if not wanted:
        return None
    if found := [name for name in columns if name.lower() == wanted.lower()]:
        return found[0]
    raise DataError(
        f"{key}: {source} has no {wanted!r}, only {listed(columns)}{suggestion(wanted, columns)}"
    )


def listed(columns: Collection[str]) -> str:
    return ", ".join(list(columns)[:20]) + ", ..." * (len(columns) > 20)
