"""The twin strategy for a Flower app that has its own ClientApp."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from strategies.channel import Channel
from strategies.contract import ARRAYS, CONFIG, LARGEST_REPORT, METRICS, Instruction, printable
from strategies.layout import ModelLayout
from strategies.live import LiveChannel
from strategies.loop import EvaluateFn, Listener, RoundEnded
from strategies.padding import Outline
from strategies.sampling import uniform_sample
from strategies.scoring import ask
from strategies.settings import (
    DEFAULT_DEADLINE_S,
    NodeSettings,
    TwinSettings,
)
from strategies.twin import TwinStrategy
from twins.errors import InputError
from twins.streams import stream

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
        twin = settings.pop("twin", None) or TwinSettings()
        # The app's own evaluation need not score the examples that it trains on, and only the app
        # knows that its weights are new.
        start_width = twin.start_width if "start_width" in twin.model_fields_set else 1.0
        twin = twin.model_copy(update={"scouts": 0, "start_width": start_width})
        super().__init__(layout, twin=twin, **settings)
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
    ) -> Result:
        evaluations: dict[int, MetricRecord] = {}

        def after_round(event: RoundEnded) -> bool | None:
            number, done, invited = event.server_round, event.state.finished, event.outcomes
            _LOG.info("Round %d: %d of %d invited nodes finished", number, len(done), len(invited))
            for note in event.notes:
                _LOG.warning("%s", note)
            config = ConfigRecord({**(evaluate_config or {}), "server-round": number})
            content = RecordDict({ARRAYS: event.arrays, CONFIG: config})
            replies = self._evaluate(self.channel(grid), number, content, timeout)
            if metrics := _mean_metrics(replies):
                evaluations[number] = metrics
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
        )
        result.evaluate_metrics_clientapp = evaluations
        _LOG.info("%s", result)
        return result

    def _evaluate(
        self, channel: Channel, server_round: int, content: RecordDict, timeout_s: float
    ) -> list[Message]:
        if not self._fraction_evaluate:
            return []
        idle, rng = channel.available(), stream(self.policy.seed, "evaluation", server_round)
        devices = uniform_sample(idle, math.ceil(self._fraction_evaluate * len(idle)), rng)
        wait_s = min(self._evaluate_wait_s, timeout_s)
        problems, replies = dict.fromkeys(devices.tolist(), f"no reply within {wait_s:g} s"), []
        for reply in ask(channel, devices, content, wait_s):
            if reply.rejection or reply.message.has_error():
                problems[reply.device] = reply.rejection or reply.message.error.reason or "an error"
            elif not _examples_in(reply.message):
                problems[reply.device] = f"its {METRICS!r} give no positive num-examples"
            else:
                del problems[reply.device]
                replies.append(reply.message)
        for device, problem in problems.items():
            _LOG.warning("No evaluation from %s: %s", channel.name(device), printable(problem))
        return replies


def _examples_in(reply: Message) -> float:
    count = reply.content.metric_records.get(METRICS, MetricRecord()).get("num-examples")
    return count if isinstance(count, int | float) and 0 < count < LARGEST_REPORT else 0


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
