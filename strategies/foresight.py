"""Joins the twins to the predictor: polls, answers "what if", and learns from each round."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from predictor.features import encode
from predictor.online import OnlineLearner
from predictor.pretraining import Task, starting_predictor
from predictor.settings import PredictorSettings
from strategies.channel import FleetView
from strategies.fedavg import uniform_sample
from strategies.plan import Finished, RoundState
from strategies.submodels import SubModelPolicy
from twins.calibration import Measurements, calibrate
from twins.forecast import Forecast, Outlook, outlook_of
from twins.radio import Uplink
from twins.settings import HardwareSettings
from twins.state import TELEMETRY_INTERVAL_S, Floats, Ints
from twins.store import TwinStore
from twins.streams import stream
from twins.work import Work, steps_per_epoch

UNKNOWN_SAMPLES = 256.0


@dataclass
class Estimator:
    """The twins of a run, and the cost of any plan by their formulas."""

    policy: SubModelPolicy
    local_epochs: int = 1
    uplink: Uplink = field(default_factory=Uplink)
    window: int = 8

    def __post_init__(self) -> None:
        self.twins = TwinStore(self.window)
        self.widths = self.policy.widths
        self.costs = [asdict(self.policy.cost(width)) for width in self.widths]
        self._cost_columns = {key: np.array([c[key] for c in self.costs]) for key in self.costs[0]}

    def poll(self, server_round: int, fleet: FleetView, count: int) -> Outlook:
        """Refresh the twins of up to `count` available devices; return those that hold data."""
        rng = stream(self.policy.seed, "poll", server_round)
        devices = uniform_sample(fleet.available(), count, rng)
        self.twins.make_room(devices)
        age_s = fleet.now_s() - self.twins.table["time_s"][devices, -1]
        if not (age_s < TELEMETRY_INTERVAL_S).all():  # A poll takes time, so ask only for news.
            self.twins.observe(fleet.poll(devices, self.window))
        return outlook_of(self.twins, devices[self.samples(devices) > 0], fleet.now_s())

    def samples(self, devices: Ints) -> Floats:
        return self.twins.estimate("samples", devices, UNKNOWN_SAMPLES).round()

    def nominal_steps(self, devices: Ints) -> Ints:
        """Return the steps in `local-epochs`, as a column."""
        per_epoch = steps_per_epoch(self.samples(devices), self.policy.batch_size)
        return self.local_epochs * per_epoch[:, None]

    def forecast(
        self,
        outlook: Outlook,
        level: ArrayLike,
        steps: ArrayLike,
        share: ArrayLike,
        deadline_s: float,
        stop_in_time: bool = False,
    ) -> Forecast:
        """Cost plans that broadcast to [device, plan]; `level` indexes `widths`."""
        work = Work.of(
            **{name: column[np.asarray(level)] for name, column in self._cost_columns.items()},
            samples=self.samples(outlook.devices)[:, None],
            batch_size=self.policy.batch_size,
            steps=steps,
            share=share,
            budget_s=deadline_s if stop_in_time else np.inf,
        )
        return Forecast.of(outlook, work, self.uplink, deadline_s)

    def calibrate(self, sent: Forecast, state: RoundState) -> None:
        replies = [state.finished.get(device) for device in sent.outlook.devices.tolist()]

        def column(read: Callable[[Finished], float | None]) -> Floats:
            return np.array([reply and read(reply) for reply in replies], float)

        elapsed_s = column(lambda reply: reply.elapsed_s)
        planned_steps = sent.work.steps[:, 0]
        measured = Measurements(
            elapsed_s,
            np.minimum(column(lambda reply: reply.report.compute_s), elapsed_s),
            np.fmin(column(lambda reply: reply.report.local_steps), planned_steps),
            column(lambda reply: reply.report.energy_j),
        )
        calibrate(self.twins, sent, measured)
        for device, reply in state.finished.items():
            self.twins.table["samples"][device] = reply.num_examples


@dataclass
class Foresight:
    estimator: Estimator
    settings: PredictorSettings = field(default_factory=PredictorSettings)
    hardware: HardwareSettings = field(default_factory=HardwareSettings)
    cache_dir: Path | None = None
    task: Task | None = None

    @property
    def needs_fixed_deadline(self) -> bool:
        """The seven features do not tell the network the deadline, so it must not change."""
        return self.settings.features == "seven"

    @cached_property
    def learner(self) -> OnlineLearner:
        predictor = starting_predictor(self.settings, self.cache_dir, self.task)
        return OnlineLearner(predictor, self.estimator.policy.seed)

    def probability(self, forecast: Forecast) -> Floats:
        if self.needs_fixed_deadline and self.task is None:
            self.task = self._task_like(forecast)
        return self.learner.predictor.probabilities(
            encode(forecast, self.settings.features, self.hardware)
        )

    def learn(self, server_round: int, sent: Forecast, state: RoundState) -> None:
        """Calibrate the twins and fine-tune the predictor on the plans that were sent."""
        self.estimator.calibrate(sent, state)
        if self.settings.fine_tune:
            sequences = encode(sent, self.settings.features, self.hardware).sequences()
            finished = np.isin(sent.outlook.devices, list(state.finished))
            self.learner.learn(server_round, sequences, finished)

    def save_predictor(self, path: Path) -> None:
        """Save the predictor as it now stands, if any round has needed it."""
        if "learner" in vars(self):
            self.learner.predictor.save(path)

    def _task_like(self, forecast: Forecast) -> Task:
        """Describe the run's typical work, coarsely, so that similar runs share a cache entry."""
        work = forecast.work
        job = {
            "samples": self.estimator.policy.batch_size,
            "batch_size": self.estimator.policy.batch_size,
            "steps": int(np.median(work.steps)),
            "budget_s": float(work.budget_s.max()),
        }
        options = tuple({**cost, **job} for cost in self.estimator.costs)
        return Task(float(forecast.deadline_s.max()), self.estimator.uplink, options)
