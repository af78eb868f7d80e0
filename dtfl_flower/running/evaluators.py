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
from dtfl_flower.running.pooling import Pooling
from dtfl_flower.tasks.scores import Evaluation
from dtfl_flower.tasks.scores.classes import CORRECT, EXAMPLES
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


class Scorer(Protocol):
    goal: Goal

    def __call__(self, arrays: Arrays, final: bool) -> dict[str, Any] | None:
        """Score a model. `final` says whether its figure is to be the run's last."""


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
    return _Federated(strategy, channel, goal, pooling, config.nodes.wait_s)


def _recorded(evaluation: Evaluation) -> dict[str, Any]:
    recorded: dict[str, Any] = {"metrics": evaluation.metrics}
    if (held := evaluation.sums.get(EXAMPLES)) is not None:
        correct = evaluation.sums[CORRECT]
        recorded |= {"class_examples": held.tolist(), "class_correct": correct.tolist()}
        recorded["worst_class_accuracy"] = float((correct[held > 0] / held[held > 0]).min())
    return recorded


class _Central:
    def __init__(self, experiment: Experiment, goal: Goal) -> None:
        self.goal, self._data = goal, experiment.data
        self._evaluator = Evaluator(experiment.model, experiment.config.device, experiment.task)

    def __call__(self, arrays: Arrays, final: bool) -> dict[str, Any] | None:
        x, y = self._data.x_test, self._data.y_test
        return _recorded(self._evaluator(arrays, x, y, self.goal.metric.name))


@dataclass
class _Federated:
    """The nodes that are free score their held-out examples. The final figure waits for all."""

    strategy: Algorithm
    channel: Channel
    goal: Goal
    pooling: Pooling
    wait_s: float
    silent: set[int] = field(default_factory=set)
    """Nodes that were waited for in vain."""

    def __call__(self, arrays: Arrays, final: bool) -> dict[str, Any] | None:
        channel = self.channel
        devices = evaluating_nodes(channel, final)
        wait_s = _round_wait_s(self.strategy.state) if hasattr(self.strategy, "state") else 0.0
        if final:
            devices = np.setdiff1d(devices, list(self.silent.difference(channel.available())))
            wait_s = max(final_wait_s(wait_s), self.wait_s)
        asked = questions(devices, SubModel(arrays), wait_s, held_out=True)
        answers = ask(channel, asked, patient=final)
        self.silent = (self.silent | set(devices.tolist() if final else ())) - answers.keys()
        parts = {device: self.pooling.read(answers[device]) for device in sorted(answers)}
        sound = {device: part for device, part in parts.items() if part}
        for device in sorted(parts.keys() - sound.keys()):
            logging.getLogger("dtfl").warning(
                "No evaluation from %s: its sums are impossible or not finite", channel.name(device)
            )
        if not sound:
            return None
        return _recorded(self.pooling.pooled(list(sound.values()))) | {
            "devices": list(sound),
            "device_examples": [math.ceil(examples_in(answers[device])) for device in sound],
            "device_metrics": [part.metrics for part in sound.values()],
            "final": int(final),
        }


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
