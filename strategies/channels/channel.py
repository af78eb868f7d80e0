"""The Channel seam: how a strategy sees devices and time, whether they are real or simulated.

A device is a small integer that stays the same for the whole run; Flower's node ids do not.
"""

from collections.abc import Collection, Mapping
from typing import Protocol, runtime_checkable

from strategies.aggregation.intake import Intake
from strategies.channels.orders import Orders, Reply
from twins.base.arrays import Ints
from twins.base.errors import InputError
from twins.state import Telemetry


class NobodyLeftError(InputError):
    """No device can take part, and waiting will not help. It is raised between rounds."""


class FleetView(Protocol):
    """All that a planner may know."""

    reading_interval_s: float
    """Until a reading is this old, a poll has nothing newer."""

    def now_s(self) -> float: ...

    def available(self) -> Ints:
        """Return the devices that are online and idle, in ascending order."""

    def poll(self, devices: Ints, window: int) -> Telemetry:
        """Return up to `window` recent readings of each device."""

    def take_late_replies(self) -> list[Reply]:
        """Return the replies that have come after their rounds closed. They only teach twins."""

    def node_id(self, device: int) -> int: ...

    def name(self, device: int) -> str: ...


@runtime_checkable
class Channel(FleetView, Protocol):
    """Each order that is sent has a ticket, until it is collected or abandoned."""

    barred: set[int]
    """Devices that are no longer available to any strategy."""

    def roster(self) -> Ints:
        """Return the devices that could have taken part."""

    def connected(self) -> Ints:
        """Return the devices that are online, whether idle or busy."""

    def await_devices(self, until_s: float) -> None:
        """Let time pass until a device can take work. Raise NobodyLeftError if none will."""

    def query(self, devices: Ints) -> Telemetry:
        """Return one reading of each device, for a strategy that sends queries of its own."""

    def send(self, orders: Orders) -> list[int]:
        """Return a ticket for each device."""

    def recall(self, orders: Orders, sent_s: float) -> list[int]:
        """On resuming, take back work that was in flight. Its replies may never come."""

    def receive(self, tickets: Collection[int], until_s: float, count: int) -> list[int]:
        """Wait until `count` of these have their replies, or until `until_s`. Return those."""

    def collect(self, tickets: Collection[int], intake: Intake | None = None) -> list[Reply]:
        """Return replies that have been received, in the order of sending. Their updates go to
        `intake`, block by block. A simulated device is trained only now."""

    def abandon(self, tickets: Collection[int]) -> None:
        """Give up on this work, and on its replies."""

    def lasting(self) -> dict[int, int]:
        """Return the ticket of each device that has a lasting order."""

    def charge(self, seconds: float) -> None:
        """Count the time of the server's own work. A wall clock has done so already."""

    def announce(self, payments: Mapping[int, float]) -> None:
        """Make a round's payments known. Simulated participants may change their ways."""
