"""The twins of a run: polls devices, and prices plans by the twins' formulas."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strategies.channels.channel import FleetView
from strategies.channels.orders import Reply
from strategies.planning.plan import Planner, RoundState
from strategies.planning.sampling import uniform_sample
from strategies.submodels.policy import SubModelPolicy
from strategies.submodels.pricing import work_of
from twins.base.arrays import Arrays, Bools, Floats, Ints
from twins.base.streams import stream
from twins.calibration import Measurements, calibrate
from twins.forecast import Forecast, Outlook, outlook_of
from twins.radio import Uplink
from twins.store import TwinStore
from twins.work import Work, steps_per_epoch

HARMLESS_SMALL = 0.1
UNKNOWN_SAMPLES = 256.0


@dataclass
class Estimator:
    policy: SubModelPolicy
    local_epochs: int = 1
    uplink: Uplink = field(default_factory=Uplink)
    window: int = 8
    full_batch: bool = False
    local_steps: int = 0

    STATE = ("twins", "links_to_edges")

    def __post_init__(self) -> None:
        self.twins = TwinStore(self.window)
        self.links_to_edges: Floats | None = None
        """[device, edge], where devices can reach more than one edge."""
        self.widths = self.policy.widths
        """Those that plans choose from, narrowest first."""
        self._missed: dict[int, Work] = {}
        self._whole = vars(self.policy.layout.cost(None, self.policy.batch_size))

    @property
    def costs(self) -> list[dict[str, Any]]:
        return [vars(self.policy.cost(width)) for width in self.widths.tolist()]

    def poll(self, server_round: int, fleet: FleetView, count: int) -> Outlook:
        """Refresh the twins of up to `count` available devices; return those that hold data."""
        rng = stream(self.policy.seed, "poll", server_round)
        devices = uniform_sample(fleet.available(), count, rng)
        self.refresh(fleet, devices)
        heard = ~np.isnan(self.twins.table["time_s"][devices, -1])
        return outlook_of(self.twins, devices[heard & (self.samples(devices) > 0)], fleet.now_s())

    def with_busy(self, free: Outlook, most: int) -> Outlook:
        """Add the other devices of a small fleet: those free just now are mostly the quick."""
        heard = np.flatnonzero(~np.isnan(self.twins.table["time_s"][:, -1]))
        if len(heard) > most:
            return free
        devices = np.union1d(heard[self.samples(heard) > 0], free.devices)
        return outlook_of(self.twins, devices, float(free.now_s[0, 0]))

    def refresh(self, fleet: FleetView, devices: Ints) -> None:
        self._learn_from_late(fleet)
        self.twins.make_room(devices)
        age_s = fleet.now_s() - self.twins.table["time_s"][devices, -1]
        # A poll may take time, so ask only if there is news.
        if not (age_s < fleet.reading_interval_s).all():
            telemetry = fleet.poll(devices, self.window)
            self.twins.observe(telemetry)
            if (edge_mbps := telemetry.edge_mbps) is not None:
                known = edge_mbps[:0] if self.links_to_edges is None else self.links_to_edges
                self.links_to_edges = np.pad(
                    known, [(0, len(self.twins.table) - len(known)), (0, 0)]
                )
                self.links_to_edges[devices] = edge_mbps

    def samples(self, devices: Ints) -> Floats:
        return self.twins.estimate("samples", devices, UNKNOWN_SAMPLES).round()

    def fullness(self, devices: Ints) -> Floats:
        """Return how much each one's step teaches, up to 1 for half of a usual batch or more.

        A device with a handful of examples is quick, but only learns those by heart. That does
        harm once there are enough of them to set the deadline and fill the cohort."""
        samples = self.samples(devices)
        batches = np.minimum(samples, self.policy.batch_size)
        # The median keeps one device's claim from making all the others count for little.
        usual = np.average(batches, weights=samples.clip(max=10 * np.median(samples)))
        fullness = np.minimum(1, 2 * batches / usual)
        return fullness if (fullness < 1).mean() > HARMLESS_SMALL else np.ones(len(devices))

    def nominal_steps(self, devices: Ints) -> Ints:
        """Return `local-steps`, or else the steps in `local-epochs`, as a column."""
        if self.local_steps:
            return np.full((len(devices), 1), self.local_steps)
        return self._steps_in_epochs(self.samples(devices)[:, None])

    def _steps_in_epochs(self, samples: Floats) -> Ints:
        return self.local_epochs * steps_per_epoch(samples, self.policy.batch_size)

    def _abilities(self, devices: Ints) -> Bools:
        """Return a column for each ability."""
        return self.twins.table["abilities"][devices].T[..., None]

    def forecast(
        self,
        outlook: Outlook,
        level: ArrayLike,
        steps: ArrayLike,
        share: ArrayLike,
        deadline_s: float,
        stop_in_time: bool = False,
        **more_work: ArrayLike,
    ) -> Forecast:
        """Cost plans that broadcast to [device, plan]; `level` indexes `widths`.

        The work is what each device would really do, given the abilities that it has declared.
        """
        costs = {name: column[np.asarray(level)] for name, column in columns_of(self.costs).items()}
        return self.priced(outlook, costs, steps, share, deadline_s, stop_in_time, **more_work)

    def priced(
        self,
        outlook: Outlook,
        costs: Mapping[str, Any],
        steps: ArrayLike,
        share: ArrayLike,
        deadline_s: float,
        stop_in_time: bool = False,
        **more_work: ArrayLike,
    ) -> Forecast:
        """As `forecast`, for sub-models that are given by the fields of their `Cost`."""
        work = work_of(
            costs,
            self._whole,
            self._abilities(outlook.devices),
            self.samples(outlook.devices)[:, None],
            self.policy.batch_size,
            self.local_epochs,
            np.asarray(steps),
            self.full_batch,
            deadline_s if stop_in_time else np.inf,
            share=share,
            **more_work,
        )
        return Forecast.of(outlook, work, self.uplink, deadline_s)

    def calibrate(self, sent: Forecast, state: RoundState) -> None:
        sent = sent[state.timed(sent.outlook.devices)]
        devices = sent.outlook.devices.tolist()
        self._measure(sent, [state.finished.get(device) for device in devices])
        for device, reply in state.finished.items():
            self._count(device, reply.num_examples)
        for row, device in enumerate(devices):
            if device not in state.finished:
                self._missed[device] = sent.work[row : row + 1]

    def _count(self, device: int, examples: float) -> None:
        # Only an invitation can tell that an empty node has gained data, so it stays eligible.
        self.twins.table["samples"][device] = max(examples, 1)

    def _learn_from_late(self, fleet: FleetView) -> None:
        """A late reply is no use to the model, but it turns a miss into a measurement."""
        for reply in fleet.take_late_replies():
            if (work := self._missed.pop(reply.device, None)) is not None:
                outlook = outlook_of(self.twins, np.array([reply.device]), fleet.now_s())
                self._measure(
                    Forecast.of(outlook, work, self.uplink, reply.elapsed_s), [reply], True
                )
                if reply.num_examples:
                    self._count(reply.device, reply.num_examples)

    def _measure(self, sent: Forecast, replies: list[Reply | None], late: bool = False) -> None:
        def column(read: Callable[[Reply], float | None]) -> Floats:
            return np.array([reply and read(reply) for reply in replies], float)

        elapsed_s = column(lambda reply: max(reply.elapsed_s - (reply.report.queued_s or 0), 0))
        sent = self._as_done(sent, column(lambda reply: reply.num_examples)[:, None])
        planned_steps = sent.work.steps[:, 0]
        measured = Measurements(
            elapsed_s,
            np.minimum(column(lambda reply: reply.report.compute_s), elapsed_s),
            np.fmin(column(lambda reply: reply.report.local_steps), planned_steps),
            column(lambda reply: reply.report.energy_j),
        )
        calibrate(self.twins, sent, measured, late)

    def _as_done(self, sent: Forecast, examples: Floats) -> Forecast:
        """A node that runs its own epochs works through the examples that it turns out to hold,
        which the plan may only have guessed."""
        _, limits_steps, _ = self._abilities(sent.outlook.devices)
        recount = ~limits_steps & (examples > 0)
        samples = np.where(recount, examples, sent.work.samples)
        steps = np.where(recount, self._steps_in_epochs(samples), sent.work.steps)
        work = replace(sent.work, samples=samples, steps=steps)
        return Forecast.of(sent.outlook, work, sent.uplink, sent.deadline_s)


def columns_of(rows: Sequence[Mapping[str, Any]]) -> Arrays:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def times_to_stop_by(sent: Forecast) -> dict[str, Floats]:
    """Return what a real device cannot measure, and needs to be told to stop in time."""
    return {"lead_s": sent.as_told.told_lead_s[:, 0], "upload_s": sent.as_told.told_upload_s[:, 0]}


class EstimatingPlanner(Planner):
    """A planner that sets `sent` to what it asked for, so that the twins learn from the round."""

    STATE = ("estimator",)

    def __init__(self, estimator: Estimator) -> None:
        self.estimator = estimator
        self.sent: Forecast | None = None

    def learn(self, server_round: int, state: RoundState) -> None:
        if self.sent is not None:
            self.estimator.calibrate(self.sent, state)
        self.sent = None
