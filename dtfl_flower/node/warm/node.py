"""A SuperNode's loop, with a worker for each run in place of a process for each message."""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any, NoReturn

from flwr.app import Message

from dtfl_flower.node.warm.timing import Polling, ServerClock
from dtfl_flower.node.warm.worker import Worker
from strategies.protocol import flower_supernode as flower

FIRST_CHECK_S, LAST_CHECK_S = 5.0, 60.0
"""Flower does not tell a node that a run has ended. It asks, ever less often while all is quiet."""
OVERTIME_S = 60.0
"""How long work may go on after its message has expired. Killing it loses the loaded data."""
_LOG = logging.getLogger("dtfl")


class _ExpiredError(Exception):
    pass


@dataclass
class _Run:
    worker: Worker
    clock: ServerClock = field(default_factory=ServerClock)
    active_s: float = -math.inf
    checked_s: float = -math.inf

    def check_is_due(self, now_s: float) -> bool:
        known_s = max(self.active_s, self.checked_s)
        return now_s - known_s >= min(max(FIRST_CHECK_S, known_s - self.active_s), LAST_CHECK_S)


class WarmNode:
    def __init__(self, link: flower.Link, options: Any) -> None:
        self._link, self._options = link, options
        self._runs: dict[int, _Run] = {}
        self._polling = Polling()

    def serve(self) -> NoReturn:
        try:
            while True:
                time.sleep(self.step())
        finally:
            self.close()

    def step(self) -> float:
        """Answer a message, if there is one. Return how long to pause before the next step."""
        asked_s = time.monotonic()
        try:
            received = self._link.receive()
        except flower.RunEndedError:
            received = None
        if received:
            self._handle(*received)
        else:
            self._polling.note_empty_poll(time.monotonic() - asked_s)
        for run_id in [run_id for run_id in self._runs if self._has_ended(run_id)]:
            self._forget(run_id)
        active_s = max((run.active_s for run in self._runs.values()), default=-math.inf)
        return self._polling.pause_s(time.monotonic() - active_s)

    def close(self) -> None:
        for run in self._runs.values():
            run.worker.stop()

    def _handle(self, head: Message, tree: Any) -> None:
        about = head.metadata
        name = f"Run {about.run_id}, {about.message_type} {about.group_id}".strip()
        try:
            _LOG.info("%s: %s", name, self._answer(head, tree))
        except _ExpiredError:
            _LOG.warning("%s: dropped, as it has expired", name)
        except flower.RunEndedError:
            self._forget(about.run_id)
        except Exception as error:  # One message must not end the node.
            _LOG.warning("%s: dropped: %s", name, error)
        if run := self._runs.get(about.run_id):
            run.active_s = time.monotonic()

    def _answer(self, head: Message, tree: Any) -> str:
        about, received_s = head.metadata, time.monotonic()
        try:
            run = self._runs.get(about.run_id) or self._join(about.run_id)
        except flower.RefusedRunError as refusal:
            reply = flower.Parcel.of(Message(refusal.error, reply_to=head))
            self._link.upload(reply, 0.0, lambda: None)
            return f"refused: {refusal}"
        run.active_s = received_s
        expiry_s = run.clock.expiry_s(about.created_at, about.ttl, received_s)

        def check_expiry(grace_s: float = 0.0) -> None:
            if time.monotonic() > expiry_s + grace_s:
                raise _ExpiredError

        def check_work() -> None:
            check_expiry(OVERTIME_S)
            if self._has_ended(about.run_id):
                raise flower.RunEndedError

        parcel = self._link.download(head, tree, check_expiry)
        self._link.confirm(about.run_id, about.message_id)
        check_expiry()
        started_s = time.monotonic()
        reply = run.worker.answer(parcel, check_work)
        ended_s = time.monotonic()
        self._link.upload(reply, ended_s - started_s, check_expiry)
        if reply.head.has_error():
            return f"failed: {reply.head.error.reason}"
        return (
            f"down {started_s - received_s:.2f} s, work {ended_s - started_s:.2f} s, "
            f"up {time.monotonic() - ended_s:.2f} s"
        )

    def _join(self, run_id: int) -> _Run:
        self._runs[run_id] = _Run(Worker(*self._link.start_of(run_id, self._options)))
        return self._runs[run_id]

    def _has_ended(self, run_id: int) -> bool:
        run = self._runs[run_id]
        if run.check_is_due(time.monotonic()):
            if not self._link.is_running(run_id):
                return True
            run.checked_s = time.monotonic()
        return False

    def _forget(self, run_id: int) -> None:
        if run := self._runs.pop(run_id, None):
            run.worker.stop()
        _LOG.info("Run %d has ended.", run_id)
