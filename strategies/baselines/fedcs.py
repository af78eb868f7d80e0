"""FedCS (Nishio and Yonetani, 2019): as many devices as should meet the deadline."""

import bisect
import math

import numpy as np

from strategies.baselines.settings import FedCsSettings
from strategies.channels.channel import FleetView
from strategies.planning.estimator import EstimatingPlanner, Estimator, times_to_stop_by
from strategies.planning.plan import RoundPlan, RoundState
from strategies.planning.sampling import MOST_POLLED
from strategies.settings import RoundSettings
from twins.base.arrays import Floats, Ints
from twins.forecast import Forecast, Outlook


def schedule(ready_s: Floats, upload_s: Floats, deadline_s: float) -> Ints:
    """Return the rows that upload one after another, in order: each time, the one to end first.

    Devices download at their own rates here, so `ready_s` holds the paper's broadcast time too.
    """
    rows, left, elapsed_s = [], np.ones(len(ready_s), bool), 0.0
    while (ends_s := np.where(left, np.maximum(ready_s, elapsed_s) + upload_s, np.inf)).min(
        initial=np.inf
    ) <= deadline_s:
        rows.append(row := int(ends_s.argmin()))
        left[row], elapsed_s = False, ends_s[row]
    return np.array(rows, np.int64)


class FedCsPlanner(EstimatingPlanner):
    def __init__(
        self, estimator: Estimator, rounds: RoundSettings, settings: FedCsSettings
    ) -> None:
        super().__init__(estimator)
        self._rounds, self._settings = rounds, settings
        self._in_turn = estimator.uplink.shared and settings.uploads == "sequential"

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan:
        deadline_s, stops = self._rounds.wait_s, self._rounds.stop_in_time
        fraction = min(math.ceil(self._settings.fraction * len(fleet.available())), MOST_POLLED)
        outlook = self.estimator.poll(server_round, fleet, max(fraction, self._rounds.cohort_size))
        choose = self._sequential if self._in_turn else self._parallel
        sent = choose(outlook, deadline_s * self._settings.time_share)
        if not len(sent.outlook.devices):
            sent = self._trial(outlook, deadline_s)
        if not len(devices := sent.outlook.devices):
            polled = len(outlook.devices)
            reason = f"none of the {polled} polled devices should finish in {deadline_s:.3g} s"
            return RoundPlan.skip(reason, deadline_s)
        self.sent, told = sent, times_to_stop_by(sent)
        if self._in_turn:  # A device that stops in time leaves room for those after it.
            told["upload_s"] = np.cumsum(told["upload_s"][::-1])[::-1]
        return RoundPlan(
            devices, deadline_s, stop_in_time=stops, told={**told, "in_turn": self._in_turn or None}
        )

    def learn(self, server_round: int, state: RoundState) -> None:
        if self._in_turn and self.sent is not None:
            # One slow upload holds up all after it, whose misses then say nothing of them.
            missed = ~np.isin(self.sent.outlook.devices, list(state.finished))
            self.sent = self.sent[~missed | (missed.cumsum() == 1)]
        super().learn(server_round, state)

    def _on_share(self, outlook: Outlook, share: float) -> Forecast:
        steps, rounds = self.estimator.nominal_steps(outlook.devices), self._rounds
        return self.estimator.forecast(
            outlook, -1, steps, share, rounds.wait_s, rounds.stop_in_time
        )

    def _trial(self, outlook: Outlook, within_s: float) -> Forecast:
        """Guesses improve only if somebody is invited, so rule out only links known to be slow."""
        count = min(self._rounds.cohort_size, max(len(outlook.devices), 1))
        job = self._on_share(outlook, 1.0 if self._in_turn else 1 / count)
        least_s = (job.turnaround_s - job.compute_s)[:, 0]
        rows = np.flatnonzero((least_s <= within_s) | ~outlook.links_known[:, 0])
        return job[rows[np.argsort(least_s[rows], kind="stable")[:count]]]

    def _sequential(self, outlook: Outlook, within_s: float) -> Forecast:
        alone = self._on_share(outlook, 1.0)
        return alone[
            schedule((alone.turnaround_s - alone.upload_s)[:, 0], alone.upload_s[:, 0], within_s)
        ]

    def _parallel(self, outlook: Outlook, within_s: float) -> Forecast:
        def too_many(count: int) -> bool:
            return bool((self._on_share(outlook, 1 / count).turnaround_s <= within_s).sum() < count)

        # Each device added narrows everyone's share, so the counts that fit come first.
        count = bisect.bisect_left(range(1, len(outlook.devices) + 1), True, key=too_many)
        forecast = self._on_share(outlook, 1 / max(count, 1))
        return forecast[np.sort(np.argsort(forecast.turnaround_s[:, 0], kind="stable")[:count])]
