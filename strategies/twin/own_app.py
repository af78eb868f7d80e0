"""The twin strategy for a Flower app that has its own ClientApp."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from strategies.channels.channel import Channel
from strategies.channels.live import LiveChannel
from strategies.channels.scoring import ask
from strategies.planning.sampling import uniform_sample
from strategies.protocol.contract import (
    ARRAYS,
    CONFIG,
    LARGEST_REPORT,
    METRICS,
    Instruction,
    printable,
)
from strategies.rounds.loop import EvaluateFn, Listener, RoundEnded
from strategies.settings import (
    DEFAULT_DEADLINE_S,
    NodeSettings,
)
from strategies.submodels.layout import ModelLayout
from strategies.submodels.padding import Outline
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
        self._outline = Outline.of(layout).to_text()

    def channel(self, grid: Grid) -> Channel:
        if not isinstance(grid, Channel) and (self.live is None or self.live.grid is not grid):
            self.live = LiveChannel(grid, self._nodes, self._expected_nodes, through_mod=True)
        return super().channel(grid)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if taken := RESERVED_KEYS.intersection(config):
            raise InputError(f"train_config: rename {min(taken)!r}, which the strategy sets")
        if {name: tuple(each.shape) for name, each in arrays.items()} != self.policy.layout.shapes:
            raise InputError("initial_arrays is not the state_dict of the model that was described")
        config = ConfigRecord({**config, "outline": self._outline})
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        arrays, _ = super().aggregate_train(server_round, replies)
        accepted = {self._fleet.node_id(device) for device in self.state.finished}
        return arrays, _mean_metrics(r for r in replies if r.metadata.src_node_id in accepted)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
        *,
        on_round: Listener | None = None,
        first_round: int = 1,
        until_s: float = math.inf,
    ) -> Result:
        evaluations: dict[int, MetricRecord] = {}
        channel, heard = self.channel(grid), set[int]()

        def names_of(devices: Iterable[int]) -> str:
            return ", ".join(sorted(map(channel.name, devices)))

        def after_round(event: RoundEnded) -> bool | None:
            number, done, invited = event.server_round, event.state.finished, event.outcomes
            _LOG.info("Round %d: %d of %d invited nodes finished", number, len(done), len(invited))
            for note in event.notes:
                _LOG.warning("%s", note)
            final = number == num_rounds
            config = ConfigRecord({**(evaluate_config or {}), "server-round": number})
            content = RecordDict({ARRAYS: event.arrays, CONFIG: config})
            replies = self._evaluate(channel, number, content, timeout, final)
            if metrics := _mean_metrics(replies.values()):
                evaluations[number] = metrics
                examples, names = sum(map(_examples_in, replies.values())), names_of(replies)
                _LOG.info("Round %d was evaluated on %d examples of %s", number, examples, names)
            if self._inclusion:
                self._inclusion.hear_losses(number, _losses_in(replies))
            heard.update(done)
            return on_round(event) if on_round else None

        result = super().start(
            grid,
            initial_arrays,
            num_rounds,
            timeout,
            train_config,
            evaluate_fn=evaluate_fn,
            on_round=after_round,
            first_round=first_round,
            until_s=until_s,
        )
        result.evaluate_metrics_clientapp = evaluations
        _LOG.info("%s", result)
        if unheard := set(channel.roster().tolist()) - heard:
            _LOG.warning("No update ever came from %s", names_of(unheard))
        return result

    def _evaluate(
        self,
        channel: Channel,
        server_round: int,
        content: RecordDict,
        timeout_s: float,
        final: bool,
    ) -> dict[int, Message]:
        if not self._fraction_evaluate:
            return {}
        nodes, wait_s = channel.available(), self._evaluate_wait_s
        if final:
            nodes = np.union1d(nodes, channel.connected())
            wait_s += self.state.plan.deadline_s  # A node may still be at its last work.
        rng, wait_s = stream(self.policy.seed, "evaluation", server_round), min(wait_s, timeout_s)
        devices = uniform_sample(nodes, math.ceil(self._fraction_evaluate * len(nodes)), rng)
        problems, replies = dict.fromkeys(devices.tolist(), f"no reply within {wait_s:g} s"), {}
        for reply in ask(channel, devices, content, wait_s, watch=final):
            if reply.rejection or reply.message.has_error():
                problems[reply.device] = reply.rejection or reply.message.error.reason or "an error"
            elif not _examples_in(reply.message):
                problems[reply.device] = f"its {METRICS!r} give no positive num-examples"
            else:
                del problems[reply.device]
                replies[reply.device] = reply.message
        for device, problem in problems.items():
            _LOG.warning("No evaluation from %s: %s", channel.name(device), printable(problem))
        return replies


def _examples_in(reply: Message) -> float:
    count = reply.content.metric_records.get(METRICS, MetricRecord()).get("num-examples")
    return count if isinstance(count, int | float) and 0 < count < LARGEST_REPORT else 0


def _losses_in(replies: Mapping[int, Message]) -> dict[int, float]:
    """Return the losses of the nodes that give exactly one metric whose name ends in "loss"."""
    losses = {}
    for device, reply in sorted(replies.items()):
        metrics = reply.content.metric_records[METRICS]
        match [value for key, value in metrics.items() if key.lower().endswith("loss")]:
            case [int(loss) | float(loss)] if 0 <= loss < LARGEST_REPORT:
                losses[device] = float(loss)
    return losses


def _mean_metrics(replies: Iterable[Message]) -> MetricRecord | None:
    """Average each metric by examples, over the replies that give a finite value for it."""
    given: defaultdict[str, list[tuple[Any, float]]] = defaultdict(list)
    for reply in filter(_examples_in, replies):
        for key, value in reply.content.metric_records[METRICS].items():
            if key != "num-examples" and (np.abs(np.array(value, float)) < LARGEST_REPORT).all():
                given[key].append((value, _examples_in(reply)))
    means = MetricRecord()
    for key, pairs in given.items():
        alike = (pair for pair in pairs if np.shape(pair[0]) == np.shape(pairs[0][0]))
        values, weights = zip(*alike, strict=True)
        means[key] = np.average(values, 0, weights).tolist()
    return means or None
