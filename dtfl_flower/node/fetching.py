"""How a node comes by the server's frozen weights. Only a run that has some needs torch here."""

from typing import Any

from flwr.app import ConfigRecord, Context, Error, Message
from flwr.clientapp.typing import ClientAppCallable

from dtfl_flower.node.frozen_cache import LACKING, LackingError, holds, keep
from strategies.protocol.wire import from_record

FROZEN = "dtfl-frozen"
"""The record. With work, it holds the `checksum` of the server's frozen weights. With a query, it
also holds the model's `input-shape` and `outputs`, and the answer says whether they are `held`."""
FROZEN_ARRAYS = "dtfl-frozen-arrays"
"""The weights themselves, beside that record, for a node that has said that it lacks them."""


def fetching_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    if FROZEN not in message.content:
        return call_next(message, context)
    asked: Any = message.content.pop(FROZEN)
    context.state[FROZEN] = ConfigRecord({"checksum": (checksum := str(asked["checksum"]))})
    if FROZEN_ARRAYS in message.content:
        keep(checksum, from_record(message.content.array_records[FROZEN_ARRAYS]))
        del message.content[FROZEN_ARRAYS]
    try:
        reply = call_next(message, context)
    except LackingError:
        return Message(Error(0, LACKING), reply_to=message)
    if "input-shape" in asked and reply.has_content():
        from dtfl_flower.node.keeping import own_frozen

        frozen = own_frozen(context, tuple(asked["input-shape"]), asked["outputs"])
        reply.content[FROZEN] = ConfigRecord({"held": holds(frozen, checksum)})
    return reply


def agreed_checksum(context: Context) -> str:
    return str(context.state.config_records.get(FROZEN, ConfigRecord()).get("checksum", ""))
