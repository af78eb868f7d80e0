"""What a node and the server say about the node's own data. It reads that only when asked."""

import hashlib
import uuid
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context, Message
from flwr.clientapp.typing import ClientAppCallable

from dtfl_flower.config.references import is_reference
from twins.base.errors import InputError
from twins.base.folders import visible_files

DATA = "dtfl-data"
"""The record. With work, it holds the run's `schema`. With a query, it holds the `stamp` of the
data that the server knows, and whether the server wants a `census` of any other, under the
`kind` of task if that is settled. The answer has the present `stamp`, and then
that `census` or the `fault` that prevents one."""


def holding_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    asked = message.content.pop(DATA, None) or ConfigRecord()
    if "schema" in asked:
        context.state[DATA] = asked
    reply, source = call_next(message, context), str(context.node_config.get("data", ""))
    if "stamp" in asked and source and reply.has_content():
        said: dict[str, Any] = {"stamp": stamp_of(source)}
        if asked["census"] and asked["stamp"] != said["stamp"]:
            said |= _census(source, context, str(asked.get("kind", "")))
        reply.content[DATA] = ConfigRecord(said)
    return reply


def agreed_schema(context: Context) -> str:
    return str(context.state.config_records.get(DATA, ConfigRecord()).get("schema", ""))


def stamp_of(source: str) -> str:
    """Return a text that changes when the data does. Of a callable's, nothing can be known."""
    path = Path(source).expanduser()
    try:
        files = [] if is_reference(source) else visible_files(path) if path.is_dir() else [path]
        versions = [(str(file), (own := file.stat()).st_size, own.st_ctime_ns) for file in files]
    except (OSError, InputError):
        versions = []
    return hashlib.sha256(ascii(versions).encode()).hexdigest() if versions else uuid.uuid4().hex


def _census(source: str, context: Context, kind: str) -> dict[str, str]:
    from dtfl_flower.config.schema import config_from_flower
    from dtfl_flower.node.own_data import census_of

    config = config_from_flower(context.run_config)
    config = config.model_copy(update={"task": kind or config.task})
    try:
        return {"census": census_of(source, config, config.model).model_dump_json()}
    except InputError as error:
        return {"fault": str(error)}
