"""How the global model is scored: on the server's test set, or by the nodes on their own."""

from collections.abc import Callable
from dataclasses import asdict

from flwr.app import ArrayRecord, MetricRecord

from dtfl_flower.experiment import Experiment
from dtfl_flower.learning.evaluation import Evaluator
from strategies.channel import Channel
from strategies.loop import RoundStrategy
from strategies.scoring import ask_for_scores
from strategies.wire import from_record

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
