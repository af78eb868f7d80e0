"""How models are scored: on the server's test or validation data, or by the nodes on their own."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from dtfl_flower.config.metrics import Goal
from dtfl_flower.data.validation import validation_rows
from dtfl_flower.experiment import Experiment
from dtfl_flower.node.own_data import load_own_data
from dtfl_flower.records.devices import DeviceScore, DeviceScores
from dtfl_flower.running.on_devices import score_on_devices
from dtfl_flower.running.pooling import Pooling
from dtfl_flower.tasks.scores import Evaluation
from dtfl_flower.tasks.scores.classes import CORRECT, EXAMPLES
from dtfl_flower.tasks.scores.scores import Figures
from dtfl_flower.training.evaluation import Evaluator
from strategies.channels.channel import Channel
from strategies.channels.scoring import ask, evaluating_nodes, examples_in, questions
from strategies.incentives.quality import Judge
from strategies.planning.patience import final_wait_s
from strategies.planning.plan import RoundState
from strategies.rounds.algorithm import Algorithm
from strategies.rounds.planned import STRAGGLING
from strategies.submodels.policy import SubModel
from twins.base.arrays import Arrays
from twins.base.errors import InputError

NEED_VARIETY = ("auroc", "r2")
Answers = dict[int, tuple[int, Evaluation | None]]
"""By node: its number of held-out examples, and its evaluation if that is sound."""


class Scorer(Protocol):
    goal: Goal

    def __call__(self, arrays: Arrays, final: bool) -> dict[str, Any] | None:
        """Score a model. `final` says whether its figure is to be the run's last."""

    def on_devices(self, arrays: Arrays) -> DeviceScores:
        """Score the final model on each device's held-out examples. The run's clock has stopped."""


def goal_of(experiment: Experiment) -> Goal:
    """Raise InputError if the task lacks the metric, or no model could reach the target."""
    offered = experiment.task.scores.metrics(experiment.schema.outputs, experiment.input_shape)
    return experiment.config.goal(offered)


def scorer_for(experiment: Experiment, strategy: Algorithm, channel: Channel) -> Scorer:
    config, goal = experiment.config, goal_of(experiment)
    if not config.nodes_hold_data:
        return _Central(experiment, goal)
    form = experiment.schema.outputs, experiment.input_shape
    pooling = Pooling(experiment.task.scores, goal.metric.name, *form)
    return _Federated(strategy, channel, goal, pooling, config.nodes.wait_s, config.fine_tune_steps)


def _recorded(evaluation: Evaluation) -> dict[str, Any]:
    recorded: dict[str, Any] = {"metrics": evaluation.metrics}
    if (held := evaluation.sums.get(EXAMPLES)) is not None:
        correct = evaluation.sums[CORRECT]
        recorded |= {"class_examples": held.tolist(), "class_correct": correct.tolist()}
        recorded["worst_class_accuracy"] = float((correct[held > 0] / held[held > 0]).min())
    return recorded


class _Central:
    def __init__(self, experiment: Experiment, goal: Goal) -> None:
        self.goal, self._experiment, self._data = goal, experiment, experiment.data
        name, y = goal.metric.name, self._data.y_test
        if name in NEED_VARIETY and (y == y[0]).all(0).any():
            raise InputError(f"metric: {name} is undefined, as all test examples have one label")
        self._evaluator = Evaluator(experiment.model, experiment.config.device, experiment.task)

    def __call__(self, arrays: Arrays, final: bool) -> dict[str, Any] | None:
        x, y = self._data.x_test, self._data.y_test
        return _recorded(self._evaluator(arrays, x, y, self.goal.metric.name))

    def on_devices(self, arrays: Arrays) -> DeviceScores:
        return score_on_devices(self._experiment, arrays, self.goal.metric.name)


@dataclass
class _Federated:
    """The nodes that are free score their held-out examples. The final figure waits for all."""

    strategy: Algorithm
    channel: Channel
    goal: Goal
    pooling: Pooling
    wait_s: float
    fine_tune_steps: int = 0
    silent: set[int] = field(default_factory=set)
    """Nodes that were waited for in vain."""

    _last: tuple[Arrays, Answers] | None = None
    """The model that was last scored by all, which need not be sent again."""

    def __call__(self, arrays: Arrays, final: bool) -> dict[str, Any] | None:
        answers = self._ask(arrays, final)
        self._last = (arrays, answers) if final else None
        sound = {device: (count, part) for device, (count, part) in answers.items() if part}
        if not sound:
            return None
        counts, parts = zip(*sound.values(), strict=True)
        return _recorded(self.pooling.pooled(parts)) | {
            "devices": list(sound),
            "device_examples": list(counts),
            "device_metrics": [part.metrics for part in parts],
            "final": int(final),
        }

    def on_devices(self, arrays: Arrays) -> DeviceScores:
        def metrics(answers: Answers) -> dict[int, Figures]:
            return {
                d: own.metrics if own else {"loss": math.inf} for d, (_, own) in answers.items()
            }

        plain = self._last[1] if self._last and self._last[0] is arrays else self._ask(arrays, True)
        steps = self.fine_tune_steps
        tuned = metrics(self._ask(arrays, True, local_steps=steps)) if steps else {}
        scores = [
            DeviceScore(d, plain[d][0], own, tuned.get(d)) for d, own in metrics(plain).items()
        ]
        return DeviceScores(scores, are_own=True)

    def _ask(self, arrays: Arrays, final: bool, **told: Any) -> Answers:
        channel = self.channel
        devices = evaluating_nodes(channel, final)
        wait_s = _round_wait_s(self.strategy.state) if hasattr(self.strategy, "state") else 0.0
        if final:
            devices = np.setdiff1d(devices, list(self.silent.difference(channel.available())))
            wait_s = max(final_wait_s(wait_s), self.wait_s)
        told |= {"held_out": True, "metric": self.goal.metric.name}
        sent = ask(channel, questions(devices, SubModel(arrays), wait_s, **told), patient=final)
        self.silent = (self.silent | set(devices.tolist() if final else ())) - sent.keys()
        answers = {
            device: (math.ceil(examples_in(own)), self.pooling.read(own))
            for device, own in sorted(sent.items())
        }
        for name in (channel.name(device) for device, (_, own) in answers.items() if not own):
            logging.getLogger("dtfl").warning(
                "No evaluation from %s: its sums are impossible or not finite", name
            )
        return answers


def judge_for(experiment: Experiment) -> Judge:
    config, settings = experiment.config, experiment.config.incentive
    if config.nodes_hold_data != bool(settings.validation_data):
        raise InputError(
            "incentive.validation-data: the server needs examples of its own if, and only if, "
            "the nodes hold their own data"
        )
    if settings.validation_data:
        data = load_own_data(settings.validation_data, config, experiment.schema, config.model)
        x, y = data.x_train, data.y_train
    else:
        data = experiment.data
        rows = validation_rows(len(data.y_train), settings, config.seed)
        x, y = data.x_train[rows], data.y_train[rows]
    evaluator = Evaluator(experiment.model, config.device, experiment.task)
    return Judge(lambda arrays: evaluator.load(arrays).logits(x).numpy(), y, settings)


def _round_wait_s(state: RoundState) -> float:
    """A node that was waited for beyond the deadline may take as long again. A question that
    expired would keep it out of the next rounds."""
    deadline_s, slowest_s = state.plan.deadline_s, max(state.arrivals_s.values(), default=0.0)
    return deadline_s if slowest_s <= deadline_s else STRAGGLING * slowest_s
