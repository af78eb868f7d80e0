"""What the server and a device say to each other.

Both of Flower's APIs carry flat dictionaries of scalars beside the arrays, so each part of the
contract is a dataclass whose fields become hyphenated keys. A field left at None is not sent.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from twins.state import ABILITIES, SENSOR_HIGH, SENSOR_LOW, SENSORS

ARRAYS, CONFIG, METRICS, REPORT = "arrays", "config", "metrics", "report"
INTRODUCE = "dtfl-introduce"
"""An empty record of this name makes a message of any type a telemetry query."""
REHEARSAL = "dtfl-rehearsal"
"""In a query and its answer: as many arrays as the model has, of a few bytes each."""
HELD_CLASSES = "held-classes"
"""In a reply trained on its own classes only: the array that says which those are."""
MAX_EXAMPLES = 10**8
LARGEST_REPORT = 1e12

SHORT_NAMES = {"lr": "learning_rate", "epochs": "local_epochs"}
"""As Flower's tutorials spell them."""

LONGEST_NAME = 200
READING_LIMITS = {
    **dict(zip(SENSORS, zip(SENSOR_LOW.tolist(), SENSOR_HIGH.tolist(), strict=True), strict=True)),
    "temperature_c": (-273.0, 1000.0),
    "signal_dbm": (-200.0, 50.0),
}
NODE_LIMITS = {**READING_LIMITS, "memory_mb": (1.0, 1e9), "battery_wh": (1e-3, 1e7)}


class UnusableReplyError(Exception):
    """A reply that breaks the contract. It is recorded and left out."""


def printable(text: str, limit: int = 300) -> str:
    """Return the end of a node's text, on one line and without control codes."""
    return " ".join("".join(c if c.isprintable() else " " for c in text[-limit:]).split())


class Abilities(NamedTuple):
    """Which parts of an instruction a node can follow, in the order of `ABILITIES`."""

    can_shrink: bool = True
    """Otherwise it pads a sub-model to the whole shape, and saves only transfer."""
    can_limit_steps: bool = True
    """Otherwise it trains for its own epochs, in its own batches."""
    can_stop_early: bool = True

    def heeded(self, config: Mapping[str, Any]) -> ConfigRecord:
        """Return an invitation's config without what the node's training cannot follow."""
        needs = ("mask", "activation-scaling"), ("local-steps", "full-batch"), ("time-budget-s",)
        ignored = {key for able, keys in zip(self, needs, strict=True) if not able for key in keys}
        return ConfigRecord({key: value for key, value in config.items() if key not in ignored})


class _Scalars:
    _keys: ClassVar[dict[str, str]]
    _names: ClassVar[dict[str, str]]

    def __init_subclass__(cls) -> None:
        own = {name: name.replace("_", "-") for name in cls.__annotations__}
        cls._keys = getattr(cls, "_keys", {}) | own
        cls._names = {text: name for name, key in cls._keys.items() for text in (name, key)}
        cls._names |= {text: name for text, name in SHORT_NAMES.items() if name in cls._keys}

    @classmethod
    def field_of(cls, key: str) -> str | None:
        return cls._names.get(key)

    def to_scalars(self) -> dict[str, Any]:
        return {self._keys[name]: value for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_scalars(cls, scalars: Mapping[str, Any]) -> Self:
        names = cls._names
        return cls(**{names[key]: value for key, value in scalars.items() if key in names})


@dataclass(frozen=True, kw_only=True)
class Hyperparameters(_Scalars):
    """A user's strategy may send these, in place of the run's keys of the same names."""

    learning_rate: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    local_epochs: int | None = None
    batch_size: int | None = None

    def overrides(self) -> tuple[tuple[str, Any], ...]:
        values = ((name, getattr(self, name)) for name in Hyperparameters.__annotations__)
        return tuple((name, value) for name, value in values if value is not None)


@dataclass(frozen=True)
class Instruction(Hyperparameters):
    """Sent with the arrays. Flower's own strategies send only the round, or `proximal-mu` too."""

    server_round: int = 0
    schedule_round: int | None = None
    """The round for the learning rate's schedule, where `server_round` may count others."""
    local_steps: int | None = None
    """None asks for the device's `local-epochs`."""
    mask: bytes | None = None
    """Which units the arrays hold (see `Mask`); None for the whole model."""
    activation_scaling: float | None = None
    outline: str | None = None
    """The whole model's `Outline`, for a node that has no model to look at."""
    pruning_ratio: float | None = None
    """Train the whole model, then leave this share of the weights out of the reply."""
    left_out: str | None = None
    """For each trainable tensor, 1 if the reply is to leave it out, and else 0."""
    up_bits: int | None = None
    down_bits: int | None = None
    """Bits for each weight, in the reply and in this message; None for their own type."""
    coding_seed: int | None = None
    """This round's, for the rotations of those two."""
    bandwidth_share: float | None = None
    in_turn: bool | None = None
    """The devices of these orders upload one after another, each on the whole band."""
    time_budget_s: float | None = None
    """Stop computing in time to reply within this long of the invitation."""
    lead_s: float | None = None
    """How much of that budget goes on downloading and on Flower's own delays."""
    upload_s: float | None = None
    """How long past link rates say that the upload will take."""
    edge: int | None = None
    frequency_ghz: float | None = None
    broadcast_mbps: float | None = None
    """The rate at which its edge sends the model to all of its devices at once."""
    full_batch: bool | None = None
    """Each step uses all of the device's examples."""
    proximal_mu: float | None = None
    own_classes_only: bool | None = None
    reports_norm: bool | None = None
    loss_threshold: float | None = None
    """Keep a loss for each example. Those at or above this are hard, and are trained on first."""
    fitting_examples: int | None = None
    hard_share: float | None = None
    """The fewest examples to choose under that threshold, and the share that is to be hard."""
    scores_first: bool | None = None
    """The device has no such losses yet, so a forward pass over its examples comes first."""
    held_out: bool | None = None
    """Evaluate on the device's held-out examples rather than on those it trains on."""
    metric: str | None = None
    """The watched metric, which may need further sums of the held-out examples."""
    flipped_labels: bool | None = None
    added_noise: float | None = None
    """A simulated fleet sets these two, to make a device misbehave."""
    padded: bool | None = None
    """Train the sub-model inside the whole model, as a device that cannot shrink must."""
    simulated: bool | None = None
    """A simulated fleet supplies this device's state, so the node measures nothing."""


@dataclass
class Report(_Scalars):
    """What a device says about its work. All of it is optional, and none of it is trusted."""

    local_steps: int | None = None
    loss: float | None = None
    squared_loss: float | None = None
    """The moving average of squared per-sample losses that Oort ranks by."""
    compute_s: float | None = None
    queued_s: float | None = None
    """How long it waited for its turn to upload."""
    energy_j: float | None = None
    first_loss: float | None = None
    """Of the model as it was received, on the first batch."""
    frequency_ghz: float | None = None
    """What the processor was set to, if the device set it."""
    cost: float | None = None
    """What it claims the round cost: the seconds from invitation to reply, if it is honest."""
    update_norm: float | None = None
    """Of the change in all of its weights, under `reports_norm`."""
    least_loss: float | None = None
    high_loss: float | None = None
    hard_examples: int | None = None
    """Under a `loss_threshold`: its examples' least loss, their 80th percentile, and a count."""

    @classmethod
    def from_scalars(cls, scalars: Mapping[str, Any]) -> Self:
        report = super().from_scalars(scalars)
        for name, value in vars(report).items():
            if value is not None and not (
                type(value) in (int, float) and 0 <= value < LARGEST_REPORT
            ):
                raise UnusableReplyError(f"it reports {name} = {str(value)[:40]}")
        return report


@dataclass(frozen=True)
class Introduction(_Scalars):
    """What a node says of itself, in every answer. A sensor that it lacks stays None."""

    name: str | None = None
    session: str | None = None
    """Changes when the node restarts."""
    samples: int | None = None
    partition_id: int | None = None
    num_partitions: int | None = None
    """Which part of the run's data set it holds, unless it has data of its own."""
    link_mbps: float | None = None
    snr_db: float | None = None
    distance_m: float | None = None
    cpu_load: float | None = None
    memory_load: float | None = None
    battery: float | None = None
    charging: float | None = None
    temperature_c: float | None = None
    signal_dbm: float | None = None
    memory_mb: float | None = None
    battery_wh: float | None = None
    can_shrink: bool | None = None
    can_limit_steps: bool | None = None
    can_stop_early: bool | None = None
    loading: bool | None = None
    """This answer waited for something that is loaded only once, so its round trip says nothing."""

    @property
    def abilities(self) -> Abilities:
        """A node is taken to have the abilities that it does not deny."""
        return Abilities(*(getattr(self, name) is not False for name in ABILITIES))

    def __post_init__(self) -> None:
        for name in (*ABILITIES, "loading"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise UnusableReplyError(f"it reports {name} = {value!r:.40}, not true or false")
        for text in (self.name, self.session):
            if text is not None and not (
                isinstance(text, str) and text.isprintable() and len(text) <= LONGEST_NAME
            ):
                raise UnusableReplyError(
                    f"a name is printable text of up to {LONGEST_NAME} characters"
                )
        counts = dict.fromkeys(("samples", "partition_id", "num_partitions"), (0, MAX_EXAMPLES))
        for name, (low, high) in {**NODE_LIMITS, **counts}.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and low <= value <= high):
                raise UnusableReplyError(
                    f"it reports {name} = {value!r:.40}, outside {low:g} to {high:g}"
                )


@dataclass(frozen=True)
class Update:
    """A device's answer to an invitation."""

    arrays: ArrayRecord
    num_examples: float
    report: Report

    def __post_init__(self) -> None:
        count = self.num_examples
        if type(count) not in (int, float) or not 0 <= count <= MAX_EXAMPLES:
            raise UnusableReplyError(f"it claims {str(count)[:40]} examples")

    @property
    def metrics(self) -> dict[str, Any]:
        return {"num-examples": self.num_examples, "train_loss": self.report.loss or 0.0}

    def to_content(self) -> RecordDict:
        """Lay the reply out as Flower's strategies expect: one ArrayRecord, one MetricRecord."""
        metrics, report = MetricRecord(self.metrics), ConfigRecord(self.report.to_scalars())
        return RecordDict({ARRAYS: self.arrays, METRICS: metrics, REPORT: report})

    @classmethod
    def from_content(cls, content: RecordDict) -> "Update":
        arrays, metrics, report = map(content.get, (ARRAYS, METRICS, REPORT))
        if not (isinstance(arrays, ArrayRecord) and isinstance(metrics, MetricRecord)):
            raise UnusableReplyError(f"it lacks the records {ARRAYS!r} and {METRICS!r}")
        count: Any = metrics.get("num-examples")
        said = {"loss": metrics.get("train_loss"), **(report or {})}
        return cls(arrays, count, Report.from_scalars(said))
