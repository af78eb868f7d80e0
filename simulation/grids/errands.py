"""Questions to simulated devices that outlast the round in which they were asked."""

import math
from typing import Any, NamedTuple, Self

from flwr.app import Error, Message, MessageType, MetricRecord, RecordDict

from simulation.grids.flights import Flight
from strategies.protocol.contract import METRICS, Instruction
from twins.integrator import Execution


class Errand(NamedTuple):
    """Plain data. The answer is worked out beforehand, so that no checkpoint holds its model."""

    device: int
    sent_s: float
    ends_s: float
    """When the answer arrives, the device fails or the question expires."""
    run: list[Any]
    download_bytes: int
    behaviour: str
    answer: dict[str, Any] | str | None
    """The metrics, the reason for an error, or None if nothing will come."""

    @classmethod
    def of(cls, flight: Flight) -> Self:
        reply, answer = flight.reply, None
        ends_s = flight.sent_s + min(float(flight.run.ended_s), flight.message.metadata.ttl)
        if reply is not None:
            ends_s = flight.arrival_s
            answer = reply.error.reason if reply.has_error() else dict(reply.content[METRICS])
        run, size = list(vars(flight.run).values()), flight.size_bytes[0]
        return cls(flight.device, flight.sent_s, ends_s, run, size, flight.behaviour, answer)

    def as_flight(self, node_id: int) -> Flight:
        question, reply = Message(RecordDict(), node_id, MessageType.EVALUATE), None
        if isinstance(self.answer, str):
            reply = Message(Error(0, self.answer), reply_to=question)
        elif self.answer is not None:
            reply = Message(RecordDict({METRICS: MetricRecord(self.answer)}), reply_to=question)
        return Flight(
            arrival_s=math.inf if reply is None else self.ends_s,
            device=self.device,
            message=question,
            instruction=Instruction(),
            sent_s=self.sent_s,
            share=0.0,
            size_bytes=(self.download_bytes, 0),
            run=Execution(*self.run),
            energy_j=math.nan,
            cost=math.nan,
            behaviour=self.behaviour,
            misconduct={},
            reply=reply,
        )
