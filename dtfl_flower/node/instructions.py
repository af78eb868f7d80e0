"""Reads what a strategy sends, and refuses what this project's client could not follow."""

from collections.abc import Collection, Mapping
from typing import Any

from flwr.app import ArrayRecord, Message
from pydantic import ValidationError

from dtfl_flower.config.training import TrainingSettings
from strategies.protocol.contract import ARRAYS, CONFIG, Hyperparameters, Instruction
from strategies.protocol.flower_internals import config_of
from twins.base.errors import InputError


def instruction_in(message: Message, also_read: Collection[str] = ()) -> Instruction:
    """Raise InputError if the message holds anything that this client would have to ignore."""
    content = message.content
    if others := content.keys() - {ARRAYS, CONFIG, *also_read}:
        raise InputError(
            f"strategy: it sends the record {min(others)!r}, but this client reads only "
            f"{ARRAYS!r} and {CONFIG!r}"
        )
    if not isinstance(content.get(ARRAYS), ArrayRecord):
        raise InputError(f"strategy: it sends no ArrayRecord called {ARRAYS!r}")
    return instruction_of(config_of(content))


def instruction_of(scalars: Mapping[str, Any]) -> Instruction:
    keys: dict[str, str] = {}
    for key in scalars:
        if (name := Instruction.field_of(key)) is None:
            known = ", ".join(Hyperparameters.__annotations__).replace("_", "-")
            raise InputError(
                f"strategy: it sends {key!r}, which this client cannot follow. It follows "
                f"{known}, local-steps and proximal-mu"
            )
        if scalars[keys.setdefault(name, key)] != scalars[key] and keys[name] != key:
            raise InputError(f"strategy: it sends both {keys[name]!r} and {key!r}")
    if "local_epochs" in keys and "local_steps" in keys:
        raise InputError(f"strategy: it sends both {keys['local_epochs']!r} and 'local-steps'")
    instruction = Instruction.from_scalars(scalars)
    for name, kind in (("local_steps", int), ("proximal_mu", int | float)):
        if name in keys and not (isinstance(value := scalars[keys[name]], kind) and value >= 0):
            raise InputError(f"strategy: it sends {keys[name]} = {value!r:.40}")
    for name, value in instruction.overrides():
        try:
            TrainingSettings.model_validate({name: value})
        except ValidationError as error:
            fault = error.errors()[0]["msg"]
            raise InputError(f"strategy: it sends {keys[name]} = {value!r:.40}. {fault}") from error
    return instruction
