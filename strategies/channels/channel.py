"""How a strategy sees devices and time, whether they are real or simulated.

A device is a small integer that stays the same for the whole run; Flower's node ids do not.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from flwr.app import Message

from twins.base.arrays import Ints
from twins.base.errors import InputError
from twins.state import Telemetry

EXPIRY_GRACE_S = 15.0
"""How long after its deadline a message is still delivered."""


class NobodyLeftError(InputError):
    """No device can take part, and waiting will not help. It is raised between rounds."""


@dataclass(frozen=True)
class Reply:
    device: int
    message: Message
    elapsed_s: float
    """From invitation to arrival, on the server's clock."""
    rejection: str | None = None
    """Why the channel found it unsound, if it did."""


class FleetView(Protocol):
    """All that a planner may know."""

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
    """What the round loop waits through."""

    barred: set[int]
    """Devices that are no longer available to any strategy."""

    @property
    def population(self) -> int:
        """How many devices could have taken part."""

    def roster(self) -> Ints:
        """Return those devices."""

    def connected(self) -> Ints:
        """Return the devices that are online, whether idle or busy."""

    def await_devices(self, until_s: float) -> None:
        """Let time pass until a device can take work. Raise NobodyLeftError if none will."""

    def push(self, messages: Sequence[Message]) -> None: ...

    def detach(self, devices: Collection[int]) -> None:
        """Let the questions just pushed to these devices outlast the round."""

    def detached(self) -> set[int]:
        """Return the devices whose detached questions are still open."""

    def await_answers(self, devices: Collection[int], until_s: float) -> None:
        """Wait until these devices' detached questions have all ended, or until `until_s`."""

    def take_answers(self) -> list[Reply]:
        """Return the replies to detached questions that have come since the last call."""

    def announce(self, payments: Mapping[int, float]) -> None:
        """Make a round's payments known. Simulated participants may change their ways."""

    def recall(self, message: Message, sent_s: float) -> None:
        """On resuming, take back work that was in flight, if its reply can still come."""

    def next_reply(self, until_s: float, wanted: int | None = None) -> Reply | None:
        """Wait for the next reply; return None at `until_s` if there is none.

        `wanted` says how many more will be read, so that a simulation can skip the rest.
        """

    def abandon(self, devices: Collection[int] | None = None) -> None:
        """Give up on these devices' work, or on all that is not detached, and on its replies."""
