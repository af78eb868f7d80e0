"""Settings of the adapters with which a pre-trained transformer is fine-tuned."""

from pydantic import Field

from twins.settings import Settings


class LoraSettings(Settings):
    rank: int = Field(8, ge=1, le=1024)
    """The adapters' greatest rank."""
    layers: int = Field(0, ge=0)
    """How many of the top layers have adapters; 0 is all of them."""
