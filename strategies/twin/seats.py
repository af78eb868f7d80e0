"""Keeps a seat in every round for a device that holds what the model has not learnt."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from strategies.aggregation.aggregator import Aggregator, Mean, Updates
from strategies.rounds.part import Horizon
from strategies.twin.class_tally import ClassTally
from strategies.twin.neglect import HARMLESS_LOSS
from strategies.twin.scouting import Answer
from twins.base.arrays import Floats, Ints

OUTLYING_FACTOR, OUTLYING_LOSS = 3.0, 1.0
"""A loss stands out beyond this many times the usual one, and this much more."""
TELLING_SHARE = 0.1
"""Or if the excess, over all of the device's data, adds this share to the whole fleet's loss."""
FIRST_TERM = 30
PROGRESS = 0.8
"""A term has helped if it left the device at most this share of its loss."""
CLOSING_SHARE = 1 / 3
SEATS_PER_CLASS = 3
MOST_FAILURES = 3
CATCHING_UP = 1.5
LEAST_WEIGHT, LARGEST_WEIGHT, LARGEST_TOTAL_WEIGHT = 0.05, 0.25, 0.6
"""Bounds on the share of the mean that seats bring, whatever devices say of their losses."""
LEAST_FREE_SHARE = 0.05


class Reserved(Aggregator):
    """Some devices' updates make up given shares of the mean, and the others share the rest."""

    def __init__(self, shares: dict[int, float], inner: Aggregator) -> None:
        self._shares, self._inner, self._others = shares, inner, 0.0
        self._seated: list[Updates] = []

    def add(self, block: Updates) -> None:
        if (seated := np.isin(block.devices, list(self._shares)) & (block.weights > 0)).any():
            self._seated += block[seated].singly()
            block = block[~seated]
        self._inner.add(block)
        self._others += block.weights.sum()

    def result(self) -> Mean | None:
        shares = np.array([self._shares[each.devices[0]] for each in self._seated])
        weights = shares * (self._others or 1) / max(1 - shares.sum(), LEAST_FREE_SHARE)
        return self._inner.result_of(map(Updates.weighing, self._seated, weights))


class Seat(NamedTuple):
    first_round: int
    term: int
    """In rounds. It is 0 once a whole term has not helped."""
    first_loss: float
    last_loss: float
    classes: list[int]
    """Those that it was seated for."""
    absent: bool = False
    """It failed to deliver, and has not answered since."""
    failures: int = 0
    """How many times in a row it has failed to deliver."""

    def in_term(self, server_round: int) -> bool:
        return server_round <= self.first_round + self.term


def outlying_loss(usual: float, share: float) -> float:
    """Return the loss beyond which a device with this share of the fleet's data stands out."""
    telling = usual + max(HARMLESS_LOSS, TELLING_SHARE * usual / share)
    return min(OUTLYING_FACTOR * usual + OUTLYING_LOSS, telling)


class Seats:
    """A seat lasts for a term, which doubles each time that the device proves to need another."""

    STATE = ("saved", "tally", "suspects")

    def __init__(self) -> None:
        self.of: dict[int, Seat] = {}
        self.tally = ClassTally()
        self.suspects: list[int] = []
        """Devices whose last loss stood out. Once may be a bad batch or a swing of the model."""

    @property
    def saved(self) -> Mapping[int, Sequence[Any]]:
        return self.of

    @saved.setter
    def saved(self, saved: Mapping[int, Sequence[Any]]) -> None:
        self.of = {device: Seat(*fields) for device, fields in saved.items()}

    def holders(self, server_round: int, horizon: Horizon) -> Ints:
        """Those whose term is over come back for the last rounds, so that nothing is forgotten."""
        closing = server_round > (1 - CLOSING_SHARE) * horizon.rounds
        valid = {device: seat for device, seat in self.of.items() if seat.term and not seat.absent}
        return np.array(
            [d for d in sorted(valid) if closing or valid[d].in_term(server_round)], int
        )

    def weights(self, devices: Ints) -> Floats:
        """Give a class that nobody else teaches a little more than it weighs in balanced data."""
        classes = [self.of[device].classes for device in devices.tolist()]
        holders = Counter(each for own in classes for each in own)
        shares = np.array([sum(CATCHING_UP / holders[each] for each in own) for own in classes])
        weights = (shares / max(1, self.tally.classes)).clip(LEAST_WEIGHT, LARGEST_WEIGHT)
        return np.asarray(weights * min(1, LARGEST_TOTAL_WEIGHT / weights.sum()))

    def hear(self, server_round: int, answer: Answer, bar: float) -> None:
        """`bar` is its `outlying_loss` in the round when the device was asked."""
        device, loss = answer.device, answer.score.loss
        present = (s for s in self.of.values() if s.in_term(server_round) and not s.absent)
        taught = Counter(each for seat in present for each in seat.classes)
        classes = [each for each in self.tally.neglected(answer) if taught[each] < SEATS_PER_CLASS]
        if self._stands_out_again(device, loss, bar) or classes:
            self._seat(server_round, device, loss, classes)
        # A link may carry scores and no update, and each try keeps a round waiting.
        if device in self.of and self.of[device].failures < MOST_FAILURES:
            self._change(device, absent=False)

    def in_doubt(self, answer: Answer) -> bool:
        """Say whether it takes another score to tell if a device needs a seat."""
        early = answer.asked_in <= FIRST_TERM and self.tally.doubtful(answer).any()
        return answer.device not in self.of and bool(early or answer.device in self.suspects)

    def note_loss(self, server_round: int, device: int, loss: float, bar: float) -> None:
        """Take in the loss that a device found, as it does before it trains."""
        self._change(device, last_loss=loss, absent=False, failures=0)
        if self._stands_out_again(device, loss, bar):
            self._seat(server_round, device, loss, [])

    def note_absence(self, device: int) -> None:
        self._change(device, absent=True, failures=self.of[device].failures + 1)

    def _change(self, device: int, **fields: Any) -> None:
        if seat := self.of.get(device):
            self.of[device] = seat._replace(**fields)

    def _stands_out_again(self, device: int, loss: float, bar: float) -> bool:
        before, now = device in self.suspects, loss > bar
        if now != before:
            self.suspects = sorted({*self.suspects} ^ {device})
        return now and before

    def _seat(self, server_round: int, device: int, loss: float, classes: list[int]) -> None:
        seat = self.of.setdefault(device, Seat(server_round, FIRST_TERM, loss, 0.0, []))
        if seat.term and not seat.in_term(server_round):
            # Labels that contradict the others' are never learnt, and nor is a false report.
            term = 2 * seat.term if seat.last_loss <= PROGRESS * seat.first_loss else 0
            self._change(device, first_round=server_round, term=term, first_loss=loss)
        self._change(device, classes=sorted({*seat.classes, *classes}))
