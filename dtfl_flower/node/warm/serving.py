"""Inside a worker: loads one run's ClientApp from its bundle, and answers that run's messages."""

import fcntl
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection, wait

import numpy as np
from flwr.app import Error, Message

from dtfl_flower import PACKAGES
from dtfl_flower.node.loading import WARM_VARIABLE
from strategies.protocol import flower_supernode as flower
from strategies.protocol.flower_internals import use_small_chunks


def serve(node: Connection) -> None:
    _end_with_the_node()
    _become_a_fresh_process()
    use_small_chunks()
    bundle, context = node.recv_bytes(), flower.context_from_bytes(node.recv_bytes())
    app = None
    while True:
        parcel = flower.Parcel.read(node.recv_bytes)
        try:
            app = app or flower.load_client_app(bundle, context)
            reply = flower.Parcel.of(app(parcel.open(), context))
        except Exception as error:
            traceback.print_exc()
            code = flower.APP_RAISED if app else flower.APP_NOT_LOADED
            reason = f"{type(error)}:<'{error}'>"  # As a stock SuperNode words it.
            reply = flower.Parcel.of(Message(Error(code, reason), reply_to=parcel.head))
        sys.stdout.flush()  # A worker ends by being killed.
        node.send_bytes(flower.context_to_bytes(context))
        reply.write(node.send_bytes)
        del parcel, reply


def _end_with_the_node() -> None:
    """Be killed, with all that the app has started, however the node ends."""
    os.setpgid(0, 0)
    node = multiprocessing.parent_process()
    assert node
    if sys.platform == "linux":
        # The kernel sends this as the node's pipe closes, even if the app never frees the GIL.
        fcntl.fcntl(node.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(node.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(node.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        wait([node.sentinel])
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _become_a_fresh_process() -> None:
    # The bundle's packages must not be hidden by the installed ones. This code keeps its own.
    for name in [n for n in sys.modules if n.partition(".")[0] in ("dtfl_flower", *PACKAGES)]:
        del sys.modules[name]
    # Outside the terminal's foreground group, printing could otherwise stop the process.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    multiprocessing.set_start_method(None, force=True)
    os.environ.pop("PYTHONSAFEPATH", None)
    os.environ[WARM_VARIABLE] = "1"
    # Every fork would draw the same numbers.
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
