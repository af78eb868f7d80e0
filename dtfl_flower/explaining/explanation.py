"""What is known of one device in one round."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

from dtfl_flower.config.schema import Config
from dtfl_flower.records.rows import CandidateRow, ClientRow, RoundRow

if TYPE_CHECKING:
    from predictor.evidence import Question


class Reason(StrEnum):
    INVITED = "invited"
    EXPLORED = "explored"
    BELOW_THRESHOLD = "below-threshold"
    OUTRANKED = "outranked"
    NO_BAND = "no-band"
    OUTRANKED_OR_NO_BAND = "outranked-or-no-band"
    UNAVAILABLE = "unavailable"
    NOT_POLLED = "not-polled"
    NOT_RECORDED = "not-recorded"


@dataclass(frozen=True)
class Reasoning:
    """How the predictor, as it was in that round, came to the recorded probability."""

    question: "Question"
    """The plan sent, or else the lightest plan."""
    probability: float
    screening_probability: float
    """Of the lightest plan, which decides who is eligible."""
    average_probability: float
    attribution: dict[str, float]
    """Each input's part of `probability - average_probability`, largest first."""
    inputs: dict[str, float]
    """The last step, as the network was given it."""
    attention: list[float]
    """Over the states, oldest first."""


@dataclass(frozen=True)
class Facts:
    device: str
    config: Config
    round: RoundRow
    reason: Reason
    state: CandidateRow | None
    invitation: ClientRow | None
    polled: int
    eligible: int
    reasoning: Reasoning | None = None
    no_reasoning: str = ""
    """Why a recorded probability cannot be taken apart."""
