"""Pulls replies in the background.

A pull blocks while a node is still uploading its arrays, and for long if the node dies midway.
On its own threads, that cannot hold a round past its deadline or hold up all the other replies.
"""

import queue
import threading
from collections.abc import Callable, Iterable
from functools import partial

from flwr.app import Message

from strategies.channels.courier import Courier

GROUPS = 8


class Puller:
    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._in_progress: set[str] = set()
        self._done: queue.SimpleQueue[tuple[list[str], list[Message] | Exception]]
        self._done = queue.SimpleQueue()

    def ask(self, message_ids: Iterable[str]) -> None:
        """Start a pull for those of the ids that no earlier pull is still working on."""
        waiting = [key for key in message_ids if key not in self._in_progress]
        self._in_progress.update(waiting)
        if self._courier.remote:
            if waiting:
                _start(self._look, waiting)
            return
        for group in (waiting[first::GROUPS] for first in range(min(GROUPS, len(waiting)))):
            _start(self._pull, group, partial(self._courier.grid.pull_messages, group))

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

    def _look(self, message_ids: list[str]) -> None:
        """Ask after all the messages in one request, and give each upload a thread of its own."""
        begun: dict[str, Callable[[], Message]] = {}

        def look() -> list[Message]:
            begun.update(self._courier.begun_replies(message_ids))
            return []

        failure = _outcome(look)
        for key, fetch in begun.items():
            _start(self._pull, [key], lambda fetch=fetch: [fetch()])
        self._done.put(([key for key in message_ids if key not in begun], failure))

    def _pull(self, message_ids: list[str], pull: Callable[[], Iterable[Message]]) -> None:
        self._done.put((message_ids, _outcome(pull)))


def _outcome(pull: Callable[[], Iterable[Message]]) -> list[Message] | Exception:
    try:
        return list(pull())
    except (ValueError, KeyError, TypeError):  # A reply that Flower cannot unpack is lost.
        return []
    except Exception as error:  # Raised again on the round's own thread.
        return error


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()
