"""What is measured, and when a run has done well enough."""

from pydantic import Field

from twins.settings import Settings


class MetricSettings(Settings):
    target_accuracy: float = Field(0.0, ge=0, le=1)
    """Stop once the mean of the last three evaluations reaches this; 0 is off."""
