"""How far a round favours the fast: most at first, and least once the slow prove to matter."""

from dataclasses import dataclass
from typing import Self

from strategies.settings import TwinSettings

HASTY_QUANTILE_FACTOR, HASTY_WORK_FACTOR = 0.25, 2.0
FAIR_QUANTILE, FAIR_WORK = 0.85, 1.0


@dataclass(frozen=True)
class Pace:
    deadline_quantile: float
    max_work: float
    speed_priority: float
    cohort_factor: float

    @classmethod
    def of(cls, settings: TwinSettings, haste: float, neglect: float) -> Self:
        """Both levels run from 0 to 1, and neglect overrules haste."""

        def tempered(hasty: float, fair: float) -> float:
            return hasty + neglect * (fair - hasty)

        quantile, work = settings.deadline_quantile, settings.max_work
        return cls(
            tempered(quantile * HASTY_QUANTILE_FACTOR**haste, max(quantile, FAIR_QUANTILE)),
            tempered(work * HASTY_WORK_FACTOR**haste, min(work, FAIR_WORK)),
            tempered(settings.speed_priority, 0),
            tempered(1, settings.fair_cohort),
        )


def haste_in(server_round: int, hasty_rounds: int) -> float:
    """A new model learns from any data, while the last points of accuracy need everyone's."""
    return min(1, max(0, 2 - server_round / hasty_rounds)) if hasty_rounds else 0
