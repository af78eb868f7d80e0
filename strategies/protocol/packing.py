"""A message's content in as few of Flower's objects as a slow link allows.

Every record, array and chunk is an object, with a request of its own on each of its two hops. For
a small model those requests take longer than the training. Both ends must agree to pack: the
server offers it in a query, and a ClientApp with `packing_mod` accepts by packing its answer.
"""

from typing import Any

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from strategies.protocol import flower_internals as flower

OFFER = "dtfl-packing"
LARGEST_BYTES = 2**22
"""Above this the bytes take the time, and a packed copy for each node would cost much memory."""
_PIECE = "dtfl-piece-{}"


def pack(content: RecordDict) -> RecordDict:
    # Flower cannot count a config that holds an empty text or list.
    if sum(record.count_bytes() for record in content.array_records.values()) > LARGEST_BYTES:
        return content
    data, size = flower.content_to_bytes(content), flower.CHUNK_BYTES
    pieces = [data[start : start + size] for start in range(0, len(data) or 1, size)]
    return RecordDict({_PIECE.format(n): ConfigRecord({"": p}) for n, p in enumerate(pieces)})


def is_packed(content: RecordDict) -> bool:
    return _PIECE.format(0) in content


def unpack(content: RecordDict) -> RecordDict:
    """Raise KeyError, TypeError or ValueError if the pieces are not sound."""
    pieces: list[Any] = [content[_PIECE.format(n)][""] for n in range(len(content))]
    return flower.content_from_bytes(b"".join(pieces))


def packing_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """List it first, so that the other mods see the content as it was."""
    if is_packed(message.content):
        message.content = unpack(message.content)
    elif message.content.pop(OFFER, None) is None:
        return call_next(message, context)
    reply = call_next(message, context)
    if reply.has_content():
        reply.content = pack(reply.content)
    return reply
