"""Settings of the incentive layer."""

from typing import Literal

from pydantic import Field

from twins.settings import Settings


class IncentiveSettings(Settings):
    scheme: Literal["none", "ebflim", "equal", "marginal"] = "none"
    """How the budget is shared: by quality and reputation, equally, or by leave-one-out
    contribution. `none` turns the whole layer off."""
    budget: float = Field(100.0, gt=0)
    """The most that is paid out in a round."""
    validation_examples: int = Field(1000, ge=10)
    """Training examples that the server keeps for itself, to judge updates; at most a tenth."""
    validation_data: str = ""
    """Where nodes hold their own data: the server's examples, in any form that a node's take."""
    threshold: float = Field(0.8, ge=0, le=1)
    """An update whose quality is below this share of the round's median is left out and unpaid
    if it also goes against the validation labels. Lower is more lenient; 0 turns screening off."""
    accuracy_weight: float = Field(1.0, ge=0)
    """Weight of accuracy in an update's quality."""
    precision_weight: float = Field(1.0, ge=0)
    """Weight of macro precision."""
    recall_weight: float = Field(1.0, ge=0)
    """Weight of macro recall."""
    expel_after: int = Field(0, ge=0)
    """Invite a device no more once its updates were left out for this many rounds in a row; 0 is
    never."""
    audit: Literal["twin", "quality"] = "twin"
    """Check a reported cost against the server's own clock, or against quality as in the paper."""
    tolerance: float = Field(0.15, ge=0, lt=0.5)
    """The share by which a report may exceed the audited cost at no penalty."""
    smoothing: float = Field(0.3, gt=0, le=1)
    """The newest round's weight in a reputation."""
    cost_price: float = Field(1.0, ge=0)
    """What a second of true cost is worth in payments, for `dtfl game` and for adaptation."""
