"""Takes a simulated cohort's updates through their codecs, to the server's intake."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from flwr.app import RecordDict

from dtfl_flower.tasks.processors import in_lanes, lanes
from strategies.aggregation.aggregator import Updates
from strategies.aggregation.intake import Intake
from strategies.channels.orders import Orders, Reply
from strategies.protocol.codecs import PLAIN
from strategies.protocol.contract import Update
from strategies.protocol.wire import to_record
from strategies.submodels.policy import SubModel
from twins.base.arrays import Arrays

VALUES_AT_ONCE = 2**17
"""A codec passes over its values many times, so they should stay in the processor's cache."""


class Uploads:
    """It makes the bytes only where someone may read them. The numbers are the same either way."""

    def __init__(self, orders: Orders, intake: Intake) -> None:
        self._models, self._intake = orders.models, intake
        self._own_classes = orders.column("own_classes_only", False)
        self._sent: dict[int, Arrays] = {}

    def deliver(self, rows: Sequence[int], block: Updates, but: Collection[int]) -> dict[int, str]:
        """Return what the server finds wrong with these rows' updates. The devices in `but` are
        left out."""
        if but:
            places = [at for at, device in enumerate(block.devices.tolist()) if device not in but]
            rows, block = [rows[at] for at in places], block[places]
        if rows and all(self._models[row].codec == PLAIN for row in rows):
            return self._intake.take(block, self._own_classes[rows[0]])
        runs = [(rows[run.start], block[run]) for run in self._runs(rows)]
        large = (
            sum(values.size for values in block.arrays.values()) > VALUES_AT_ONCE * len(runs) / 4
        )
        coded = in_lanes(self._coded, runs, lanes(torch.device("cpu")) if large else 1)
        faults: dict[int, str] = {}
        for (row, _), own in zip(runs, coded, strict=True):
            model, own_classes = self._models[row], self._own_classes[row]
            if model.came_as is not None:
                self._sent[row] = own.first
            if _needs_bytes(model):
                faults |= self._intake.take_upload(own, model, own_classes)
            else:
                faults |= self._intake.take(own, own_classes)
        return faults

    def content(self, row: int, reply: Reply) -> RecordDict | None:
        """Return the reply as a message would hold it, if its order came in one with a codec."""
        if (sent := self._sent.pop(row, None)) is None:
            return None
        return Update(to_record(sent), reply.num_examples, reply.report).to_content()

    def _runs(self, rows: Sequence[int]) -> Iterator[slice]:
        """Yield the neighbours that can go through one codec together."""
        end = 0
        for model, alike in groupby(self._models[row] for row in rows):
            size = sum(values.size for values in model.arrays.values())
            step = 1 if _needs_bytes(model) else max(1, VALUES_AT_ONCE // max(size, 1))
            start, end = end, end + len(list(alike))
            yield from (slice(at, min(at + step, end)) for at in range(start, end, step))

    def _coded(self, run: tuple[int, Updates]) -> Updates:
        """Return one device's upload if it needs bytes, and else what the server would decode."""
        row, block = run
        model, devices = self._models[row], block.devices.tolist()
        if _needs_bytes(model):
            sent = model.upload(block.first, devices[0])
            return Updates.of_one(devices[0], sent, block.weights[0], block.mask)
        known = model.received, model.arrays, model.weights
        arrays, held = model.codec.as_decoded(block.arrays, *known, devices)
        return replace(block, arrays=arrays, held=held)


def _needs_bytes(model: SubModel) -> bool:
    return model.came_as is not None or model.codec.prunes
