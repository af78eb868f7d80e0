"""Turns what happened in a round into rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dtfl_flower.records.rows import (
    ClientRow,
    EvaluationRow,
    ExchangeRow,
    PaymentRow,
    TelemetryRow,
)
from simulation.grids.flights import Settlement, true_costs_s
from strategies.channels.live import LiveChannel
from strategies.channels.timing import Timing
from strategies.planning.plan import RoundState
from strategies.protocol.contract import READING_LIMITS
from strategies.rounds.loop import RoundEnded
from strategies.submodels.layout import ModelLayout
from twins.work import examples_in, free_share

PARTITION = ("partition_id", "num_partitions")


class Tabulator:
    def __init__(self, name_of: Callable[[int], str], layout: ModelLayout, batch_size: int) -> None:
        self._name_of, self._batch_size = name_of, batch_size
        self._whole_model = layout.cost(None, batch_size)

    def clients(
        self, server_round: int, state: RoundState, truths: dict[tuple[int, float], Settlement]
    ) -> Iterator[ClientRow]:
        plan, outcomes = state.plan, state.outcomes
        for index, device in enumerate(plan.devices.tolist()):
            reply, cost = state.finished.get(device), state.costs.get(device, self._whole_model)
            row = ClientRow(
                round=server_round,
                device=self._name_of(device),
                probability=None if plan.probability is None else float(plan.probability[index]),
                pruning_ratio=cost.pruning_ratio,
                bandwidth_share=None if plan.shares is None else float(plan.shares[index]),
                local_steps=reply.report.local_steps if reply else None,
                outcome=outcomes[device],
                duration_s=state.arrivals_s.get(device),
                energy_j=reply.report.energy_j if reply else None,
                started_s=state.sent_s.get(device, state.started_s),
                bytes_up=cost.upload_bytes if device in state.arrivals_s else 0,
                bytes_down=cost.download_bytes,
                explored=int(plan.explored is not None and plan.explored[index]),
            )
            if truth := truths.get((device, row.started_s)):
                row = row._replace(
                    bandwidth_share=truth.bandwidth_share,
                    local_steps=truth.local_steps,
                    outcome=truth.failure or row.outcome,
                    duration_s=truth.duration_s,
                    energy_j=truth.energy_j,
                    bytes_up=truth.bytes_up,
                    bytes_down=truth.bytes_down,
                )
            yield row

    def payments(self, event: RoundEnded, truths: list[Settlement]) -> Iterator[PaymentRow]:
        behaviours, costs_s = {t.device: t.behaviour for t in truths}, true_costs_s(truths)
        for each in event.state.payments:
            yield PaymentRow(
                event.server_round,
                self._name_of(each.device),
                each.quality,
                each.reported_cost,
                each.audited_cost,
                each.reputation,
                each.payment,
                int(each.flagged),
                int(each.accepted),
                behaviours.get(each.device),
                costs_s.get(each.device),
            )

    def evaluations(
        self, server_round: int, scores: Mapping[str, Any], metric: str
    ) -> Iterator[EvaluationRow]:
        keys, final = ("devices", "device_examples", "device_metrics"), scores["final"]
        for device, examples, own in zip(*(scores[key] for key in keys), strict=True):
            name, figures = self._name_of(device), (own.get("accuracy"), own["loss"])
            yield EvaluationRow(server_round, name, examples, *figures, final, own[metric])

    def telemetry(self, event: RoundEnded, channel: LiveChannel) -> Iterator[TelemetryRow]:
        state = event.state
        for heard in channel.take_heard():
            device, readings = (
                heard.device,
                {key: getattr(heard.said, key) for key in (*READING_LIMITS, *PARTITION)},
            )
            row = TelemetryRow(channel.name(device), heard.time_s, **readings)
            reply = state.finished.get(device) if heard.time_s > state.started_s else None
            if reply and (compute_s := reply.report.compute_s) and compute_s < reply.elapsed_s:
                cost = state.costs.get(device, self._whole_model)
                examples = examples_in(
                    reply.report.local_steps or 0, reply.num_examples, self._batch_size
                )
                idle_s = compute_s * free_share(np.array(heard.said.cpu_load, float))
                flops = examples * cost.flops_per_sample + cost.coding_flops
                megabits = (cost.download_bytes + cost.upload_bytes) * 8e-6
                row = row._replace(
                    measured_mbps=megabits / (reply.elapsed_s - compute_s),
                    measured_gflops=float(flops / idle_s / 1e9) or None,
                )
            yield row

    def exchanges(self, timings: Iterable[Timing]) -> Iterator[ExchangeRow]:
        for each in timings:
            if each.device is None:  # The node never said who it is.
                continue
            gflop = None
            if each.kind == "train" and each.local_steps and each.examples:
                batch_size = min(each.batch_size or self._batch_size, each.examples)
                flops = each.flops_per_sample or self._whole_model.flops_per_sample
                examples = examples_in(each.local_steps, each.examples, batch_size)
                gflop = float(examples * flops + each.coding_flops) / 1e9
            own = {name: getattr(each, name, None) for name in ExchangeRow._fields}
            yield ExchangeRow._make(
                {**own, "device": self._name_of(each.device), "gflop": gflop}.values()
            )

    def candidates(self, event: RoundEnded) -> Iterator[Sequence[object]]:
        polled, invited = event.state.plan.candidates, set(event.state.plan.devices.tolist())
        if polled is None:
            return
        columns = (
            polled.devices,
            polled.probability.round(6),
            polled.eligible,
            polled.sensors.round(4),
        )
        for device, probability, eligible, sensors in zip(
            *(c.tolist() for c in columns), strict=True
        ):
            name, flags = self._name_of(device), (int(eligible), int(device in invited))
            yield event.server_round, name, probability, *flags, *sensors
