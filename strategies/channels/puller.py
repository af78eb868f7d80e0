"""Pulls replies in the background.

A pull blocks while a node is still uploading its arrays, and for long if the node dies midway.
On its own threads, that cannot hold a round past its deadline or hold up all the other replies.
"""

import queue
import threading
from collections.abc import Iterable

from flwr.app import Message
from flwr.serverapp import Grid

GROUPS = 8


class Puller:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._in_progress: set[str] = set()
        self._done: queue.SimpleQueue[tuple[list[str], list[Message] | Exception]]
        self._done = queue.SimpleQueue()

    def ask(self, message_ids: Iterable[str]) -> None:
        """Start a pull for those of the ids that no earlier pull is still working on."""
        waiting = [key for key in message_ids if key not in self._in_progress]
        self._in_progress.update(waiting)
        for group in range(min(GROUPS, len(waiting))):
            threading.Thread(target=self._pull, args=(waiting[group::GROUPS],), daemon=True).start()

    def collect(self, timeout_s: float) -> list[Message] | None:
        """Return the replies of the next pull to end, which may be none; None on timeout."""
        try:
            message_ids, result = self._done.get(timeout=max(timeout_s, 0))
        except queue.Empty:
            return None
        self._in_progress.difference_update(message_ids)
        if isinstance(result, Exception):
            raise result
        return result

    def _pull(self, message_ids: list[str]) -> None:
        result: list[Message] | Exception
        try:
            result = list(self._grid.pull_messages(message_ids))
        except (ValueError, KeyError, TypeError):  # A reply that Flower cannot unpack is lost.
            result = []
        except Exception as error:  # Raised again on the round's own thread.
            result = error
        self._done.put((message_ids, result))
