"""The one loop that waits for replies.

Whatever waits is a generator. It yields a `Wait`, and is resumed with the tickets whose replies
came. So a rule for closing a round reads from top to bottom, and several can share the clock.
"""

from collections.abc import Collection, Generator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from strategies.channels.channel import Channel
from twins.base.arrays import Ints
from twins.state import TELEMETRY_INTERVAL_S

LONGEST_IDLE_S = 60.0


class Wait(NamedTuple):
    """For `wanted` of these tickets' replies, or else until `until_s`."""

    tickets: Collection[int]
    until_s: float
    wanted: int = 1


Result = TypeVar("Result")
Waiting = Generator[Wait, list[int], Result]


def gather(channel: Channel, *tasks: Waiting[Result]) -> list[Result]:
    """Run the tasks side by side to their ends, and return what each returns."""
    results: list[Any] = [None] * len(tasks)
    waits: dict[int, tuple[Wait, list[int]]] = {}

    def resume(task: int, arrivals: Any) -> None:
        try:
            waits[task] = tasks[task].send(arrivals), []
        except StopIteration as end:
            waits.pop(task, None)
            results[task] = end.value

    for task in range(len(tasks)):
        resume(task, None)
    while waits:
        awaited = {t: task for task, (w, got) in waits.items() for t in w.tickets}
        for _, got in waits.values():
            for ticket in got:
                del awaited[ticket]
        fewest = min(wait.wanted - len(got) for wait, got in waits.values())
        came = channel.receive(awaited, min(wait.until_s for wait, _ in waits.values()), fewest)
        for ticket in came:
            waits[awaited[ticket]][1].append(ticket)
        for task, (wait, got) in list(waits.items()):
            if len(got) >= wait.wanted or (len(came) < fewest and wait.until_s <= channel.now_s()):
                resume(task, got)
    return results


def idle_s(wait_s: float) -> float:
    """Return how long a round with no work lasts. Nothing can change before the next readings."""
    return min(max(wait_s, TELEMETRY_INTERVAL_S), LONGEST_IDLE_S)


def idle(channel: Channel, wait_s: float) -> Waiting[None]:
    yield Wait((), channel.now_s() + idle_s(wait_s))


def for_all(tickets: Collection[int], until_s: float) -> Waiting[list[int]]:
    return (yield Wait(tickets, until_s, len(tickets))) if tickets else []


def patiently(
    channel: Channel, tickets: list[int], devices: Ints, until_s: ArrayLike
) -> Waiting[list[int]]:
    """Wait for each device until its own time, which may be far off, or until it has left."""
    awaited, until_s = np.array(tickets, int), np.broadcast_to(until_s, devices.shape)
    came: list[int] = []
    began_s, rows = channel.now_s(), np.arange(len(devices))
    while len(rows := rows[~np.isin(awaited[rows], came)]):
        there, now_s = channel.connected(), channel.now_s()
        if len(rows := rows[np.isin(devices[rows], there) & (until_s[rows] > now_s)]):
            pause_s = max(TELEMETRY_INTERVAL_S, (now_s - began_s) / 10)
            look_s = min(now_s + pause_s, until_s[rows].max())
            came += yield from for_all(awaited[rows].tolist(), float(look_s))
    return came
