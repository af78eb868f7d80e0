"""Reads and fills Flower's records through the dictionary behind them, which it does not publish.

A test fails when Flower changes that.
"""

from typing import Any, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

Record = TypeVar("Record", ArrayRecord, ConfigRecord, MetricRecord, RecordDict)

_BLANKS = {kind: vars(kind()) for kind in (ArrayRecord, ConfigRecord, MetricRecord, RecordDict)}


def entries(record: ArrayRecord | ConfigRecord | MetricRecord | RecordDict) -> dict[str, Any]:
    found: dict[str, Any] = record.__dict__["_data"]
    return found


def filled(kind: type[Record], own_entries: dict[str, Any]) -> Record:
    """Wrap entries that we made ourselves. Flower's checks would take much of a simulated round."""
    record = kind.__new__(kind)
    record.__dict__.update(_BLANKS[kind], _data=own_entries)
    return record
