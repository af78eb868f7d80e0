"""Uses of names that Flower does not publish. A test fails when Flower changes one."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.app.message import array as flower_array
from flwr.app.message import make_message
from flwr.common import Code, FitIns, FitRes, Parameters, Status, serde
from flwr.common.constant import ErrorCode
from flwr.compat.common import recorddict_compat
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectUnavailableError,
    inflate_object_from_contents,
    pull_objects,
)
from flwr.supercore.task_identity import TaskIdentity
from google.protobuf.message import DecodeError

from strategies.protocol.contract import ARRAYS, CONFIG, REPORT

CHUNK_BYTES = 2**18
"""Flower's own 5 MiB take longer on a slow link than its timeouts allow for one object."""
_FIT_ARRAYS, _FIT_CONFIG, _FIT_METRICS = "fitins.parameters", "fitins.config", "fitres.metrics"


def allow_messages_outside_a_run() -> None:
    """Give this process the identity that `Message` reads, unless Flower has done so."""
    with suppress(RuntimeError):
        if TaskIdentity.run_id is not None:
            return
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1


def set_message_id(message: Message, message_id: str) -> None:
    """Name a message as Flower's own grids do when it is pushed."""
    message.metadata.__dict__["_message_id"] = message_id


def blank_run() -> Any:
    from flwr.supercore.run import Run

    return Run.create_empty(1)


def is_simulation(grid: Grid) -> bool:
    """Say whether this is the grid of Flower's simulation engine, rather than of SuperNodes."""
    return type(grid).__name__ == "InMemoryGrid"


def pull_briskly(grid: Grid) -> None:
    """Flower's simulation looks for replies every 0.1 s, which a short round would wait out."""
    if is_simulation(grid):
        vars(grid)["pull_interval"] = 0.025


def node_proxy(node_id: int, grid: Grid) -> ClientProxy:
    from flwr.server.compat.grid_client_proxy import GridClientProxy

    return GridClientProxy(node_id, grid, run_id=0)


def fit_ins_content(fit_ins: FitIns) -> RecordDict:
    return recorddict_compat.fitins_to_recorddict(fit_ins, keep_input=True)


def fit_res_of(content: RecordDict) -> FitRes:
    """Read a NumPyClient's reply. One that is not laid out as such becomes a failed result."""
    try:
        return recorddict_compat.recorddict_to_fitres(content, keep_input=True)
    except (KeyError, TypeError, ValueError) as error:
        return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, str(error)), Parameters([], ""), 0, {})


def is_fit_instruction(content: RecordDict) -> bool:
    return _FIT_CONFIG in content


def arrays_in(content: RecordDict) -> ArrayRecord:
    """Return the model in an invitation of either API."""
    return content.array_records[_FIT_ARRAYS if is_fit_instruction(content) else ARRAYS]


def config_of(content: RecordDict) -> ConfigRecord:
    scalars = content.get(_FIT_CONFIG if is_fit_instruction(content) else CONFIG)
    return scalars if isinstance(scalars, ConfigRecord) else ConfigRecord()


def claimed_examples(content: RecordDict) -> float:
    """Return the largest number of examples that a reply of either API claims."""
    keys = ("num-examples", "num_examples", "samples")
    records: list[Any] = [*content.metric_records.values(), *content.config_records.values()]
    claims = (record.get(key) for record in records for key in keys)
    return max((claim for claim in claims if isinstance(claim, int | float)), default=0)


def connected_nodes(grid: Grid) -> dict[int, str]:
    """Return each node's id, with the name it was registered under if it has one."""
    return {node.node_id: node.name for node in grid.get_nodes()}


def report_of(content: RecordDict) -> ConfigRecord:
    """Return the record in which a reply of either API reports, adding one if there is none."""
    key = _FIT_METRICS if _FIT_METRICS in content else REPORT
    report = content.get(key)
    if not isinstance(report, ConfigRecord):
        report = content[key] = ConfigRecord()
    return report


def use_small_chunks() -> None:
    """Cut the arrays that this process sends into chunks that pass a slow link."""
    name = "FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE"
    if name not in os.environ:
        setattr(flower_array, name, CHUNK_BYTES)


def content_to_bytes(content: RecordDict) -> bytes:
    return serde.recorddict_to_proto(content).SerializeToString(deterministic=True)


def content_from_bytes(data: bytes) -> RecordDict:
    try:
        return serde.recorddict_from_proto(RecordDictProto.FromString(data))
    except DecodeError as error:
        raise ValueError("the bytes are not a message's content") from error


def object_ids(tree: Any) -> list[str]:
    """Return the objects that a message is made of, in the order in which they are uploaded."""
    return list(dict.fromkeys(branch.object_id for branch in iterate_object_tree(tree)))


def pull_tree(
    tree: Any, pull: Callable[[str], bytes], at_once: int = 1, pause_s: float = 0.1
) -> dict[str, bytes]:
    """Fetch a message's objects, waiting for the one that is uploaded last and then for no other.

    A message shows before its objects do, and Flower would then sleep for 1 to 10 s at a time.
    """
    return pull_objects(
        object_ids(tree)[::-1],
        pull,
        max_concurrent_pulls=at_once,
        max_tries_per_object=None,
        initial_backoff=0.02,
        backoff_cap=pause_s,
    )


def is_deployment(grid: Grid) -> bool:
    return type(grid).__name__ == "HttpGrid"


def begun_replies(
    grid: Any, message_ids: Sequence[str], pause_s: float
) -> dict[str, Callable[[], Message]]:
    """Ask a deployment's grid which messages have a reply. Return what waits for each one's upload.

    `pull_messages` does both at once, so that one slow upload holds up all the other replies.
    """
    from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest
    from flwr.proto.runtime_pb2 import PullAppMessagesRequest
    from flwr.supercore.inflatable.inflatable_protobuf_utils import make_pull_object_fn_protobuf

    client, run_id = grid._runtime_client, grid.run.run_id
    pull = make_pull_object_fn_protobuf(client.PullObject, grid.node, run_id)

    def fetch(head: Any, tree: Any) -> Message:
        began_s = time.monotonic()

        def pull_until_expiry(key: str) -> bytes:
            try:
                return pull(key)
            except ObjectUnavailableError:
                # A warm node gives up then, which the SuperLink takes 3 minutes to notice.
                if time.time() > head.metadata.created_at + head.metadata.ttl:
                    raise ObjectPullError(key, "the message has expired") from None
                time.sleep(min((time.monotonic() - began_s) / 30, 3.0))
                raise

        try:
            contents = pull_tree(tree, pull_until_expiry, pause_s=pause_s)
        except ObjectPullError:
            lost = Error(ErrorCode.MESSAGE_UNAVAILABLE, "The reply's upload was not completed.")
            return make_message(serde.metadata_from_proto(head.metadata), error=lost)
        client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(
                node=grid.node, run_id=run_id, message_object_id=tree.object_id
            )
        )
        return inflate_message(tree, contents)

    found = client.PullMessages(PullAppMessagesRequest(message_ids=message_ids))
    pairs = zip(found.messages_list, found.message_object_trees, strict=True)
    return {head.metadata.reply_to_message_id: partial(fetch, head, tree) for head, tree in pairs}


def inflate_message(tree: Any, contents: dict[str, bytes]) -> Message:
    message = inflate_object_from_contents(tree.object_id, contents)
    if not isinstance(message, Message):
        raise TypeError(f"a {type(message).__name__} came in place of a message")
    set_message_id(message, tree.object_id)
    return message
