"""A worker process: reads a cell from each line of its input, and answers with a line."""

import gc
import itertools
import json
import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from dtfl_flower.sweep.attempt import Attempt
from dtfl_flower.sweep.cell_run import run_attempt
from dtfl_flower.sweep.stopping import Rule

MAIN_THREAD_WAIT_S = 3.0


def _listen(descriptor: int, requests: queue.SimpleQueue[dict[str, Any]]) -> None:
    """The input closes however the sweep ends, even by SIGKILL, and takes the worker with it."""
    with os.fdopen(descriptor) as lines, suppress(json.JSONDecodeError):
        for line in lines:
            requests.put(json.loads(line))
    # Tidying up is best done by the main thread, which can then start nothing new meanwhile.
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(MAIN_THREAD_WAIT_S)


def _leave(attempt: Attempt | None) -> NoReturn:
    try:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        if attempt:
            attempt.discard()
    finally:
        os._exit(1)


def _send_output_to(log: Path) -> None:
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())


def main() -> None:
    # Private copies, so that nothing a cell reads or prints can touch the conversation.
    incoming, answers = os.dup(0), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    attempt: Attempt | None = None

    def listen_then_leave() -> None:
        _listen(incoming, requests)
        _leave(attempt)  # The main thread is stuck in native code.

    signal.signal(signal.SIGTERM, lambda *_: _leave(attempt))
    threading.Thread(target=listen_then_leave, daemon=True).start()
    for done in itertools.count(1):
        request = requests.get()
        attempt = Attempt(Path(request["folder"]))
        _send_output_to(attempt.log)
        rule = Rule.from_json(request["rule"]) if request["rule"] else None
        error = run_attempt(request["values"], attempt, request["cores"], rule)
        with suppress(BrokenPipeError):  # The sweep is gone, and the listener is tidying up.
            print(json.dumps(error), file=answers)
        gc.collect()  # A run's cycles are few but large, which the collector's counts do not see.
        if done == 1:
            gc.freeze()  # Later collections skip the imported libraries, and take no time.


if __name__ == "__main__":
    main()
