"""Asks a user's model how it takes its inputs. Built-in models need no asking, and no torch."""

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from dtfl_flower.config.learning import TaskSettings
from dtfl_flower.config.references import is_reference
from dtfl_flower.data.preprocessing import Inputs
from dtfl_flower.data.schema import Schema, declared_classes
from twins.base.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from dtfl_flower.data.table import Table


def _built(model: str, shape: tuple[int, ...], num_classes: int) -> "nn.Module":
    from dtfl_flower.tasks.models.built_in import build_model

    return build_model(model, shape, num_classes, seed=0)


def takes_sequences(model: str, shape: tuple[int, ...], num_classes: int) -> bool:
    """Grey images and sequences look alike, and only images get a channel axis."""
    errors = []
    for tried in ((1, *shape), shape):
        try:
            _built(model, tried, num_classes)
            return tried == shape
        except InputError as error:
            errors.append(str(error))
    raise InputError(
        ". Without the channel axis that is added to images: ".join(dict.fromkeys(errors))
    )


def looks_inputs_up(model: str, shape: tuple[int, ...], num_classes: int) -> bool:
    """Only the model can tell: token ids and counts look alike."""
    if not is_reference(model):
        return False
    from dtfl_flower.tasks.models.examples import takes_ids

    return takes_ids(_built(model, shape, num_classes), shape)


def declared_schema(task: TaskSettings, model: str) -> Schema:
    """Return all that `input-shape` and `classes` say, for nodes that have agreed on nothing."""
    if not (task.shape and task.classes):
        raise InputError("with no agreed schema, the run must set input-shape and classes")
    classes = declared_classes(task)
    ids = looks_inputs_up(model, task.shape, len(classes))
    return Schema(input_shape=task.shape, classes=classes, ids=ids, is_agreed=False)


def prepared(examples: "NDArray[Any] | Table", schema: Schema, model: str, source: str) -> Inputs:
    """Return a batch of examples, as their source gives them, as the model takes them."""
    inputs = schema.filled(schema.encoded(examples, source))
    if not schema.ids:
        return schema.scaled(inputs)
    from dtfl_flower.tasks.models.examples import as_ids

    return as_ids(_built(model, schema.input_shape, len(schema.classes)), inputs, source)
