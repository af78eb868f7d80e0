"""Runs one of Flower's own strategies, unchanged, in our round loop."""

import logging
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.exception import AggregationError, InconsistentMessageReplies
from flwr.serverapp.strategy import FedAvg, Strategy

from strategies.aggregation.mean import as_type, precise
from strategies.channels.channel import EXPIRY_GRACE_S
from strategies.faces.buffers import BufferRule
from strategies.planning.plan import RoundPlan, RoundState
from strategies.protocol.contract import ARRAYS, Update
from strategies.protocol.wire import from_record, to_record
from strategies.rounds.loop import RoundStrategy
from strategies.settings import RoundSettings
from strategies.submodels.layout import ModelLayout
from twins.base.arrays import Arrays
from twins.base.errors import InputError
from twins.base.streams import stream


class _IdleNodes:
    """The grid, listing only the nodes that can take work, in an order that never varies."""

    def __init__(self, grid: Grid, node_ids: list[int]) -> None:
        self._grid, self._node_ids = grid, node_ids

    def get_node_ids(self) -> list[int]:
        return self._node_ids

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)


def _variables(strategy: Strategy) -> dict[str, Any]:
    """Return a strategy's attributes as plain data, by kind. Its functions never change."""
    found = {name: value for name, value in vars(strategy).items() if not callable(value)}
    records = {
        n: from_record(found.pop(n)) for n in list(found) if isinstance(found[n], ArrayRecord)
    }
    inner = {n: _variables(found.pop(n)) for n in list(found) if isinstance(found[n], Strategy)}
    return {"plain": found, "records": records, "inner": inner}


def _set_variables(strategy: Strategy, saved: dict[str, Any]) -> None:
    vars(strategy).update(saved["plain"])
    vars(strategy).update({name: to_record(arrays) for name, arrays in saved["records"].items()})
    for name, inner in saved["inner"].items():
        _set_variables(getattr(strategy, name), inner)


class FlowerAdapter(RoundStrategy):
    STATE = ("variables",)

    def __init__(
        self,
        strategy: Strategy,
        layout: ModelLayout,
        rounds: RoundSettings,
        vet: Callable[[Message], object] = lambda message: None,
    ) -> None:
        """`vet` raises for a message that the nodes could not follow."""
        self.strategy, self._layout, self._rounds, self._vet = strategy, layout, rounds, vet
        self._buffers = BufferRule(strategy, layout)
        kinds = {tensor.dtype for tensor in layout.tensors.values()}
        self._widens = not kinds <= {np.dtype(np.float32), np.dtype(np.float64)}

    @property
    def variables(self) -> dict[str, Any]:
        return _variables(self.strategy)

    @variables.setter
    def variables(self, saved: dict[str, Any]) -> None:
        _set_variables(self.strategy, saved)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        channel = self.channel(grid)
        self._devices = {channel.node_id(d): d for d in channel.available().tolist()}
        self._current = from_record(arrays)
        shown = self._as_floats(self._current) if self._widens else arrays
        messages: list[Message] = []
        if self._devices:
            self._set_cohort_size(min(self._rounds.cohort_size, len(self._devices)))
            idle: Any = _IdleNodes(grid, list(self._devices))
            with self._seeded_and_quiet("selection", server_round):
                messages = list(self.strategy.configure_train(server_round, shown, config, idle))
        for message in messages:
            self._vet(message)
            if self._widens and message.content.get(ARRAYS) is shown:
                message.content = RecordDict({**message.content, ARRAYS: arrays})
            message.metadata.ttl = self._rounds.wait_s + EXPIRY_GRACE_S
        devices = np.array(sorted(self._devices[m.metadata.dst_node_id] for m in messages), int)
        plan = RoundPlan(devices, self._rounds.wait_s)
        self.state = RoundState(plan, channel.now_s())
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Pass on only sound replies: Flower's strategies raise on a bad one, or average it in."""
        state, sound, weighted = self.state, [], []
        for reply in sorted(replies, key=lambda reply: self._devices[reply.metadata.src_node_id]):
            device = self._devices[reply.metadata.src_node_id]
            read = partial(Update.from_content, reply.content)
            if (accepted := self.accept(device, read, self._layout)) and accepted[0].num_examples:
                update, checked = accepted
                shown = self._as_floats(self._buffers.shown(self._current, checked.arrays))
                reply.content = replace(update, arrays=shown).to_content()
                sound.append(reply)
                weighted.append((checked.arrays, float(update.num_examples)))
        if not sound:
            return None, None
        try:
            with self._seeded_and_quiet("aggregation", server_round):
                arrays, metrics = self.strategy.aggregate_train(server_round, sound)
        except (AggregationError, InconsistentMessageReplies) as error:
            raise InputError(f"strategy: it cannot use this client's replies. {error}") from error
        if arrays is None:  # Bulyan, for one, does nothing with too few replies.
            reason = f"{type(self.strategy).__name__} made no model from {len(sound)} updates"
            state.rejected.update(dict.fromkeys(state.finished, reason))
            state.finished.clear()
            return None, metrics
        settled = self._buffers.settled(self._current, from_record(arrays), weighted)
        # Some return float64, which would double what the next round downloads.
        tensors = self._layout.tensors.items()
        return to_record({name: as_type(settled[name], t.dtype) for name, t in tensors}), metrics

    def _as_floats(self, arrays: Arrays) -> ArrayRecord:
        """Put arrays in the model's order, and in types that Flower's arithmetic is safe in."""
        tensors = self._layout.tensors.items()
        return to_record({name: np.asarray(arrays[name], precise(t.dtype)) for name, t in tensors})

    def _set_cohort_size(self, count: int) -> None:
        sampler: Any = self.strategy
        while not isinstance(sampler, FedAvg) and hasattr(sampler, "strategy"):
            sampler = sampler.strategy  # Flower's privacy strategies wrap another.
        if isinstance(sampler, FedAvg):
            # It samples the larger of a fraction, which must not be zero, and a minimum.
            sampler.fraction_train, sampler.min_train_nodes = 1e-12, count
            sampler.min_available_nodes = count

    @contextmanager
    def _seeded_and_quiet(self, purpose: str, server_round: int) -> Iterator[None]:
        """Flower's strategies draw from the global generators, and log several lines a round."""
        logger = logging.getLogger("flwr")
        saved = random.getstate(), np.random.get_state(), logger.level
        seed = int(stream(self._rounds.seed, purpose, server_round).integers(2**32))
        random.seed(seed)
        np.random.seed(seed)
        logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            random.setstate(saved[0])
            np.random.set_state(saved[1])
            logger.setLevel(saved[2])
