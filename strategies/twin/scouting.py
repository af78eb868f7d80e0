"""Asks every device in turn how well the model fits its data, and waits for slow answers."""

import math
from dataclasses import dataclass

import numpy as np

from strategies.channels.channel import Channel
from strategies.channels.patience import looks_s, patience_s
from strategies.channels.scoring import SCOUTING_BATCHES, Score, score_of
from strategies.planning.estimator import Estimator
from strategies.planning.plan import Horizon
from strategies.settings import RoundSettings
from twins.base.arrays import Ints
from twins.base.streams import stream
from twins.forecast import outlook_of

SHORTEST_PASS = 10
"""Rounds. A pass through the fleet takes a third of those within which every device is asked."""
STAGES = 6
IN_TURN, URGENT, EXCUSED = range(3)
"""When the run waits for a device's answer: as a stage ends, before any round, or never."""


@dataclass(frozen=True)
class Answer:
    device: int
    score: Score
    asked_in: int
    took_s: float


class Scouting:
    """Early scores say little, so a device asked in round r is due again in round 3r, or after two
    passes if that is sooner."""

    STATE = ("asked_in", "due_in", "waiting", "sent_s")

    def __init__(self, estimator: Estimator, rounds: RoundSettings, fewest: int) -> None:
        self._estimator, self._rounds, self._fewest = estimator, rounds, fewest
        self.asked_in, self.due_in, self.waiting = np.zeros((3, 0), np.int64)
        """By device. One that was never asked has zeros."""
        self.sent_s: dict[int, float] = {}
        """When each question that is still open was sent."""

    def choose(self, server_round: int, channel: Channel, idle: Ints) -> Ints:
        """Return the devices to ask now, and note that they are asked."""
        self._make_room(int(idle.max(initial=-1)))
        one_pass = max(SHORTEST_PASS, channel.population // self._rounds.cohort_size)
        count = max(self._fewest, math.ceil(channel.population / one_pass))
        known = self.asked_in[idle] > 0
        new, due = idle[~known], idle[known & (self.due_in[idle] <= server_round)]
        rng = stream(self._rounds.seed, "scouts", server_round)
        scouts = np.union1d(
            rng.choice(new, min(count, len(new)), replace=False),
            due[np.argsort(self.due_in[due], kind="stable")[:count]],
        )
        self.asked_in[scouts] = server_round
        self.due_in[scouts] = server_round + 2 * min(server_round, one_pass)
        self.sent_s.update(dict.fromkeys(scouts.tolist(), channel.now_s()))
        return scouts

    def follow_up(self, device: int, urgent: bool) -> None:
        """Ask a device again as soon as it is free."""
        self._make_room(device)
        self.due_in[device], self.waiting[device] = 0, URGENT if urgent else EXCUSED

    def wait(self, server_round: int, channel: Channel, horizon: Horizon, needed: Ints) -> None:
        """Wait for the `needed` to be free. After each sixth of the run, also wait for the devices
        that have yet to score a model that was trained for that long."""
        stages, into_stage = divmod(server_round - 1, _stage(horizon))
        reasons = ([URGENT] if into_stage else [URGENT, IN_TURN]) if stages else []
        asked = np.array(sorted(channel.detached() & self.sent_s.keys()), np.int64)
        devices = asked[np.isin(self.waiting[asked], reasons) | np.isin(asked, needed)]
        if not len(devices):
            return
        self._estimator.refresh(channel, devices)
        outlook = outlook_of(self._estimator.twins, devices, channel.now_s())
        job = self._estimator.forecast(outlook, -1, SCOUTING_BATCHES, 1, np.inf)
        sent_s = [self.sent_s[device] for device in devices.tolist()]
        until_s = np.minimum(sent_s + patience_s(job), horizon.until_s)
        awaited = dict(zip(devices.tolist(), until_s.tolist(), strict=True))
        for look_s in looks_s(channel, awaited):
            channel.await_answers(awaited, look_s)
            for device in awaited.keys() - channel.detached():
                del awaited[device]
        self.waiting[list(channel.detached().intersection(devices.tolist()))] = EXCUSED

    def take(self, channel: Channel, horizon: Horizon) -> list[Answer]:
        """Return the sound answers that have come since the last call."""
        answers = []
        for reply in channel.take_answers():
            self.sent_s.pop(reply.device, None)
            asked_in = int(self.asked_in[reply.device])
            self.waiting[reply.device] = EXCUSED if asked_in > _stage(horizon) else IN_TURN
            if (score := score_of(reply)) and score.num_examples:
                answers.append(Answer(reply.device, score, asked_in, reply.elapsed_s))
        for device in self.sent_s.keys() - channel.detached():  # The question was lost.
            del self.sent_s[device]
            self.due_in[device] = 0
        return answers

    def _make_room(self, device: int) -> None:
        if (missing := device + 1 - len(self.asked_in)) > 0:
            table = np.pad([self.asked_in, self.due_in, self.waiting], [(0, 0), (0, missing)])
            self.asked_in, self.due_in, self.waiting = table


def _stage(horizon: Horizon) -> float:
    return max(1, np.floor(horizon.rounds / STAGES))
