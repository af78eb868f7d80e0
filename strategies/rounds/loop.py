"""The round loop of every strategy. It yields events and knows nothing of files."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from strategies.channels.channel import Channel
from strategies.channels.waiting import gather
from strategies.planning.plan import RoundState
from strategies.protocol.contract import printable
from strategies.rounds.algorithm import Algorithm
from strategies.rounds.part import Horizon
from twins.base.arrays import Arrays


@dataclass(frozen=True)
class RoundEnded:
    server_round: int
    clock_s: float
    state: RoundState
    notes: tuple[str, ...]
    arrays: Arrays
    evaluation: Mapping[str, Any] | None


def play_rounds(
    algorithm: Algorithm,
    channel: Channel,
    model: Arrays,
    horizon: Horizon,
    evaluate: Callable[[int, Arrays], Mapping[str, Any] | None] = lambda number, model: None,
    first_round: int = 1,
) -> Iterator[RoundEnded]:
    """Waiting for devices between rounds uses up no rounds, and stops at the horizon's clock."""
    algorithm.horizon = horizon
    for server_round in range(first_round, int(horizon.rounds) + 1):
        channel.barred = set().union(*(part.barred() for part in algorithm.parts))
        channel.await_devices(horizon.until_s)
        model = gather(channel, algorithm.play(server_round, model, channel))[0] or model
        state, evaluation = algorithm.state, evaluate(server_round, model)
        notes = tuple(_notes(state, channel))
        yield RoundEnded(server_round, channel.now_s(), state, notes, model, evaluation)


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
