"""A Flower strategy made of a planner, a sub-model policy and aggregation under masks."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from strategies.aggregation.mean import MaskedMean, Weighted
from strategies.aggregation.server_optimiser import ServerOptimiser
from strategies.channels.channel import EXPIRY_GRACE_S, Channel, FleetView
from strategies.channels.scoring import SCOUTING_BATCHES, questions, scoring_content
from strategies.planning.plan import Horizon, Planner, RoundPlan, RoundState
from strategies.protocol.contract import ARRAYS, CONFIG, Instruction, Update
from strategies.protocol.records import entries, filled
from strategies.protocol.wire import from_record, to_record
from strategies.rounds.loop import RoundStrategy, training_metrics
from strategies.settings import ServerSettings
from strategies.submodels.policy import SubModel, SubModelPolicy
from twins.base.arrays import Floats
from twins.base.errors import InputError

LEAST_FREE_SHARE = 0.05
QUESTION_TTL_S = 86_400.0
"""A scout's answer counts however late it comes, but Flower needs a limit."""


def _entry(values: Floats | None, row: int) -> float | None:
    return None if values is None else float(values[row])


def _reweighted(updates: Weighted, plan: RoundPlan) -> Weighted:
    if plan.fixed_weights is None:
        return updates
    shares = dict(zip(plan.devices.tolist(), plan.fixed_weights.tolist(), strict=True))
    fixed = {device: shares[device] for device in updates if shares[device] and updates[device][1]}
    others = sum(weight for device, (_, weight) in updates.items() if device not in fixed)
    scale = max(1 - sum(fixed.values()), LEAST_FREE_SHARE) / (others or 1)
    return {d: (update, fixed.get(d, scale * weight)) for d, (update, weight) in updates.items()}


class PlannedStrategy(RoundStrategy):
    """`open_round` and `close_round` hold the logic; Flower's hooks only translate messages."""

    STATE = ("planner", "optimiser", "incentives")

    def __init__(
        self, planner: Planner, policy: SubModelPolicy, server: ServerSettings | None = None
    ) -> None:
        self.planner, self.policy = planner, policy
        self.optimiser = ServerOptimiser(policy.layout, server)

    def see_horizon(self, horizon: Horizon) -> None:
        self.planner.see_horizon(horizon)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return [
            Message(
                filled(
                    RecordDict,
                    {ARRAYS: sent, CONFIG: filled(ConfigRecord, entries(config) | scalars)},
                ),
                node_id,
                MessageType.TRAIN,
                ttl=self.ttl_s[node_id],
                group_id=str(server_round),
            )
            for node_id, sent, scalars in self.open_round(server_round, arrays, self.channel(grid))
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        readers = {
            reply.metadata.src_node_id: partial(Update.from_content, reply.content)
            for reply in replies
            if reply.has_content()
        }
        return self.close_round(server_round, readers)

    def open_round(
        self, server_round: int, arrays: ArrayRecord, fleet: FleetView
    ) -> list[tuple[int, ArrayRecord, dict[str, Any]]]:
        """Plan the round. Return each invited node with its arrays and its instruction."""
        self.planner.see_model(arrays)
        plan = self.planner.plan(server_round, fleet)
        if not isinstance(plan, RoundPlan):
            raise InputError(f"strategy: plan() returned {type(plan).__name__}, not a RoundPlan")
        widths = np.ones(len(plan.devices)) if plan.widths is None else plan.widths
        if self.policy.settings.min_width == 1 and (widths < 1).any():
            raise InputError(
                "strategy: widths need a planner with prunes = True, and pruning.min-width below 1"
            )
        arrays = self.planner.starting_model(arrays)
        submodels = self.policy.cut(server_round, arrays, plan.devices, widths)
        self.state = RoundState(plan, fleet.now_s())
        self._fleet, self._arrays = fleet, arrays
        if plan.scouts is not None and len(plan.scouts) and isinstance(fleet, Channel):
            awake = self.policy.core(arrays, plan.model_width)
            asked = scoring_content(
                awake.arrays, Instruction(server_round, SCOUTING_BATCHES, awake.packed_mask)
            )
            self.state.scouting = questions(fleet, plan.scouts, asked, QUESTION_TTL_S)
        waits_s = plan.waits_s
        self.ttl_s = {fleet.node_id(d): wait_s + EXPIRY_GRACE_S for d, wait_s in waits_s.items()}
        self._invited: dict[int, tuple[int, SubModel]] = {}
        invitations = []
        for row, (device, submodel) in enumerate(
            zip(plan.devices.tolist(), submodels, strict=True)
        ):
            stops = plan.stop_in_time and waits_s[device] == plan.deadline_s
            instruction = Instruction(
                server_round,
                local_steps=None if plan.steps is None else int(plan.steps[row]),
                mask=submodel.packed_mask,
                activation_scaling=(
                    self.policy.scaling(widths[row], plan.model_width) if submodel.mask else None
                ),
                pruning_ratio=submodel.ratio_after_training or None,
                bandwidth_share=_entry(plan.shares, row),
                time_budget_s=float(plan.deadline_s) if stops else None,
                lead_s=_entry(plan.leads_s, row),
                upload_s=_entry(plan.uploads_s, row),
                edge=plan.edge,
                frequency_ghz=_entry(plan.frequencies_ghz, row),
                broadcast_mbps=plan.broadcast_mbps,
                full_batch=plan.full_batch or None,
                own_classes_only=plan.own_classes_only or None,
            )
            node_id = fleet.node_id(device)
            self._invited[node_id], self.state.costs[device] = (device, submodel), submodel.cost
            invitations.append((node_id, submodel.arrays, instruction.to_scalars()))
        return invitations

    def close_round(
        self, server_round: int, readers: Mapping[int, Callable[[], Update]]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Aggregate the sound updates, given by node id, and let the planner learn."""
        state, current = self.state, from_record(self._arrays)
        state.waited_s = self._fleet.now_s() - state.started_s
        # In the order of invitation, so that the sum does not depend on the order of replies.
        updates: Weighted = {}
        for node_id, (device, submodel) in self._invited.items():
            read = readers.get(node_id)
            if read and (sound := self.accept(device, read, self.policy.layout, submodel)):
                examples = sound[0].num_examples
                updates[device] = (
                    sound[1],
                    min(examples, 1) if state.plan.equal_weights else examples,
                )
        if self.incentives:
            updates = self.incentives.screen(current, updates, state)
        self.planner.learn(server_round, state)

        if not any(weight for _, weight in updates.values()):
            return None, None
        mean = MaskedMean(current, _reweighted(updates, state.plan).values())
        moved = self.optimiser.step(current, mean.result(), mean.held)
        return to_record(moved), training_metrics(state)
