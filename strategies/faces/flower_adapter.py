"""Runs one of Flower's own strategies, unchanged, in our round loop."""

import logging
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp.exception import AggregationError, InconsistentMessageReplies
from flwr.serverapp.strategy import FedAvg, Strategy

from strategies.aggregation.aggregator import Collector, Mean, Updates
from strategies.aggregation.intake import Intake
from strategies.aggregation.mean import as_type, merged_into, precise
from strategies.channels.channel import Channel
from strategies.channels.orders import EXPIRY_GRACE_S
from strategies.channels.waiting import Waiting
from strategies.faces.buffers import BufferRule
from strategies.faces.grid import ChannelGrid
from strategies.planning.plan import RoundPlan
from strategies.protocol.codecs import PLAIN
from strategies.protocol.contract import ARRAYS, Update
from strategies.protocol.wire import from_record, to_record
from strategies.rounds.algorithm import Algorithm
from strategies.rounds.planned import exchange
from strategies.settings import RoundSettings
from strategies.submodels.policy import SubModelPolicy
from twins.base.arrays import Arrays
from twins.base.errors import InputError
from twins.base.streams import stream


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


class FlowerAdapter(Algorithm):
    """The strategy sees whole models. While ours grows, the dormant units stay as they are."""

    STATE = ("variables",)

    def __init__(
        self,
        strategy: Strategy,
        policy: SubModelPolicy,
        rounds: RoundSettings,
        vet: Callable[[Message], object] = lambda message: None,
    ) -> None:
        """`vet` raises for a message that the nodes could not follow."""
        super().__init__(policy)
        self.strategy, self._rounds, self._vet, layout = strategy, rounds, vet, policy.layout
        self._buffers = BufferRule(strategy, layout)
        kinds = {tensor.dtype for tensor in layout.sent.values()}
        self._widens = not kinds <= {np.dtype(np.float32), np.dtype(np.float64)}

    @property
    def variables(self) -> dict[str, Any]:
        return _variables(self.strategy)

    @variables.setter
    def variables(self, saved: dict[str, Any]) -> None:
        _set_variables(self.strategy, saved)

    def exchange(self, channel: Channel) -> Waiting[Mean | None]:
        grid, state, kept = ChannelGrid(channel, self.layout), self.state, Collector()
        messages = self._invitations(grid)
        orders = grid.orders_in(messages)
        orders = orders.telling(schedule_round=self.server_round)  # It may not send the round.
        cores = {m: self.policy.core(m.arrays, self.server_round) for m in set(orders.models)}
        cores = {m: core for m, core in cores.items() if core.mask or core.codec != PLAIN}
        orders = replace(
            orders, models=[cores.get(model, model) for model in orders.models], messages=None
        )
        state.plan, state.started_s = (
            RoundPlan(orders.devices, self._rounds.wait_s),
            channel.now_s(),
        )
        orders = self.through_ordering(orders)
        yield from exchange(channel, orders, state, Intake(self.layout, kept), math.inf)
        # Pass on only sound replies: Flower's strategies raise on a bad one, or average it in.
        sound, blocks = [], []
        for device, message in zip(orders.devices.tolist(), messages, strict=True):
            if (reply := state.finished.get(device)) and reply.num_examples:
                blocks.append(block := kept.updates.pop(device))
                whole = merged_into(self.model, block) if block.mask else block.first
                shown = self._as_floats(self._buffers.shown(self.model, whole))
                content = Update(shown, reply.num_examples, reply.report).to_content()
                sound.append(Message(content, reply_to=message))
        return self._aggregate(sound, blocks) if sound else None

    def _invitations(self, grid: ChannelGrid) -> list[Message]:
        if not (idle := len(grid.get_node_ids())):
            return []
        own = to_record(self.model)
        shown = self._as_floats(self.model) if self._widens else own
        self._set_cohort_size(min(self._rounds.cohort_size, idle))
        with self._seeded_and_quiet("selection", self.server_round):
            messages = list(
                self.strategy.configure_train(self.server_round, shown, ConfigRecord(), grid)
            )
        for message in messages:
            self._vet(message)
            if message.content.get(ARRAYS) is shown is not own:
                message.content = RecordDict({**message.content, ARRAYS: own})
            message.metadata.ttl = self._rounds.wait_s + EXPIRY_GRACE_S
        return [messages[row] for row in np.argsort(grid.devices_of(messages))]

    def _aggregate(self, sound: list[Message], blocks: list[Updates]) -> Mean | None:
        state, server_round = self.state, self.server_round
        try:
            with self._seeded_and_quiet("aggregation", server_round):
                arrays, _ = self.strategy.aggregate_train(server_round, sound)
        except (AggregationError, InconsistentMessageReplies) as error:
            raise InputError(f"strategy: it cannot use this client's replies. {error}") from error
        if arrays is None:  # Bulyan, for one, does nothing with too few replies.
            reason = f"{type(self.strategy).__name__} made no model from {len(sound)} updates"
            state.rejected.update(dict.fromkeys(state.finished, reason))
            state.finished.clear()
            return None
        settled = self._buffers.settled(self.model, from_record(arrays), blocks)
        # Some return float64, which would double what the next round downloads.
        tensors = self.layout.sent.items()
        model = {name: as_type(settled[name], tensor.dtype) for name, tensor in tensors}
        if awake := blocks[0].mask:  # No training would undo noise in the dormant units.
            for name, part in awake.slice(model).items():
                model[name] = self.model[name].copy()
                model[name][awake.index(name)] = part
        return Mean(model)

    def _as_floats(self, arrays: Arrays) -> ArrayRecord:
        """Put arrays in the model's order, and in types that Flower's arithmetic is safe in."""
        tensors = self.layout.sent.items()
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
