"""A worker process: reads a cell from each line of its input, and answers with a line."""

import gc
import itertools
import json
import os
import queue
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from dtfl_flower.sweep.attempt import Attempt, run_attempt


def _listen(descriptor: int, requests: queue.SimpleQueue[dict[str, Any]]) -> None:
    """The input closes however the sweep ends, even by SIGKILL, and takes the worker with it."""
    request = None
    try:
        with os.fdopen(descriptor) as lines:
            for line in lines:
                requests.put(request := json.loads(line))
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        if request:
            Attempt(Path(request["folder"])).discard()
    finally:
        os._exit(0)


def _send_output_to(log: Path) -> None:
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())


def main() -> None:
    # Private copies, so that nothing a cell reads or prints can touch the conversation.
    incoming, answers = os.dup(0), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(incoming, requests), daemon=True).start()
    for done in itertools.count(1):
        request = requests.get()
        attempt = Attempt(Path(request["folder"]))
        _send_output_to(attempt.log)
        error = run_attempt(request["values"], attempt, request["cores"])
        with suppress(BrokenPipeError):  # The sweep is gone, and the listener is tidying up.
            print(json.dumps(error), file=answers)
        gc.collect()  # A run's cycles are few but large, which the collector's counts do not see.
        if done == 1:
            gc.freeze()  # Later collections skip the imported libraries, and take no time.


if __name__ == "__main__":
    main()
