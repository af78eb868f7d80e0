"""How models are scored: on the server's test or validation data, or by the nodes on their own."""

from collections.abc import Callable
from dataclasses import asdict

from flwr.app import ArrayRecord, MetricRecord

from dtfl_flower.experiment import Experiment
from dtfl_flower.learning.evaluation import Evaluator
from dtfl_flower.learning.validation import validation_rows
from dtfl_flower.node.own_data import load_own_data
from strategies.channel import Channel
from strategies.incentives.quality import Judge
from strategies.loop import RoundStrategy
from strategies.scoring import ask_for_scores
from strategies.wire import from_record
from twins.errors import InputError

Scorer = Callable[[ArrayRecord], MetricRecord | None]


def scorer_for(experiment: Experiment, strategy: RoundStrategy, channel: Channel) -> Scorer:
    config = experiment.config
    if config.nodes_hold_data:
        return lambda arrays: _federated(channel, arrays, strategy.state.plan.deadline_s)
    data, evaluator = experiment.data, Evaluator(experiment.model, config.device)
    return lambda arrays: MetricRecord(
        asdict(evaluator(from_record(arrays), data.x_test, data.y_test))
    )


def _federated(channel: Channel, arrays: ArrayRecord, wait_s: float) -> MetricRecord | None:
    scores = ask_for_scores(channel, channel.available(), arrays, wait_s, held_out=True).values()
    if not (examples := sum(score.num_examples for score in scores)):
        return None
    return MetricRecord(
        {
            "accuracy": sum(score.num_examples * score.accuracy for score in scores) / examples,
            "loss": sum(score.num_examples * score.loss for score in scores) / examples,
        }
    )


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
    evaluator = Evaluator(experiment.model, config.device)
    return Judge(lambda arrays: evaluator.load(arrays).logits(x).numpy(), y, settings)
