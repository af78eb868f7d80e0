"""Joins the twins to the predictor: answers "what if", and learns from each round."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from predictor.evidence import Evidence
from predictor.features import encode
from predictor.model import Predictor
from predictor.online import OnlineLearner
from predictor.pretraining import Task, starting_predictor
from predictor.settings import PredictorSettings
from strategies.planning.estimator import Estimator
from strategies.planning.plan import RoundState
from twins.base.arrays import Arrays, Floats
from twins.forecast import Forecast
from twins.settings import HardwareSettings
from twins.state import LINK

RULE_MARGIN = 1.1


@dataclass
class Foresight:
    estimator: Estimator
    settings: PredictorSettings = field(default_factory=PredictorSettings)
    hardware: HardwareSettings = field(default_factory=HardwareSettings)
    cache_dir: Path | None = None
    task: Task | None = None

    STATE = ("estimator", "predictor_arrays", "online")

    @property
    def online(self) -> OnlineLearner | None:
        """The learner, if any round has needed it."""
        return vars(self).get("learner")

    @online.setter
    def online(self, nothing: None) -> None:
        """A saved learner is restored in place, once `predictor_arrays` has built it."""

    @property
    def predictor_arrays(self) -> Arrays | None:
        return self.online.predictor.to_arrays() if self.online else None

    @predictor_arrays.setter
    def predictor_arrays(self, saved: Arrays | None) -> None:
        if saved:
            predictor = Predictor.from_arrays(saved, self.settings.features, self.settings.window)
            self.learner = OnlineLearner(predictor, self.estimator.policy.seed)

    @property
    def needs_fixed_deadline(self) -> bool:
        """The seven features do not tell the network the deadline, so it must not change."""
        return self.settings.features == "seven"

    @cached_property
    def learner(self) -> OnlineLearner:
        predictor = starting_predictor(self.settings, self.cache_dir, self.task)
        return OnlineLearner(predictor, self.estimator.policy.seed)

    def outcome(
        self, forecast: Forecast, evidence: Evidence | None = None
    ) -> tuple[Floats, Floats]:
        """Return each plan's chance of finishing, and the steps that it would then have taken."""
        if self.settings.rule:
            fits = RULE_MARGIN * forecast.expected_s <= forecast.working_s
            return fits.astype(float), forecast.expected_steps
        if self.needs_fixed_deadline and self.task is None:
            self.task = self._task_like(forecast)
        inputs = encode(forecast, self.settings.features, self.hardware)
        if evidence is not None:
            evidence.add(self.learner.predictor, forecast, inputs)
        return self.learner.predictor.probabilities(inputs), forecast.expected_steps

    def probability(self, forecast: Forecast, evidence: Evidence | None = None) -> Floats:
        return self.outcome(forecast, evidence)[0]

    def learn(self, server_round: int, sent: Forecast, state: RoundState) -> None:
        """Calibrate the twins and fine-tune the predictor on the plans that were sent."""
        self.estimator.calibrate(sent, state)
        sent = sent[state.timed(sent.outlook.devices)]
        if self.settings.fine_tune and not self.settings.rule and len(sent.outlook.devices):
            sequences = encode(sent, self.settings.features, self.hardware).sequences()
            deadline_s = state.plan.deadline_s
            in_time = [d for d, reply in state.finished.items() if reply.elapsed_s <= deadline_s]
            finished = np.isin(sent.outlook.devices, in_time)
            self.learner.learn(server_round, sequences, finished)

    def save_predictor(self, path: Path) -> None:
        """Save the predictor as it now stands, if any round has needed it."""
        if self.online:
            self.online.predictor.save(path)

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
        delay_s = float(f"{np.median(forecast.outlook.overhead_s):.1g}")
        link_sensor = not np.isnan(forecast.outlook.sensors[..., LINK]).all()
        deadline_s = float(forecast.deadline_s.max())
        return Task(deadline_s, self.estimator.uplink, options, delay_s, link_sensor)
