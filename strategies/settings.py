"""Settings of the strategies."""

from typing import Literal

from pydantic import Field

from twins.settings import Settings

DEFAULT_DEADLINE_S = 60.0
NODE_WAIT_S = 120.0
LONGEST_ABSENCE_S = 12 * 3600.0


class RoundSettings(Settings):
    cohort_size: int = Field(20, ge=1)
    """The most devices invited in a round, unless the strategy has a key that raises it."""
    deadline_s: float = Field(0.0, ge=0)
    """The round's deadline; 0 lets the strategy choose. Baselines then wait 60 s, or 600 s for
    an `hf:` model."""
    start_width: float = Field(0.0, ge=0, le=1)
    """A model with newly drawn weights is first trained at this share of its width, and is whole
    after two thirds of the rounds at the latest. 1 trains all of it from the start. 0 is 0.25 for
    `twin` and `oracle` where the model can grow, and else 1."""
    stop_in_time: bool = False
    """Let a device stop computing in time to upload before the deadline. It is on by default for
    `twin` and `oracle`."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Fixes the fleet, the data split, the starting weights and every random choice."""

    @property
    def wait_s(self) -> float:
        """The deadline of a strategy that does not choose its own."""
        return self.deadline_s or DEFAULT_DEADLINE_S

    def places(self, factor: float) -> int:
        return int(round(self.cohort_size * factor, 6))


class NodeSettings(Settings):
    wait_s: float = Field(NODE_WAIT_S, gt=0)
    """The longest wait for nodes to connect, or for one to be free. Left at its default, a run
    waits up to 12 hours while all of its nodes are away."""
    stale_s: float = Field(60.0, gt=0)
    """An idle node is queried when its readings are older than this."""
    max_samples: int = Field(1_000_000, ge=1)
    """A real node that claims more examples than this is rejected."""

    @property
    def absence_s(self) -> float:
        """How long a run outlasts the absence of all its nodes."""
        return LONGEST_ABSENCE_S if self.wait_s == NODE_WAIT_S else self.wait_s


class ServerSettings(Settings):
    optimiser: Literal["sgd", "momentum", "adam", "yogi"] = "sgd"
    """How a round's change enters the model. Flower's own strategy classes do not use it."""
    learning_rate: float = Field(0.0, ge=0)
    """0 is 1 for `sgd` and `momentum`, and 0.01 for `adam` and `yogi`."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """Decay of the momentum, or of the first moment."""
    beta2: float = Field(0.99, ge=0, lt=1)
    """Decay of the second moment."""
    epsilon: float = Field(1e-3, gt=0)
    """Added to the root of the second moment."""

    @property
    def rate(self) -> float:
        return self.learning_rate or (0.01 if self.optimiser in ("adam", "yogi") else 1.0)


class CompressionSettings(Settings):
    up_bits: Literal[1, 2, 3, 4, 5, 6, 7, 8, 32] = 32
    """Bits for each value of an upload; 32 is off."""
    down_bits: Literal[1, 2, 3, 4, 5, 6, 7, 8, 32] = 32
    """Bits for each value of a download; 32 is off. A model of up to 1,024 weights goes exactly."""


class PruningSettings(Settings):
    mode: Literal["structured", "after-training"] = "structured"
    """`structured` sends and trains a narrower model; `after-training` trains the whole model and
    uploads its largest weights."""
    min_width: float = Field(0.5, gt=0, le=1)
    """The narrowest sub-model, as a share of each layer's units; 1 turns pruning off. After
    training, a width w keeps the share w squared of the weights."""
    levels: int = Field(3, ge=2, le=32)
    """How many widths there are, from the narrowest to the whole model."""
    units: Literal["magnitude", "prefix", "rolling", "random"] = "magnitude"
    """Which units a sub-model keeps."""
    scaling: float = Field(0.5, ge=0, le=1)
    """In training, kept activations are multiplied by the width to the power of minus this."""


class TwinSettings(Settings):
    threshold: float = Field(0.85, ge=0, lt=1)
    """A device is invited only with a plan whose chance of finishing exceeds this (tau)."""
    allocation: Literal["useful-work", "least-pruning"] = "useful-work"
    """`least-pruning` is the paper's rule. It invites every eligible device for its local epochs,
    so it has no use for `cohort-size`, exploration or per-device steps."""
    candidates: int = Field(256, ge=1)
    """The most devices polled in a round."""
    exploration: float = Field(0.01, ge=0, le=1)
    """Share of the places that go to devices below the threshold."""
    scouts: int = Field(4, ge=0)
    """The fewest devices asked in a round to score the model, when so many are due. Rounds
    wait for slow devices that prove to hold what it has not learnt. 0 always favours the fast."""
    fair_cohort: float = Field(5.0, ge=1)
    """The multiple of `cohort-size` that may be invited once the slow take part. Where devices'
    data differ that much, a small cohort makes accuracy swing. 1 keeps `cohort-size` a strict
    limit."""
    shares: bool = True
    """Choose each device's bandwidth share; `false` splits the band equally."""
    steps: bool = True
    """Choose each device's local steps; `false` asks everyone for `local-epochs`."""
    min_work: float = Field(1.0, gt=0)
    """The fewest steps worth an invitation, as a multiple of the average device's local epochs."""
    max_work: float = Field(4.0, gt=0)
    """The most steps asked of a device, in the same unit."""
    deadline_quantile: float = Field(0.2, gt=0, le=1)
    """With no deadline set, the share of the polled devices that should be able to finish an
    average job on all of the model that is awake."""
    hasty_rounds: int = Field(50, ge=0)
    """For this many rounds, `deadline-quantile` is quartered and `max-work` doubled. That fades
    over as many more."""
    speed_priority: float = Field(1.0, ge=0)
    """Exponent of a device's speed in the ranking of the eligible; 0 ranks by loss and absence."""
    width_value: float = Field(1.5, ge=0)
    """Exponent of the width in the value of a plan."""
    step_value: float = Field(0.75, ge=0)
    """Exponent of the local steps in the value of a plan."""
