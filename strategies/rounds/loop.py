"""The round loop of every synchronous strategy. It emits events and knows nothing of files."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from strategies.aggregation.mean import Contribution, read_contribution
from strategies.channels.channel import Channel, Reply
from strategies.channels.live import LiveChannel
from strategies.channels.patience import looks_s
from strategies.incentives.layer import Incentives
from strategies.planning.plan import Finished, Horizon, RoundState
from strategies.protocol.contract import UnusableReplyError, Update, printable
from strategies.submodels.layout import ModelLayout
from strategies.submodels.policy import SubModel
from twins.base.errors import InputError
from twins.state import TELEMETRY_INTERVAL_S

LONGEST_IDLE_S = 60.0

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


@dataclass(frozen=True)
class RoundEnded:
    server_round: int
    clock_s: float
    state: RoundState
    notes: tuple[str, ...]
    arrays: ArrayRecord
    evaluation: MetricRecord | None

    @property
    def outcomes(self) -> dict[int, str]:
        return self.state.outcomes


Listener = Callable[[RoundEnded], bool | None]
"""Called after each round; a true result ends the run."""


class RoundStrategy(Strategy):
    """A Flower strategy whose `configure_train` also opens `state`, with the round's deadline."""

    state: RoundState
    live: LiveChannel | None = None
    incentives: Incentives | None = None

    def channel(self, grid: Grid) -> Channel:
        """Return the grid itself if it keeps a clock, or else a wall clock over it."""
        if isinstance(grid, Channel):
            return grid
        if self.live is None or self.live.grid is not grid:
            self.live = LiveChannel(grid)
        return self.live

    @abstractmethod
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]: ...

    def configure_evaluate(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []

    def aggregate_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return None

    def see_horizon(self, horizon: Horizon) -> None:
        """Take note of how long the run is."""

    def summary(self) -> None:
        """Log nothing: a run's folder holds its settings."""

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
        """Run rounds as `Strategy.start` does, each to its own deadline or at most `timeout`.

        Waiting for devices between rounds uses up no rounds, and stops when the clock is `until_s`.
        """
        if evaluate_config:
            raise InputError("evaluate_config: only TwinFedAvg runs an app's federated evaluation")
        channel, result = self.channel(grid), Result(arrays=initial_arrays)
        self.see_horizon(Horizon(num_rounds, until_s))
        if first_round == 1 and evaluate_fn and (metrics := evaluate_fn(0, initial_arrays)):
            result.evaluate_metrics_serverapp[0] = metrics
        for server_round in range(first_round, num_rounds + 1):
            if self.incentives:
                channel.barred = self.incentives.expelled
            channel.await_devices(until_s)
            config = ConfigRecord(dict(train_config or {}))
            messages = self.configure_train(server_round, result.arrays, config, grid)
            replies = self.exchange(channel, messages, timeout)
            arrays, metrics = self.aggregate_train(server_round, replies)
            if self.incentives:
                self.state.payments = self.incentives.settle()
                self.state.expelled = self.incentives.expelled - channel.barred
                channel.announce({each.device: each.payment for each in self.state.payments})
            if arrays is not None:
                result.arrays = arrays
            if metrics is not None:
                result.train_metrics_clientapp[server_round] = metrics
            evaluation = evaluate_fn(server_round, result.arrays) if evaluate_fn else None
            if evaluation is not None:
                result.evaluate_metrics_serverapp[server_round] = evaluation
            event = RoundEnded(
                server_round,
                channel.now_s(),
                self.state,
                tuple(_notes(self.state, channel)),
                result.arrays,
                evaluation,
            )
            if on_round and on_round(event):
                break
        return result

    def exchange(
        self, channel: Channel, messages: list[Message], timeout_s: float
    ) -> list[Message]:
        """Send the invitations, wait, and return the replies that are worth reading."""
        plan = self.state.plan
        wait_s = min(plan.deadline_s, timeout_s)
        if not messages:
            self.idle(channel, wait_s)
            return []
        began_s, waits_s = channel.now_s(), plan.waits_s
        unanswered = {device: began_s + min(each, timeout_s) for device, each in waits_s.items()}
        channel.push([*messages, *self.state.scouting])
        if plan.scouts is not None:
            channel.detach(plan.scouts.tolist())
        replies: list[Message] = []

        def take(reply: Reply) -> None:
            unanswered.pop(reply.device, None)
            if self.note_reply(reply):
                replies.append(reply.message)

        while wanted := min(len(unanswered), (plan.quorum or len(messages)) - len(replies)):
            if (reply := channel.next_reply(began_s + wait_s, wanted)) is None:
                break
            take(reply)
        if overtime := {device for device in unanswered if waits_s[device] > plan.deadline_s}:
            channel.abandon(unanswered.keys() - overtime)
            unanswered = {device: unanswered[device] for device in overtime}
            for look_s in looks_s(channel, unanswered):
                while unanswered and (reply := channel.next_reply(look_s)):
                    take(reply)
        channel.abandon()
        return replies

    def note_reply(self, reply: Reply) -> bool:
        """Record an arrival, an error or a rejection, and say if the reply is worth reading."""
        if reply.message.has_error():
            self.state.errors[reply.device] = reply.message.error.reason or "no reason given"
        elif reply.rejection:
            self.state.rejected[reply.device] = reply.rejection
        else:
            self.state.arrivals_s[reply.device] = reply.elapsed_s
        return reply.device in self.state.arrivals_s

    def accept(
        self,
        device: int,
        read: Callable[[], Update],
        layout: ModelLayout,
        sent: SubModel | None = None,
    ) -> tuple[Update, Contribution] | None:
        """Check a reply against the model or sub-model sent. Record it as finished or rejected."""
        state = self.state
        mask, pruned = (sent.mask, bool(sent.ratio_after_training)) if sent else (None, False)
        try:
            update = read()
            checked = read_contribution(
                update.arrays, layout, mask, pruned, state.plan.own_classes_only
            )
        except UnusableReplyError as error:
            state.rejected[device] = str(error)
            return None
        elapsed_s = state.arrivals_s.get(device, state.waited_s)
        state.finished[device] = Finished(elapsed_s, update.num_examples, update.report)
        return update, checked

    def idle(self, channel: Channel, wait_s: float) -> None:
        """Let a round with no work pass. Nothing can change before the next readings."""
        channel.next_reply(channel.now_s() + min(max(wait_s, TELEMETRY_INTERVAL_S), LONGEST_IDLE_S))


def training_metrics(state: RoundState) -> MetricRecord:
    replies = state.finished.values()
    loss = sum(reply.num_examples * (reply.report.loss or 0.0) for reply in replies)
    return MetricRecord({"train_loss": loss / sum(reply.num_examples for reply in replies)})


def _notes(state: RoundState, channel: Channel) -> Iterable[str]:
    plan = state.plan
    if not len(plan.devices):
        yield f"Skipped: {plan.skip_reason or 'no device was free to take part'}."
    elif not state.finished and not state.timed(plan.devices).all():
        yield "No usable update came; the model is unchanged."
    elif not state.finished:
        yield (
            f"None of the {len(plan.devices)} invited devices delivered an update within the "
            f"deadline of {plan.deadline_s:.3g} s; the model is unchanged."
        )
    elif state.finished.keys() <= state.screened_out:
        yield "Screening left out every update; the model is unchanged."
    if state.expelled:
        yield f"Expelled: {', '.join(map(channel.name, sorted(state.expelled)))}."
    for what, reasons in (("failed", state.errors), ("was rejected", state.rejected)):
        if reasons:
            device = min(reasons)
            others = f" (and {len(reasons) - 1} more)" if len(reasons) > 1 else ""
            reason = printable(reasons[device])
            yield f"The reply of {channel.name(device)}{others} {what}: {reason}"
