"""The cloud's plan for a round, from the twins, the reported losses and the energy queues."""

from dataclasses import dataclass, replace

import numpy as np

from strategies.channels.channel import FleetView
from strategies.hierarchy.policies import Policy, hierfavg
from strategies.hierarchy.problem import DETACHED, Problem
from strategies.hierarchy.settings import HierarchySettings
from strategies.planning.estimator import Estimator
from strategies.planning.plan import RoundState, Tiers
from strategies.planning.sampling import MOST_POLLED
from twins.base.arrays import Floats, Ints
from twins.base.errors import InputError
from twins.forecast import Outlook
from twins.integrator import phases_energy_j
from twins.settings import HardwareSettings
from twins.state import LINK
from twins.work import transfer_s

SPEED_DEVIATIONS = 1.5
LARGEST_LOG_IMPORTANCE = 3.0  # From the median, so that no report can outweigh the whole fleet.


def importance_of(losses: Floats, samples: Floats, temperature: float) -> Floats:
    """Return exp(sum of losses / root of samples), cooled and scaled to a mean of 1.

    A device whose loss is unknown (NaN) counts as the median one.
    """
    exponent = losses * np.sqrt(samples / samples.mean()) / temperature
    typical = 0.0 if np.isnan(exponent).all() else np.nanmedian(exponent)
    limit = LARGEST_LOG_IMPORTANCE
    importance = np.exp(np.nan_to_num(exponent - typical).clip(-limit, limit))
    return np.asarray(importance / importance.mean())


@dataclass(frozen=True)
class Assignment:
    """What the cloud tells one edge. Arrays have an entry for each of its devices."""

    edge: int
    devices: Ints
    levels: Ints
    clock_shares: Floats
    link_shares: Floats
    """The link to this edge over the link to the device's strongest, which its twin follows."""
    share: float
    planned_s: float


@dataclass
class Cloud:
    estimator: Estimator
    policy: Policy
    settings: HierarchySettings
    hardware: HardwareSettings
    can_broadcast: bool = True
    deadline_s: float = 0.0

    STATE = ("estimator", "queues_j", "losses")

    def __post_init__(self) -> None:
        self.queues_j: dict[int, float] = {}
        self.losses: dict[int, float] = {}

    @property
    def broadcasts(self) -> bool:
        """Flower sends each real node its own copy, and so does an edge that prunes."""
        return self.can_broadcast and not self.settings.guidance

    def plan(self, server_round: int, fleet: FleetView) -> tuple[Tiers, list[Assignment]] | None:
        outlook = self.estimator.poll(server_round, fleet, MOST_POLLED)
        if not len(devices := outlook.devices):
            return None
        settings, link_shares = self.settings, self._link_shares(devices)
        losses = np.array([self.losses.get(device, np.nan) for device in devices.tolist()])
        importance = importance_of(losses, self.estimator.samples(devices), settings.temperature)
        queue_j = np.array([self.queues_j.get(device, 0.0) for device in devices.tolist()])
        levels = self._levels(outlook)
        job = self.estimator.forecast(outlook, levels[:, None], settings.local_steps, 1, np.inf)
        problem = Problem(
            gain=settings.v * settings.rho * importance,
            energy_price=settings.edge_rounds * queue_j,
            time_price=0.0,
            link_mbps=outlook.link_mbps * link_shares,
            size_bytes=job.work.upload_bytes[:, 0],
            compute_s=np.maximum(job.compute_s[:, 0], 1e-9),
            lead_s=outlook.lead_s[:, 0],
            uplink=self.estimator.uplink,
            hardware=self.hardware,
            broadcast=self.broadcasts,
            latest_s=self.deadline_s / settings.patience or np.inf,
        )
        flat_out = problem.solve(problem.strongest[None], np.ones(1))
        unit_s = settings.latency_unit_s or settings.edge_rounds * float(np.median(flat_out.time_s))
        time_price = settings.v * (1 - settings.rho) * settings.edge_rounds / unit_s
        problem = replace(problem, time_price=time_price)
        budget_j = settings.budget_j or float(np.median(flat_out.energy_j))
        if server_round == 1 and settings.budget_j and self.policy is not hierfavg:
            self._require_feasible(problem, outlook)

        edges, clock_shares = self.policy(problem, budget_j)
        attached = edges != DETACHED
        # Deadlines allow for a device being slower than its twin believes.
        doubt = np.exp(SPEED_DEVIATIONS * np.sqrt(outlook.speed_variance[:, 0]))
        time_s = problem.solve(edges[None], np.where(attached, clock_shares, 1) / doubt).time_s[0]
        assignments = [
            Assignment(
                edge,
                devices[own := edges == edge],
                levels[own],
                clock_shares[own],
                link_shares[own, edge],
                1 / attached.sum(),
                float(time_s[own].max()),
            )
            for edge in np.unique(edges[attached]).tolist()
        ]
        frequency_ghz = np.where(attached, clock_shares * self.hardware.max_ghz, np.nan)
        round_j, spent_j = budget_j * settings.edge_rounds, np.zeros(len(devices))
        return Tiers(
            devices, edges, frequency_ghz, importance, round_j, spent_j, queue_j
        ), assignments

    def learn(self, tiers: Tiers, spent_j: dict[int, float], exchanges: list[RoundState]) -> None:
        """Advance the queues, and note the losses of the model that the round began with."""
        queues_j = {
            device: self.queues_j.get(device, 0.0) + spent_j.get(device, 0.0) - tiers.budget_j
            for device in sorted({*self.queues_j, *spent_j})
        }
        self.queues_j = {device: queue_j for device, queue_j in queues_j.items() if queue_j > 0}
        tiers.spent_j[:] = [spent_j.get(device, 0.0) for device in tiers.devices.tolist()]
        tiers.queue_j[:] = [self.queues_j.get(device, 0.0) for device in tiers.devices.tolist()]
        for state in reversed(exchanges):
            for device, reply in state.finished.items():
                if reply.report.first_loss is not None:
                    self.losses[device] = reply.report.first_loss

    def _link_shares(self, devices: Ints) -> Floats:
        """A device with a single link has one edge in reach, and devices take the edges in turn."""
        if (links_mbps := self.estimator.links_to_edges) is None:
            return np.asarray(np.eye(self.settings.edges)[devices % self.settings.edges])
        return np.asarray(links_mbps[devices] / links_mbps[devices].max(1, keepdims=True))

    def _levels(self, outlook: Outlook) -> Ints:
        """Return each device's widest model that takes no longer than the median's whole one."""
        levels = np.arange(len(self.estimator.widths))
        share, steps = 1 / len(outlook.devices), self.settings.local_steps
        time_s = self.estimator.forecast(outlook, levels, steps, share, np.inf).turnaround_s
        return np.asarray((time_s[:, 1:] <= np.median(time_s[:, -1])).sum(1))

    def _require_feasible(self, problem: Problem, outlook: Outlook) -> None:
        upload_s = transfer_s(problem.size_bytes, outlook.link_mbps[:, 0]).min()
        cheapest_j = float(phases_energy_j(0, 0, upload_s, 0, self.hardware))
        links_known = not np.isnan(outlook.sensors[:, -1, LINK]).any()
        if links_known and self.settings.budget_j < cheapest_j:
            raise InputError(
                f"hierarchy.budget-j = {self.settings.budget_j:g} is below every device's cheapest "
                f"upload: the best placed needs {cheapest_j:.2g} J with the band to itself. "
                "Raise the budget, or use a smaller model"
            )
