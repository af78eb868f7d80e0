"""Asks every device in turn how well the model fits its data, and waits for slow answers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from strategies.channels.channel import Channel
from strategies.channels.orders import Reply
from strategies.channels.scoring import Score, questions, score_of
from strategies.channels.waiting import gather, patiently
from strategies.planning.estimator import Estimator
from strategies.planning.patience import LEAST_PATIENCE_S, SLACK, UNTIMED_PATIENCE_S, patience_s
from strategies.rounds.part import Horizon
from strategies.settings import RoundSettings
from strategies.submodels.policy import SubModel
from twins.base.arrays import Ints
from twins.base.streams import stream
from twins.forecast import outlook_of

SCOUTED_EXAMPLES = 128
QUESTION_TTL_S = 86_400.0
"""A scout's answer counts however late it comes, but Flower needs a limit."""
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


class Scouting:
    """Early scores say little, so a device asked in round r is due again in round 3r, or after two
    passes if that is sooner."""

    STATE = ("asked_in", "due_in", "waiting", "took_s", "sent_s")

    def __init__(self, estimator: Estimator, rounds: RoundSettings, fewest: int) -> None:
        self._estimator, self._rounds, self._fewest = estimator, rounds, fewest
        self.asked_in, self.due_in, self.waiting = np.zeros((3, 0), np.int64)
        """By device. One that was never asked has zeros."""
        self.took_s = np.zeros(0)
        """How long each device's last answer took."""
        self.batches = math.ceil(SCOUTED_EXAMPLES / estimator.policy.batch_size)
        self.sent_s: dict[int, float] = {}
        """When each question that is still open was sent."""
        self._came: list[Reply] = []

    def ask(
        self, server_round: int, channel: Channel, idle: Ints, model: Callable[[], SubModel]
    ) -> Ints:
        """Send the model to those of the `idle` whose turn it is, and return them."""
        self.make_room(int(idle.max(initial=-1)))
        population = len(channel.roster())
        one_pass = max(SHORTEST_PASS, population // self._rounds.cohort_size)
        count = max(self._fewest, math.ceil(population / one_pass))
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
        if len(scouts):
            told = {"server_round": server_round, "local_steps": self.batches}
            channel.send(replace(questions(scouts, model(), QUESTION_TTL_S, **told), lasting=True))
        return scouts

    def follow_up(self, device: int, urgent: bool) -> None:
        """Ask a device again as soon as it is free."""
        self.make_room(device)
        self.due_in[device], self.waiting[device] = 0, URGENT if urgent else EXCUSED

    def wait(self, server_round: int, channel: Channel, horizon: Horizon, needed: Ints) -> None:
        """Wait for the `needed` to be free. After each sixth of the run, also wait for the devices
        that have yet to score a model that was trained for that long."""
        stages, into_stage = divmod(server_round - 1, _stage(horizon))
        reasons = ([URGENT] if into_stage else [URGENT, IN_TURN]) if stages else []
        tickets = self._receive(channel)
        asked = np.array(sorted(tickets), np.int64)
        devices = asked[np.isin(self.waiting[asked], reasons) | np.isin(asked, needed)]
        if not len(devices):
            return
        self._estimator.refresh(channel, devices)
        outlook = outlook_of(self._estimator.twins, devices, channel.now_s())
        job = self._estimator.forecast(outlook, -1, self.batches, 1, np.inf)
        sent_s = [self.sent_s[device] for device in devices.tolist()]
        least_s = np.maximum(LEAST_PATIENCE_S, SLACK * (took_s := self.took_s[devices]))
        least_s[took_s == 0] = UNTIMED_PATIENCE_S
        until_s = np.minimum(sent_s + patience_s(job, least_s), horizon.until_s)
        awaited = [tickets[device] for device in devices.tolist()]
        (came,) = gather(channel, patiently(channel, awaited, devices, until_s))
        self._came += channel.collect(came)
        self.waiting[devices[~np.isin(awaited, came)]] = EXCUSED

    def _receive(self, channel: Channel) -> dict[int, int]:
        """Take in the replies that have come, and return the tickets of the other questions."""
        if tickets := set(channel.lasting().values()):
            self._came += channel.collect(channel.receive(tickets, channel.now_s(), len(tickets)))
        return channel.lasting()

    def take(self, channel: Channel, horizon: Horizon) -> list[Answer]:
        """Return the sound answers that have come since the last call."""
        still_open, answers = self._receive(channel), []
        while self._came:
            reply = self._came.pop(0)
            self.sent_s.pop(reply.device, None)
            self.took_s[reply.device] = reply.elapsed_s
            asked_in = int(self.asked_in[reply.device])
            self.waiting[reply.device] = EXCUSED if asked_in > _stage(horizon) else IN_TURN
            if score := score_of(reply.metrics):
                answers.append(Answer(reply.device, score, asked_in))
        for device in self.sent_s.keys() - still_open.keys():  # The question was lost.
            del self.sent_s[device]
            self.due_in[device] = 0
        return answers

    def make_room(self, device: int) -> None:
        if (missing := device + 1 - len(self.asked_in)) > 0:
            table = np.pad([self.asked_in, self.due_in, self.waiting], [(0, 0), (0, missing)])
            self.asked_in, self.due_in, self.waiting = table
            self.took_s = np.pad(self.took_s, (0, missing))


def _stage(horizon: Horizon) -> float:
    return max(1, np.floor(horizon.rounds / STAGES))
