"""What a client algorithm adds to an order and to its reply."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from strategies.protocol.contract import UnusableReplyError
from strategies.protocol.wire import from_record, to_record
from twins.base.arrays import Arrays

PARCEL_RECORDS = RECORDS, STATE, VERSIONS = "dtfl-records", "dtfl-state", "dtfl-versions"
STATE_LOST = "it has lost the client algorithm's state, so the algorithm starts afresh everywhere"
ANY_SIZE = -1
"""In place of the size of a state that has a value for each example, and not for each weight."""
LARGEST_VALUE = 1e15
"""No sum may overflow."""


class Versions(NamedTuple):
    """Which of its stored states a real node needs. Each is known by the round that made it."""

    owner: str
    """Names the run and the device."""
    used: int
    """The last round whose update the server used, or 0. Training starts from this one."""
    saved: int
    """The same, as of the server's checkpoint, to which it may yet go back."""


@dataclass(frozen=True)
class Parcel:
    records: Arrays
    """Vectors of the sub-model. These are charged."""
    state: Arrays = field(default_factory=dict)
    """Vectors of the whole model. A real node keeps its own. A simulated device's travel with its
    work, off the clock, so that any engine can train it and a checkpoint holds them."""
    versions: Versions | None = None
    """In an order to a real node."""
    expected: tuple[Mapping[str, int], Mapping[str, int]] = ({}, {})
    """In an order, the sizes of the records and of the state in the reply. They are not sent."""

    def to_records(self) -> dict[str, Any]:
        content: dict[str, Any] = {RECORDS: to_record(self.records)}
        if self.state:
            content[STATE] = to_record(self.state)
        if self.versions:
            content[VERSIONS] = ConfigRecord(self.versions._asdict())
        return content

    def check(self, reply: "Parcel | None") -> None:
        """Raise UnusableReplyError unless this is a sound reply to this order."""
        if reply is None:
            raise UnusableReplyError("it lacks the client algorithm's records")
        for found, sizes in zip((reply.records, reply.state), self.expected, strict=True):
            forms = {
                name: (values.dtype, (ANY_SIZE,) if sizes.get(name) == ANY_SIZE else values.shape)
                for name, values in found.items()
            }
            if forms != {name: (np.float32, (size,)) for name, size in sizes.items()}:
                raise UnusableReplyError("its records are not those of the client algorithm")
        for name, values in reply.records.items():
            if not -LARGEST_VALUE < values.min(initial=0) <= values.max(initial=0) < LARGEST_VALUE:
                raise UnusableReplyError(
                    f"its record {name} holds NaN, infinite or huge values; "
                    "if all replies do, lower learning-rate"
                )


def parcel_in(content: RecordDict) -> Parcel | None:
    """Raise ValueError if its arrays are not sound."""
    records, state = content.get(RECORDS), content.get(STATE, ArrayRecord())
    if not (isinstance(records, ArrayRecord) and isinstance(state, ArrayRecord)):
        return None
    return Parcel(from_record(records), from_record(state))


def versions_in(content: RecordDict) -> Versions | None:
    told: Any = content.get(VERSIONS)
    return Versions(str(told["owner"]), int(told["used"]), int(told["saved"])) if told else None
