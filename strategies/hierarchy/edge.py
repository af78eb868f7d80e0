"""What an edge asks of its devices in one edge round."""

from dataclasses import replace

import numpy as np

from strategies.channels.channel import FleetView
from strategies.hierarchy.cloud import Assignment, Cloud
from strategies.planning.estimator import times_to_stop_by
from strategies.planning.foresight import Foresight
from strategies.planning.patience import grace_s
from strategies.planning.plan import Planner, RoundPlan, RoundState
from strategies.settings import RoundSettings, TwinSettings
from twins.base.arrays import Floats, Ints
from twins.base.streams import stream
from twins.forecast import Forecast, Outlook, outlook_of
from twins.integrator import phases_energy_j


class EdgePlanner(Planner):
    """Invites the edge's devices that are online, as the cloud ordered."""

    def __init__(self, cloud: Cloud, assigned: Assignment, rounds: RoundSettings) -> None:
        self._cloud, self._estimator, self._assigned = cloud, cloud.estimator, assigned
        self._rounds = rounds
        self._stops = cloud.settings.guidance or rounds.stop_in_time
        self.spent_j: dict[int, float] = {}

    def plan(self, server_round: int, fleet: FleetView) -> RoundPlan:
        assigned, settings = self._assigned, self._cloud.settings
        rows = np.flatnonzero(np.isin(assigned.devices, fleet.available()))
        outlook = self._outlook(fleet, assigned.devices[rows])
        outlook = replace(outlook, link_mbps=outlook.link_mbps * assigned.link_shares[rows, None])
        deadline_s = self._rounds.deadline_s or settings.patience * assigned.planned_s
        self._sent = self._forecast(
            outlook, assigned.levels[rows, None], assigned.clock_shares[rows, None], deadline_s
        )
        return self._plan(server_round, assigned.levels[rows], deadline_s)

    def learn(self, server_round: int, state: RoundState) -> None:
        sent, hardware = self._sent, self._cloud.hardware
        replies = [state.finished.get(device) for device in sent.outlook.devices.tolist()]
        # A real node without a frequency hook runs at its highest frequency, whatever was asked.
        clock_shares = [
            min(max((reply.report.frequency_ghz or np.inf) / hardware.max_ghz, asked / 10), 1)
            if reply
            else asked
            for reply, asked in zip(replies, sent.work.clock_share[:, 0].tolist(), strict=True)
        ]
        work = replace(sent.work, clock_share=np.array(clock_shares)[:, None])
        sent = Forecast.of(sent.outlook, work, sent.uplink, sent.deadline_s)
        for row, (device, reply) in enumerate(
            zip(state.plan.devices.tolist(), replies, strict=True)
        ):
            if not reply or (energy_j := reply.report.energy_j) is None:
                # Whoever missed is taken to have computed for all of the wait.
                compute_s = (reply and reply.report.compute_s) or state.waited_s
                download_s, compute_s, upload_s = np.minimum(
                    [sent.download_s[row, 0], compute_s, sent.upload_s[row, 0]], state.waited_s
                )
                energy_j = float(
                    phases_energy_j(download_s, compute_s, upload_s, clock_shares[row], hardware)
                )
            self.spent_j[device] = self.spent_j.get(device, 0.0) + energy_j
        self._teach(server_round, sent, state)

    def _outlook(self, fleet: FleetView, devices: Ints) -> Outlook:
        return outlook_of(self._estimator.twins, devices, fleet.now_s())

    def _teach(self, server_round: int, sent: Forecast, state: RoundState) -> None:
        self._estimator.calibrate(sent, state)

    def _forecast(
        self, outlook: Outlook, levels: Ints, clock_shares: Floats, deadline_s: float
    ) -> Forecast:
        settings, worst_mbps = self._cloud.settings, outlook.link_mbps.min(initial=np.inf)
        return self._estimator.forecast(
            outlook,
            levels,
            settings.local_steps,
            self._assigned.share,
            deadline_s,
            stop_in_time=self._stops,
            clock_share=clock_shares,
            broadcast_mbps=worst_mbps if self._cloud.broadcasts else np.inf,
        )

    def _plan(self, server_round: int, levels: Ints, deadline_s: float) -> RoundPlan:
        sent, settings = self._sent, self._cloud.settings
        broadcast_mbps = float(sent.work.broadcast_mbps.min(initial=np.inf))
        delayed = not self._rounds.deadline_s and bool(sent.outlook.overhead_s.any())
        return RoundPlan(
            sent.outlook.devices,
            deadline_s,
            self._estimator.widths[levels],
            sent.work.steps[:, 0],
            sent.work.share[:, 0] if sent.uplink.shared else None,
            stop_in_time=self._stops,
            grace_s=grace_s(deadline_s, self._estimator.twins) * delayed,
            told={
                **times_to_stop_by(sent),
                "frequency_ghz": sent.work.clock_share[:, 0] * self._cloud.hardware.max_ghz,
                "edge": self._assigned.edge,
                "broadcast_mbps": broadcast_mbps if broadcast_mbps < np.inf else None,
                "full_batch": settings.full_batch or None,
            },
        )


class GuidedEdgePlanner(EdgePlanner):
    """Looks at fresh readings first. A device that is unlikely to finish as ordered gets the
    highest frequency, then a narrower model; if that will not do, it sits the edge round out."""

    def __init__(
        self,
        cloud: Cloud,
        assigned: Assignment,
        rounds: RoundSettings,
        foresight: Foresight,
        twin: TwinSettings,
    ) -> None:
        super().__init__(cloud, assigned, rounds)
        self._foresight, self._twin = foresight, twin

    def _outlook(self, fleet: FleetView, devices: Ints) -> Outlook:
        self._estimator.refresh(fleet, devices)
        return super()._outlook(fleet, devices)

    def _teach(self, server_round: int, sent: Forecast, state: RoundState) -> None:
        self._foresight.learn(server_round, sent, state)

    def _plan(self, server_round: int, levels: Ints, deadline_s: float) -> RoundPlan:
        if not len(levels):
            return super()._plan(server_round, levels, deadline_s)
        narrowing = np.arange(-1, len(self._estimator.widths))
        options = (levels[:, None] - narrowing.clip(0)).clip(0)
        clock_shares = np.where(narrowing < 0, self._sent.work.clock_share, 1.0)
        outlook = self._sent.outlook
        chance = self._foresight.probability(
            self._forecast(outlook, options, clock_shares, deadline_s)
        )
        likely = chance > self._twin.threshold
        rng = stream(self._rounds.seed, "exploration", server_round, self._assigned.edge)
        invited = likely.any(1) | (rng.random(len(levels)) < self._twin.exploration)
        invited[chance.max(1).argmax()] = True
        rows = np.flatnonzero(invited)
        picks = rows, np.where(likely.any(1), likely.argmax(1), -1)[rows]
        self._sent = self._forecast(
            outlook[rows], options[picks][:, None], clock_shares[picks][:, None], deadline_s
        )
        plan = super()._plan(server_round, options[picks], deadline_s)
        return replace(plan, probability=chance[picks], explored=~likely[picks])
