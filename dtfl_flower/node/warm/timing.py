"""When a node asks for messages, and when one has expired. Times are on the node's own clock."""

import math
import statistics
from collections import deque

QUICKEST_S = 0.02
STEADY_S = 0.25
SLOWEST_S = 3.0
"""As a stock SuperNode."""
COURTESY = 50
"""How many times longer a node pauses than it has queued at the SuperLink."""


class Polling:
    """Asks often just after a message, as the next round is near, and ever less often after that.

    A SuperLink that is slow to answer has many nodes, so they then make room for each other.
    """

    def __init__(self) -> None:
        self._least_s = math.inf
        self._recent_s: deque[float] = deque(maxlen=9)

    def note_empty_poll(self, took_s: float) -> None:
        self._least_s = min(self._least_s, took_s)
        self._recent_s.append(took_s)

    def pause_s(self, quiet_s: float) -> float:
        queued_s = statistics.median(self._recent_s) - self._least_s if self._recent_s else 0.0
        steady_s = max(STEADY_S, quiet_s / 20, COURTESY * queued_s)
        return max(QUICKEST_S, min(quiet_s / 5, steady_s, SLOWEST_S))


class ServerClock:
    """Places the server's times on the node's clock, which may be set quite differently.

    The freshest of the last messages is taken to have come at once, so no expiry is too early.
    """

    def __init__(self) -> None:
        self._lags_s: deque[float] = deque(maxlen=16)

    def expiry_s(self, created_at: float, ttl_s: float, now_s: float) -> float:
        self._lags_s.append(now_s - created_at)
        return created_at + min(self._lags_s) + ttl_s
