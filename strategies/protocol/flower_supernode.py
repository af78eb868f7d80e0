"""The names that a warm node needs and Flower does not publish. A test fails when one changes."""

import argparse
import inspect
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import httpx
from flwr.app import Context, Error, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.cli.install import install_from_fab
from flwr.clientapp import ClientApp
from flwr.clientapp.utils import get_load_client_app_fn
from flwr.common import serde
from flwr.common.config import (
    get_fused_config_from_fab,
    get_metadata_from_config,
    get_project_config,
    parse_config_args,
)
from flwr.common.constant import ErrorCode
from flwr.proto.message_pb2 import Context as ContextProto
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError
from flwr.supercore.run import RunNotRunningException
from flwr.supercore.task_identity import TaskIdentity

from strategies.protocol.flower_internals import (
    inflate_message,
    object_ids,
    pull_tree,
    set_message_id,
)
from twins.base.errors import InputError

RunEndedError = RunNotRunningException
APP_RAISED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
APP_CRASHED = ErrorCode.CLIENT_APP_CRASHED
APP_NOT_LOADED = ErrorCode.LOAD_CLIENT_APP_EXCEPTION
_STOCK_COMMAND = "flwr.supernode.cli.flower_supernode"  # A function of its name hides it.
NO_SUPEREXEC = "a warm node runs apps itself, without a SuperExec"


class RefusedRunError(Exception):
    def __init__(self, error: Error) -> None:
        super().__init__(error.reason)
        self.error = error


@dataclass
class Parcel:
    """A message as it travels: without its content, and the tree of objects that it is made of."""

    head: Message
    tree: Any
    contents: dict[str, bytes]

    @classmethod
    def of(cls, message: Message) -> "Parcel":
        with objects.no_object_id_recompute():
            set_message_id(message, message.object_id)
            parts = objects.get_all_nested_objects(message)
            contents = {key: part.deflate() for key, part in parts.items()}
            head = remove_content_from_message(message)
            return cls(head, objects.get_object_tree(message), contents)

    def open(self) -> Message:
        return inflate_message(self.tree, self.contents)

    def write(self, send: Callable[[bytes], None]) -> None:
        send(serde.message_to_proto(self.head).SerializeToString())
        send(self.tree.SerializeToString())
        for key in object_ids(self.tree):
            send(self.contents[key])

    @classmethod
    def read(cls, receive: Callable[[], bytes]) -> "Parcel":
        head = serde.message_from_proto(MessageProto.FromString(receive()))
        tree = ObjectTree.FromString(receive())
        return cls(head, tree, {key: receive() for key in object_ids(tree)})


def context_to_bytes(context: Context) -> bytes:
    return serde.context_to_proto(context).SerializeToString()


def context_from_bytes(data: bytes) -> Context:
    return serde.context_from_proto(ContextProto.FromString(data))


def load_client_app(bundle: bytes, context: Context) -> ClientApp:
    """Install a bundle, put it first on the path, and import its ClientApp."""
    TaskIdentity.run_id, TaskIdentity.node_id = context.run_id, context.node_id
    TaskIdentity.task_id = 1
    folder = install_from_fab(bundle, skip_prompt=True)
    name, version = get_metadata_from_config(get_project_config(folder))
    return get_load_client_app_fn("", str(folder), multi_app=True)(name, version, "")


class Link(NamedTuple):
    """Flower's own connection to a SuperLink, which retries each call and sends heartbeats."""

    node_id: int
    receive: Callable[[], tuple[Message, Any] | None]
    send: Callable[[Message, Any, float], tuple[set[str], str]]
    get_run: Callable[[int], Any]
    get_fab: Callable[[str, int], Any]
    pull_object: Callable[[int, str], bytes]
    push_object: Callable[[int, str, str, bytes], None]
    confirm: Callable[[int, str], None]

    def start_of(self, run_id: int, options: Any) -> tuple[bytes, Context]:
        """Return a run's bundle, if the node trusts it, and the context that it starts with."""
        from flwr.supernode.start_client_internal import FAB_VERIFICATION_ERROR, _verify_fab

        run = self.get_run(run_id)
        if run.primary_task_type == TaskType.AGENT_APP:
            raise RefusedRunError(Error(APP_NOT_LOADED, "An AgentApp needs flower-supernode."))
        fab, trusted = self.get_fab(run.fab_hash, run_id), options.trusted_entities
        if trusted is not None and not (
            fab.verifications.get("valid_license") and _verify_fab(fab, trusted)
        ):
            raise RefusedRunError(FAB_VERIFICATION_ERROR)
        config = get_fused_config_from_fab(fab.content, run)
        return fab.content, Context(
            run_id, self.node_id, options.node_config, RecordDict(), config, run.series_id
        )

    def is_running(self, run_id: int) -> bool:
        from flwr.supercore.error import ApiErrorCode, FlowerError

        try:
            self.get_run(run_id)
        except RunEndedError:
            return False
        except httpx.HTTPStatusError as error:
            # A SuperLink that has restarted without a database does not know the run.
            answer = FlowerError.from_json(error.response.text)
            return not (answer and answer.code == ApiErrorCode.FLEET_GET_RUN_FAILED)
        return True

    def download(self, head: Message, tree: Any, check: Callable[[], None]) -> Parcel:
        """Fetch a message's objects. `check` can raise before each one, to give up."""

        def pull(key: str) -> bytes:
            check()
            return self.pull_object(head.metadata.run_id, key)

        return Parcel(head, tree, pull_tree(tree, pull, at_once=2))

    def upload(self, reply: Parcel, working_s: float, check: Callable[[], None]) -> None:
        """Send one object at a time: the SuperLink drops a reply if none comes for 3 minutes."""
        check()
        wanted, session = self.send(reply.head, reply.tree, working_s)
        refused = False
        for key in filter(wanted.__contains__, object_ids(reply.tree)):
            check()
            try:
                self.push_object(reply.head.metadata.run_id, session, key, reply.contents[key])
                refused = False
            except ObjectPushError:
                # A push is also refused if it is the retry of one whose answer was lost.
                if refused:
                    raise
                refused = True


def read_options(arguments: Sequence[str]) -> Any:
    """Read `flower-supernode`'s options with its own parser, and refuse what cannot be honoured."""
    from flwr.supercore.address import parse_address

    stock = import_module(_STOCK_COMMAND)
    parser = stock._parse_args_run_supernode()
    parser.prog, parser.description = "dtfl node", "Start a SuperNode that stays warm."
    # Flower's defaults would hide whether these were given.
    given = parser.parse_args(arguments, argparse.Namespace(host=None, port=None))
    for option, used, reason in (
        ("--isolation process", given.isolation == "process", NO_SUPEREXEC),
        ("--superexec-auth-secret-file", given.superexec_auth_secret_file, NO_SUPEREXEC),
        (
            "--allow-runtime-dependency-installation",
            given.runtime_dependency_install,
            "a warm node has imported its libraries before a run names any",
        ),
        (
            "--auth-supernode-public-key",
            given.auth_supernode_public_key,
            "the public key follows from --auth-supernode-private-key",
        ),
    ):
        if used:
            raise InputError(f"{option} works only with flower-supernode: {reason}")
    if given.insecure and given.auth_supernode_private_key:
        raise InputError("--auth-supernode-private-key needs TLS, so it cannot go with --insecure")
    if not parse_address(given.superlink):
        raise InputError(f"--superlink {given.superlink} is not HOST:PORT")
    try:
        parse_config_args([given.node_config] if given.node_config else None)
    except Exception as error:  # It is click's, which only Flower requires.
        raise InputError(f"--node-config: {error}") from None
    before, sys.argv = sys.argv, [parser.prog, *arguments]
    try:
        options = stock._parse_supernode_lifespan_config()
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"--trusted-entities or a key cannot be used: {error}") from None
    finally:
        sys.argv = before
    vars(options)["listens"] = bool(given.host or given.port or given.ssl_certfile)
    return options


def start_services(options: Any) -> None:
    """Start the servers that the options ask for, and end as a SuperNode does on a signal."""
    from flwr.supercore.exit import add_exit_handler, register_signal_handlers
    from flwr.supercore.grpc_health import run_health_server_grpc_no_tls
    from flwr.supercore.telemetry import EventType

    address = options.health_server_address
    try:
        health = [run_health_server_grpc_no_tls(address)] if address else []
    except RuntimeError:
        raise InputError(f"cannot listen on --health-server-address {address}") from None
    if options.listens:
        stock = import_module(_STOCK_COMMAND)
        state = stock.NodeStateFactory(objectstore_factory=stock.ObjectStoreFactory())
        try:
            server, _ = stock._start_supernode_http_api(options, state)
        except RuntimeError:
            raise InputError(f"cannot listen on {options.host}, --port {options.port}") from None
        add_exit_handler(lambda: setattr(server, "should_exit", True))
    register_signal_handlers(EventType.RUN_SUPERNODE_LEAVE, "The node has stopped.", health)


def stop_services() -> None:
    from flwr.supercore.exit.exit_handler import trigger_exit_handlers

    trigger_exit_handlers(run_before_force_exit=False)


def _keep_alive(response: httpx.Response) -> None:
    """Send an empty line, which HTTP allows between requests, while a large answer comes down.

    The SuperLink takes a connection for idle once it has queued the answer. With TLS it then
    discards what has not left within 35 s, so a chunk of 5 MiB would never pass 1 Mbit/s.
    """
    if response.url.scheme == "https" and int(response.headers.get("content-length", 0)) > 2**20:
        time.sleep(0.05)  # Until it has queued all of it.
        with suppress(Exception):  # Reading the answer then says what is wrong.
            response.extensions["network_stream"].write(b"\r\n", 5.0)


@contextmanager
def connect(options: Any) -> Iterator[Link]:
    """Join the SuperLink. If the connection is given up, so is the process."""
    from flwr.supercore.exit import ExitCode, flwr_exit
    from flwr.supernode.start_client_internal import _init_connection

    with _init_connection(
        options.server_address,
        options.insecure,
        options.root_certificates,
        options.authentication_keys,
        options.max_retries,
        options.max_wait_time,
    ) as calls:
        link = Link(*calls)
        client = inspect.getclosurevars(link.receive).nonlocals["client"]._client
        client.event_hooks["response"].append(_keep_alive)
        yield link
        return
    # Flower has logged the exception and swallowed it.
    flwr_exit(ExitCode.SUPERNODE_CONNECTION_ERROR, "The connection to the SuperLink was lost.")
