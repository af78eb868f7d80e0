"""`Run.data`: how a run prepares examples, and the examples that it had."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dtfl_flower.config.schema import Config, is_path
from dtfl_flower.data.datasets import Dataset, Owners, shared_dataset
from dtfl_flower.data.model_inputs import declared_schema, prepared
from dtfl_flower.data.preprocessing import Inputs
from dtfl_flower.data.schema import Schema, Target
from dtfl_flower.data.sources.reading import as_inputs
from dtfl_flower.data.stored_task import read_task
from dtfl_flower.data.text import Encoder
from twins.base.arrays import Ints
from twins.base.errors import InputError

if TYPE_CHECKING:
    from dtfl_flower.data.table import Table


class RunData:
    """Only the examples and their owners need the data set itself, and need it unchanged."""

    def __init__(self, folder: Path, config: Config, fingerprint: str | None) -> None:
        self._folder, self._fingerprint = folder, fingerprint
        self._config = config.model_copy(update={"resume": str(folder)})

    @cached_property
    def schema(self) -> Schema:
        if task := read_task(self._folder):
            return task.data
        # Before runs stored it, it followed from the config and the data.
        if self._config.nodes_hold_data:
            return declared_schema(self._config, self._config.model)
        return self._dataset.schema

    @property
    def classes(self) -> list[Any]:
        """The source's label for each of the model's outputs."""
        return self.schema.classes

    @property
    def targets(self) -> list[Target]:
        """For regression, each output's name and how it is scaled."""
        return self.schema.targets

    @property
    def encoder(self) -> Encoder:
        """For a model of text."""
        return Encoder(self.schema, self._config.model)

    def prepare(self, examples: Any, source: str = "examples") -> Inputs:
        """Treat a batch of new examples, in the source's form, as the training set was."""
        return prepared(self.inputs(examples, source), self.schema, self._config.model, source)

    def inputs(self, examples: Any, source: str) -> "np.ndarray | Table":
        """Return a batch as an array or a table, still unprepared."""
        are_rows = (
            self.schema.text
            and isinstance(examples, list)
            and isinstance(next(iter(examples), None), dict)
        )
        if not (self.schema.columns or are_rows) or hasattr(examples, "is_numbered"):
            return as_inputs(examples, source)
        import pandas as pd

        from dtfl_flower.data.table import Table

        try:  # Rows may hold text, or be dictionaries.
            frame = pd.DataFrame(examples)
        except (ValueError, TypeError) as error:
            raise InputError(f"{source}: must be a batch of rows ({error})") from error
        return Table.from_frame(frame, source, self.schema.columns)

    @cached_property
    def _dataset(self) -> Dataset:
        config = self._config
        if config.nodes_hold_data:
            raise InputError(f"{self._folder}: the nodes held this run's data")
        gone = is_path("dataset", config.dataset) and not Path(config.dataset).exists()
        data = None if gone else shared_dataset(config)
        if data is None or self._fingerprint not in (None, data.fingerprint):
            raise InputError(
                f"{self._folder}: dataset {config.dataset!r} "
                f"{'is gone' if gone else 'has changed since this run'}; "
                "restore it, or point dataset in the run's config.toml to a copy of the original"
            )
        return data

    @property
    def owners(self) -> Owners | None:
        return self._dataset.owners

    @property
    def x_train(self) -> Inputs:
        return self._dataset.x_train

    @property
    def y_train(self) -> Ints:
        return self._dataset.y_train

    @property
    def x_test(self) -> Inputs:
        return self._dataset.x_test

    @property
    def y_test(self) -> Ints:
        return self._dataset.y_test
