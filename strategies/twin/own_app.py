"""The twin strategy for a Flower app that has its own ClientApp."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from strategies.channels.channel import Channel
from strategies.channels.live import LiveChannel
from strategies.channels.messages import messages_of
from strategies.channels.scoring import ask, evaluating_nodes, examples_in, mean_metrics, questions
from strategies.planning.sampling import uniform_sample
from strategies.protocol.contract import (
    ARRAYS,
    CONFIG,
    LARGEST_REPORT,
    Instruction,
)
from strategies.rounds.loop import RoundEnded
from strategies.settings import (
    DEFAULT_DEADLINE_S,
    NodeSettings,
)
from strategies.submodels.layout import ModelLayout
from strategies.submodels.padding import Outline
from strategies.submodels.policy import SubModel
from strategies.twin.strategy import TwinStrategy
from twins.base.errors import InputError
from twins.base.streams import stream

RESERVED_KEYS = {name.replace("_", "-") for name in Instruction.__annotations__} - {"proximal-mu"}
_COHORT = "use rounds=RoundSettings(cohort_size=...)"
_MEANS = "metrics are averaged by num-examples"
FEDAVG_ARGUMENTS = {
    "fraction_train": _COHORT,
    "min_train_nodes": f"{_COHORT} and min_available_nodes",
    "min_evaluate_nodes": "use fraction_evaluate",
    "weighted_by_key": "report the weight as the metric 'num-examples'",
    "arrayrecord_key": f"name the record {ARRAYS!r}",
    "configrecord_key": f"name the record {CONFIG!r}",
    "train_metrics_aggr_fn": f"{_MEANS}; override aggregate_train for anything else",
    "evaluate_metrics_aggr_fn": f"{_MEANS}; use start's evaluate_fn for anything else",
}
"""What takes the place of those arguments of Flower's `FedAvg` that do not apply."""
_LOG = logging.getLogger("flwr")  # An own app has no run folder, only Flower's log.


class TwinFedAvg(TwinStrategy):
    """Takes the place of Flower's `FedAvg` in an app whose ClientApp has `TwinMod`.

    As `FedAvg` does, it runs the app's federated evaluation, averages its metrics and logs rounds.

    Parameters
    ----------
    layout, **settings
        As for `TwinStrategy`.
    fraction_evaluate
        The share of the idle nodes that evaluate the whole model after each round.
    evaluate_wait_s
        The longest wait for their replies.
    min_available_nodes
        How many nodes to wait for before the first round, for at most `nodes.wait_s`.
    """

    def __init__(
        self,
        layout: ModelLayout,
        *,
        fraction_evaluate: float = 1.0,
        evaluate_wait_s: float = DEFAULT_DEADLINE_S,
        min_available_nodes: int = 2,
        nodes: NodeSettings | None = None,
        **settings: Any,
    ) -> None:
        if found := [f"{n} ({FEDAVG_ARGUMENTS[n]})" for n in settings if n in FEDAVG_ARGUMENTS]:
            raise InputError(f"TwinFedAvg does not take {' or '.join(found)}")
        if not (0 <= fraction_evaluate <= 1 and 0 < evaluate_wait_s < math.inf):
            raise InputError("fraction_evaluate is 0 to 1, and evaluate_wait_s is positive")
        super().__init__(layout, **settings)
        if self._inclusion:  # The app's own evaluation takes the place of scouts.
            self._inclusion.sends_scouts = False
        self._fraction_evaluate, self._evaluate_wait_s = fraction_evaluate, evaluate_wait_s
        self._expected_nodes, self._nodes = min_available_nodes, nodes
        self._outline = Outline.of(layout, self.policy.compresses).to_text()

    def _connect(self, grid: Grid) -> LiveChannel:
        return LiveChannel(grid, self._nodes, self._expected_nodes, through_mod=True)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if taken := RESERVED_KEYS.intersection(config):
            raise InputError(f"train_config: rename {min(taken)!r}, which the strategy sets")
        if {name: tuple(each.shape) for name, each in arrays.items()} != self.policy.layout.shapes:
            raise InputError("initial_arrays is not the state_dict of the model that was described")
        config = ConfigRecord({**config, "outline": self._outline})
        return super().configure_train(server_round, arrays, config, grid)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        *,
        on_round: Callable[[RoundEnded], object] = lambda event: None,
    ) -> Result:
        evaluations: dict[int, MetricRecord] = {}
        channel, heard = self.channel(grid), set[int]()

        def names_of(devices: Iterable[int]) -> str:
            return ", ".join(sorted(map(channel.name, devices)))

        def after_round(event: RoundEnded) -> None:
            number, done, invited = event.server_round, event.state.finished, event.state.outcomes
            _LOG.info("Round %d: %d of %d invited nodes finished", number, len(done), len(invited))
            for note in event.notes:
                _LOG.warning("%s", note)
            answers = self._evaluate(channel, event, evaluate_config or {})
            if metrics := mean_metrics(answers.values()):
                evaluations[number] = MetricRecord(metrics)
                examples, names = sum(map(examples_in, answers.values())), names_of(answers)
                _LOG.info("Round %d was evaluated on %d examples of %s", number, examples, names)
            if self._inclusion:
                self._inclusion.hear_losses(number, _losses_in(answers))
            heard.update(done)
            on_round(event)

        arguments = grid, initial_arrays, num_rounds, timeout, train_config
        result = super().start(*arguments, evaluate_fn=evaluate_fn, on_round=after_round)
        result.evaluate_metrics_clientapp = evaluations
        _LOG.info("%s", result)
        if unheard := set(channel.roster().tolist()) - heard:
            _LOG.warning("No update ever came from %s", names_of(unheard))
        return result

    def _evaluate(
        self, channel: Channel, event: RoundEnded, config: Mapping[str, Any]
    ) -> dict[int, Mapping[str, Any]]:
        if not self._fraction_evaluate:
            return {}
        number, final = event.server_round, event.server_round == self.horizon.rounds
        nodes, rng = (
            evaluating_nodes(channel, final),
            stream(self.policy.seed, "evaluation", number),
        )
        devices = uniform_sample(nodes, math.ceil(self._fraction_evaluate * len(nodes)), rng)
        # In the end, a node may still be at its last work.
        wait_s = min(
            self._evaluate_wait_s + final * event.state.plan.deadline_s, self.horizon.longest_wait_s
        )
        asked = questions(devices, SubModel(event.arrays), wait_s, server_round=number)
        messages = messages_of(asked, map(channel.node_id, devices.tolist()), config)
        return ask(channel, replace(asked, messages=messages), patient=True, log=_LOG.name)


def _losses_in(answers: Mapping[int, Mapping[str, Any]]) -> dict[int, float]:
    """Return the losses of the nodes that give exactly one metric whose name ends in "loss"."""
    losses = {}
    for device, metrics in sorted(answers.items()):
        match [value for key, value in metrics.items() if key.lower().endswith("loss")]:
            case [int(loss) | float(loss)] if 0 <= loss < LARGEST_REPORT:
                losses[device] = float(loss)
    return losses
