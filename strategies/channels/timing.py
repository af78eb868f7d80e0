"""How long each message to a real node took, for the records. No strategy reads this."""

import math
import time
from dataclasses import dataclass, field

from flwr.app import Message, RecordDict

from strategies.channels.orders import Orders
from strategies.protocol.contract import INTRODUCE, REHEARSAL, Report, UnusableReplyError
from strategies.protocol.flower_internals import claimed_examples, config_of, report_of
from strategies.protocol.wire import value_bytes


def _array_bytes(content: RecordDict) -> int:
    return sum(map(value_bytes, content.array_records.values()))


@dataclass
class Timing:
    """One message and its reply. Times are on the run's clock."""

    node_id: int
    device: int | None
    kind: str
    """`query`, `frozen`, `rehearsal`, `train` or `evaluate`."""
    sent_s: float
    bytes_down: int
    bandwidth_share: float | None = None
    flops_per_sample: float | None = None
    """None for the whole model."""
    coding_flops: float = 0.0
    batch_size: float | None = None
    """None for the run's own, and infinite for all of the node's examples."""
    local_steps: int | None = None
    """As reported or, until then, as asked."""
    outcome: str = "open"
    ended_s: float = math.nan
    replied_s: float = math.nan
    """When the node says that it replied. Its clock may be set wrong."""
    bytes_up: int | None = None
    compute_s: float | None = None
    examples: float | None = None
    _sent_at: float = field(default_factory=lambda: time.time())

    @classmethod
    def of(cls, message: Message, device: int | None, sent_s: float) -> "Timing":
        about, content = message.metadata, message.content
        kind = "query" if INTRODUCE in content else about.message_type.partition(".")[0]
        kind = "rehearsal" if REHEARSAL in content else kind
        share = config_of(content).get("bandwidth-share")
        share = share if isinstance(share, float) else None
        return cls(about.dst_node_id, device, kind, sent_s, _array_bytes(content), share)

    def note_work(self, orders: Orders, row: int) -> None:
        asked, cost = orders.instruction(row), orders.models[row].cost
        self.flops_per_sample = cost.flops_per_sample if cost else None
        self.coding_flops = cost.coding_flops if cost else 0.0
        self.batch_size = math.inf if asked.full_batch else asked.batch_size
        self.local_steps = asked.local_steps

    def note_reply(self, reply: Message, now_s: float) -> None:
        self.outcome, self.ended_s = "error", now_s
        if not reply.has_content():
            return
        try:
            report = Report.from_scalars(report_of(reply.content))
        except UnusableReplyError:
            return
        self.outcome, self.bytes_up = "answered", _array_bytes(reply.content)
        self.replied_s = self.sent_s + reply.metadata.created_at - self._sent_at
        self.compute_s, self.local_steps = report.compute_s, report.local_steps or self.local_steps
        self.examples = claimed_examples(reply.content) or None
