"""Asks a user's model how it takes its inputs. Built-in models need no asking, and no torch."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dtfl_flower.config.learning import TaskSettings
from dtfl_flower.config.references import is_reference
from dtfl_flower.data.preprocessing import Inputs
from dtfl_flower.data.schema import Schema, declared_classes
from dtfl_flower.data.targets import scaled_targets
from dtfl_flower.data.text import Encoder, composed, strings_in, texts_of
from simulation.tables.errors import DataError
from twins.base.arrays import Ints
from twins.base.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from dtfl_flower.data.table import Table


def _built(model: str, shape: tuple[int, ...], outputs: int) -> "nn.Module":
    from dtfl_flower.tasks.models.built_in import build_model

    return build_model(model, shape, outputs, seed=0)


def takes_sequences(model: str, shape: tuple[int, ...], outputs: int) -> bool:
    """Grey images and sequences look alike, and only images get a channel axis."""
    errors = []
    for tried in ((1, *shape), shape):
        try:
            _built(model, tried, outputs)
            return tried == shape
        except InputError as error:
            errors.append(str(error))
    raise InputError(
        ". Without the channel axis that is added to images: ".join(dict.fromkeys(errors))
    )


def looks_inputs_up(model: str, shape: tuple[int, ...], outputs: int) -> bool:
    """Only the model can tell: token ids and counts look alike."""
    if not is_reference(model):
        return False
    from dtfl_flower.tasks.models.examples import takes_ids

    return takes_ids(_built(model, shape, outputs), shape)


def declared_schema(task: TaskSettings, model: str) -> Schema:
    """Return all that `input-shape` and `classes` say, for nodes that have agreed on nothing."""
    if not (task.shape and task.classes):
        raise InputError("with no agreed schema, the run must set input-shape and classes")
    classes = declared_classes(task)
    ids = looks_inputs_up(model, task.shape, len(classes))
    return Schema(input_shape=task.shape, classes=classes, ids=ids, is_agreed=False)


def texts_in(examples: "NDArray[Any] | Table", schema: Schema, source: str) -> list[str]:
    """Bare strings are taken as they are, whereas a table's cells lose their outer spaces."""
    if isinstance(examples, np.ndarray):
        return composed(strings_in(examples, source))
    column = schema.text.column if schema.text else ""
    if column not in examples.columns:
        cause = f"it lacks the column {column}"
        raise DataError(f"{source}: {cause}", cause)
    return texts_of(examples.only([column]))


def prepared(examples: "NDArray[Any] | Table", schema: Schema, model: str, source: str) -> Inputs:
    """Return a batch of examples, as their source gives them, as the model takes them."""
    if schema.text:
        return Encoder(schema, model).beginnings(texts_in(examples, schema, source))
    inputs = schema.filled(schema.encoded(examples, source))
    if not schema.ids:
        return schema.scaled(inputs)
    from dtfl_flower.tasks.models.examples import as_ids

    return as_ids(_built(model, schema.input_shape, schema.outputs), inputs, source)


def prepared_pairs(
    examples: "NDArray[Any] | Table", labels: NDArray[Any], schema: Schema, model: str, source: str
) -> tuple[Inputs, NDArray[Any], Ints]:
    """Return the model's inputs and targets, and the example that each is from.

    Classes are numbered already. A long text gives several, for next-token prediction."""
    if schema.kind == "next-token":
        return Encoder(schema, model).windows(texts_in(examples, schema, source))
    y = scaled_targets(labels, schema.targets) if schema.targets else labels
    return prepared(examples, schema, model, source), y, np.arange(len(y))
