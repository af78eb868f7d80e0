"""How models are scored: on the server's test or validation data, or by the nodes on their own."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from dtfl_flower.data.validation import validation_rows
from dtfl_flower.experiment import Experiment
from dtfl_flower.node.own_data import load_own_data
from dtfl_flower.training.evaluation import Evaluator
from strategies.channels.channel import Channel
from strategies.channels.scoring import Score, ask, evaluating_nodes, questions, scores_in
from strategies.incentives.quality import Judge
from strategies.planning.patience import final_wait_s
from strategies.planning.plan import RoundState
from strategies.rounds.algorithm import Algorithm
from strategies.rounds.planned import STRAGGLING
from strategies.submodels.policy import SubModel
from twins.base.arrays import Arrays
from twins.base.errors import InputError

Scorer = Callable[[Arrays, bool], dict[str, Any] | None]
"""Takes the model, and whether its figure is to be the run's last."""


def scorer_for(experiment: Experiment, strategy: Algorithm, channel: Channel) -> Scorer:
    config = experiment.config
    if config.nodes_hold_data:
        return _Federated(strategy, channel, len(experiment.classes), config.nodes.wait_s)
    data, evaluator = experiment.data, Evaluator(experiment.model, config.device, experiment.task)
    return lambda arrays, final: asdict(evaluator(arrays, data.x_test, data.y_test))


@dataclass
class _Federated:
    """The nodes that are free score their held-out examples. The final figure waits for all."""

    strategy: Algorithm
    channel: Channel
    classes: int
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
        scores = scores_in(ask(channel, asked, patient=final))
        self.silent = (self.silent | set(devices.tolist() if final else ())) - scores.keys()
        return (
            self._pooled(dict(sorted(scores.items()))) | {"final": int(final)} if scores else None
        )

    def _pooled(self, scores: dict[int, Score]) -> dict[str, Any]:
        examples = [score.num_examples for score in scores.values()]
        accuracy = [float(score.accuracy) for score in scores.values()]
        loss = [float(score.loss) for score in scores.values()]
        tables = (s.by_class for s in scores.values() if s.by_class.shape[1] == self.classes)
        held, correct, _ = sum(tables, np.zeros((3, self.classes)))
        pooled = {
            "accuracy": float(np.average(accuracy, weights=examples)),
            "loss": float(np.average(loss, weights=examples)),
            "class_examples": held.tolist(),
            "class_correct": correct.tolist(),
            "devices": list(scores),
            "device_examples": list(map(math.ceil, examples)),
            "device_accuracy": accuracy,
            "device_loss": loss,
        }
        if held.any():
            pooled["worst_class_accuracy"] = float((correct[held > 0] / held[held > 0]).min())
        return pooled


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
