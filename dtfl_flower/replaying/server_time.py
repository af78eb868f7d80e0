"""The time in a real run during which the server waited for no update."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from dtfl_flower.records.folder import Run
from strategies.channels.waiting import idle_s

OUTLYING = 5
"""A pause this many times the usual one is a wait for devices, which the fleet accounts for."""


class ServerTime(NamedTuple):
    start_s: float
    """Before round 1: waiting for nodes to connect, and loading code and data."""
    round_s: float
    """Of each round: planning, aggregating, evaluating and recording."""


def server_time(run: Run, exchanges: pd.DataFrame) -> ServerTime:
    rounds, clients = run.rounds.groupby("round").last(), run.clients
    deadline_s = clients["round"].map(rounds.deadline_s)
    waited_s = clients.duration_s.fillna(deadline_s.where(clients.outcome == "late", 0))
    began_s = clients.started_s.groupby(clients["round"]).min().reindex(rounds.index)
    closed_s = (clients.started_s + waited_s).groupby(clients["round"]).max().reindex(rounds.index)
    closed_s = closed_s.clip(upper=rounds.clock_s)
    polling_s = _polling_s(exchanges, rounds.clock_s, began_s)
    before_s = (began_s - rounds.clock_s.shift() - polling_s).clip(lower=0).dropna()
    after_s = (rounds.clock_s - closed_s).dropna()
    # The first evaluation loads code too, which the start accounts for.
    closing_s = _usual(after_s.iloc[1:] if len(after_s) > 1 else after_s)
    round_s = _usual(before_s) + closing_s

    # The start is what lets the replay's second round open when the real one did.
    first = after_s.index[0]
    if (clients.outcome[clients["round"] == first] == "late").any():
        # A device that has yet to be timed may have been waited for beyond the deadline.
        closed_s[first] = max(closed_s[first], rounds.clock_s[first] - closing_s)
    second_s = rounds.clock_s[first] + before_s.get(first + 1, 0)
    wait_s = closed_s[first] - began_s[first] + min(polling_s[first], polling_s.median())
    # A strategy that skips its first rounds will skip them in the replay too.
    skipped_s = sum(idle_s(each) + round_s for each in rounds.deadline_s[rounds.index < first])
    return ServerTime(
        round(max(float(second_s - wait_s - round_s - skipped_s), 0.0), 4), round(round_s, 4)
    )


def _polling_s(exchanges: pd.DataFrame, clock_s: pd.Series, began_s: pd.Series) -> pd.Series:
    """Return how long each round waited for losses before it invited anyone. The simulated clock
    charges that by itself."""
    asked = exchanges[(exchanges.kind == "evaluate") & (exchanges.sent_s < clock_s.max())]
    by_round = asked.groupby(clock_s.index[np.searchsorted(clock_s, asked.sent_s, side="right")])
    until_s = np.minimum(by_round.ended_s.max().reindex(clock_s.index), began_s)
    return (until_s - by_round.sent_s.min().reindex(clock_s.index)).clip(lower=0).fillna(0)


def _usual(pauses_s: pd.Series) -> float:
    return float(pauses_s.clip(upper=OUTLYING * pauses_s.median()).mean()) if len(pauses_s) else 0.0
