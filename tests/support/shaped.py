"""Real nodes behind links that are known. Their times owe nothing to the simulator's code."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

from nodes import InProcessNodes

from strategies.channels import live, timing
from strategies.protocol.flower_internals import report_of
from strategies.protocol.wire import decode

EPOCH_S, TICK_S = 1.8e9, 0.002


@dataclass
class Shape:
    down_mbps: Callable[[float], float]
    up_mbps: Callable[[float], float]
    latency_s: float = 0.4
    step_s: float = 0.02
    ahead_s: float = 0.0
    """How wrong its clock is."""
    loading_s: float = 0.0
    """What its first training takes longer."""
    away_s: tuple[float, float] = (0, 0)
    free_s: float = 0.0


def steady(down_mbps, up_mbps, **more):
    return Shape(lambda time_s: down_mbps, lambda time_s: up_mbps, **more)


def _moved_s(content, rate_mbps, time_s):
    """Return when the arrays have passed, in small steps of time."""
    records = content.array_records.values()
    megabits = 8e-6 * sum(
        decode(array.data).nbytes for record in records for array in record.values()
    )
    while megabits > (step := rate_mbps(time_s) * TICK_S):
        megabits, time_s = megabits - step, time_s + TICK_S
    return time_s + megabits / rate_mbps(time_s)


class ShapedNodes(InProcessNodes):
    def __init__(self, folder, monkeypatch, shapes, server_s=0.0):
        """Node i of `shapes` holds partition i."""
        super().__init__(folder, monkeypatch)
        self.shapes = shapes
        for part, name in enumerate(shapes):
            self.add(name, **{"partition-id": part, "num-partitions": len(shapes)})

        def work(channel, seconds):
            self.time_s += server_s

        monkeypatch.setattr(live, "PULL_INTERVAL_S", 0.01)
        monkeypatch.setattr(live.LiveChannel, "charge", work)
        monkeypatch.setattr(timing, "time", SimpleNamespace(time=lambda: EPOCH_S + self.time_s))

    def push_messages(self, messages):
        ids = [self._name(message) for message in messages]
        for key, message in zip(ids, messages, strict=True):
            context = self.contexts[message.metadata.dst_node_id]
            shape = self.shapes[name := context.node_config["name"]]
            if shape.away_s[0] <= self.time_s < shape.away_s[1]:
                continue
            time_s = max(self.time_s, shape.free_s) + shape.latency_s / 2
            time_s = _moved_s(message.content, shape.down_mbps, time_s)
            reply = self._answer(name, message, context)
            if steps := report_of(reply.content).get("local-steps"):
                report_of(reply.content)["compute-s"] = steps * shape.step_s
                time_s, shape.loading_s = time_s + steps * shape.step_s + shape.loading_s, 0
            reply.metadata.created_at = EPOCH_S + time_s + shape.ahead_s
            shape.free_s = _moved_s(reply.content, shape.up_mbps, time_s) + shape.latency_s / 2
            if shape.free_s < self.time_s + message.metadata.ttl:
                self.replies[key] = shape.free_s, reply
        return ids
