"""The process that does one run's work, as the node sees it."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait

from flwr.app import Context, Error, Message

from dtfl_flower.node.warm.serving import serve
from strategies.protocol import flower_supernode as flower

CHECK_S = 1.0
FAILURES = (flower.APP_RAISED, flower.APP_NOT_LOADED, flower.APP_CRASHED)
_FORKS = multiprocessing.get_context("forkserver")


def warm_up() -> None:
    """Start the process that workers are forked from, and wait until it has its libraries."""
    os.environ["PYTHONSAFEPATH"] = "1"  # It must not import from the working folder.
    _FORKS.set_forkserver_preload(["dtfl_flower.node.warm.preload"])
    trial = _FORKS.Process()
    trial.start()
    trial.join()


class Worker:
    """The run's context is kept here too, so that it outlives a crash as on a stock SuperNode."""

    def __init__(self, bundle: bytes, context: Context) -> None:
        self._bundle, self._context = bundle, flower.context_to_bytes(context)
        self._process: multiprocessing.process.BaseProcess | None = None

    def answer(self, parcel: flower.Parcel, check: Callable[[], None]) -> flower.Parcel:
        """Return the app's reply, or an error if it crashes. `check` can raise, to give up."""
        try:
            if not (self._process and self._process.is_alive()):
                self._start()
            assert self._process
            parcel.write(self._pipe.send_bytes)
            parcel.contents.clear()
            # The app's own children may hold the pipe open after a crash.
            while not (ready := wait([self._pipe, self._process.sentinel], CHECK_S)):
                check()
            if self._pipe not in ready:
                raise EOFError
            self._context = self._pipe.recv_bytes()
            reply = flower.Parcel.read(self._pipe.recv_bytes)
        except (EOFError, OSError) as error:
            if self._process:
                self._process.join(CHECK_S)
            ending = _ending(self._process.exitcode if self._process else None) or str(error)
            crash = Error(flower.APP_CRASHED, f"The ClientApp's process ended: {ending}")
            reply = flower.Parcel.of(Message(crash, reply_to=parcel.head))
        except BaseException:
            self.stop()
            raise
        if reply.head.has_error() and reply.head.error.code in FAILURES:
            self.stop()  # What failed may have left a module half loaded, or the GPU unusable.
        return reply

    def stop(self) -> None:
        if not (process := self._process):
            return
        assert process.pid
        self._process = None
        process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        process.close()
        self._pipe.close()

    def _start(self) -> None:
        self.stop()
        self._pipe, theirs = _FORKS.Pipe()
        with theirs:
            process = _FORKS.Process(target=serve, args=(theirs,))
            process.start()
        self._process = process
        self._pipe.send_bytes(self._bundle)
        self._pipe.send_bytes(self._context)


def _ending(code: int | None) -> str:
    if code is None:
        return ""
    return f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
