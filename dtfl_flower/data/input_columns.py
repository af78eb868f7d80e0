"""Applies `input-columns` or `text-column` to a table."""

import numpy as np

from dtfl_flower.config.learning import DataSettings
from dtfl_flower.config.references import is_reference
from dtfl_flower.config.schema import suggestion
from dtfl_flower.config.task_kinds import reads_text
from dtfl_flower.data.sources.columns import ID_COLUMNS, Examples, listed
from dtfl_flower.data.text import with_text_only
from simulation.tables.errors import DataError

THE_USUAL = "*"


def chosen_inputs(
    found: Examples, settings: DataSettings, model: str, rules: int
) -> tuple[Examples, set[str]]:
    """Return the examples with only the columns that may be inputs, and those that must be.

    Version 1 of the `rules` knew no identifiers but a file's row numbers.
    """
    if reads_text(settings, model):
        return with_text_only(found, settings), set()
    table, wanted = found["x_train"], [part.strip() for part in settings.input_columns.split(",")]
    if isinstance(table, np.ndarray):
        if any(wanted):
            raise DataError(f"input-columns: {settings.dataset} is not a table with named columns")
        return dict(found), set()
    from simulation.tables.file import column_name

    if rules == 1 and not any(wanted):
        dropped = () if is_reference(settings.dataset) else ID_COLUMNS
        names = [name for name, cells in table.columns.items() if cells.name.lower() not in dropped]
        return found | {"x_train": table.only(names)}, set(names)
    named = [
        n if n in table.columns else column_name(n) for n in wanted if n not in ("", THE_USUAL)
    ]
    if absent := [name for name in named if name not in table.columns]:
        raise DataError(
            f"input-columns: {settings.dataset} has no input {absent[0]!r}, only "
            f"{listed(table.columns)}{suggestion(absent[0], table.columns)}",
            f"it lacks the column {absent[0]}",
        )
    if named and THE_USUAL not in wanted:
        table = table.only(named)
    return found | {"x_train": table}, set(named)
