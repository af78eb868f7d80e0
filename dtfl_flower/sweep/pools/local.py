"""Runs cells in worker processes on this machine.

The standard pools fail every task when one worker dies, outlive a killed parent, and import the
caller's script again. These workers are plain subprocesses, which do none of that.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from dtfl_flower.config.opt_outs import opted_out_environment
from dtfl_flower.sweep.attempt import ONE_THREAD, Attempt
from dtfl_flower.sweep.cells import Cell

STOP_WAIT_S = 15.0


class LocalPool:
    """Workers start when first needed and stay, so that each loads the data once."""

    def __init__(self, size: int, cores_each: int) -> None:
        self.size, self._cores_each = size, cores_each
        self._idle: queue.SimpleQueue[subprocess.Popen[str]] = queue.SimpleQueue()
        self._workers: list[subprocess.Popen[str]] = []
        self._lock, self._closed = threading.Lock(), False

    def run(self, cell: Cell, attempt: Attempt) -> str:
        worker = self._take()
        assert worker.stdin and worker.stdout
        request = {"values": cell.values, "folder": str(attempt.folder), "cores": self._cores_each}
        request["rule"] = cell.rule.to_json() if cell.rule else ""
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=worker.stdin, flush=True)
        with suppress(json.JSONDecodeError):
            error = str(json.loads(worker.stdout.readline()))
            self._idle.put(worker)
            return error
        _hang_up(worker)
        worker.stdout.close()
        if (code := _wait(worker)) < 0:
            return f"its worker died ({signal.strsignal(-code)}); it may have run out of memory"
        return f"its worker died with exit code {code}"

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._workers:
            _hang_up(worker)
        for worker in self._workers:
            _wait(worker)
        while not self._idle.empty():
            self._idle.get().__exit__(None, None, None)

    def _take(self) -> subprocess.Popen[str]:
        with self._lock:
            if self._closed:
                raise RuntimeError("the pool is closed")
            while not self._idle.empty():
                if (worker := self._idle.get()).poll() is None:
                    return worker
            search_path = os.pathsep.join(os.path.abspath(each) for each in sys.path)  # noqa: PTH100
            worker = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "dtfl_flower.sweep.worker"],
                env={**opted_out_environment(), **ONE_THREAD, "PYTHONPATH": search_path},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # Spared the terminal's signals, it can stop its SuperLink.
            )
            self._workers.append(worker)
            return worker


def _hang_up(worker: subprocess.Popen[str]) -> None:
    assert worker.stdin
    with suppress(BrokenPipeError):
        worker.stdin.close()


def _wait(worker: subprocess.Popen[str]) -> int:
    with suppress(subprocess.TimeoutExpired):
        return worker.wait(STOP_WAIT_S)
    worker.kill()
    return worker.wait()
