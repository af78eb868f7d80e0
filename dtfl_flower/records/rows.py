"""The columns of a run's tables."""

from typing import NamedTuple

FORMAT_VERSION = 1
OUTCOMES = ("completed", "late", "offline", "battery", "memory", "error", "rejected", "discarded")


class RoundRow(NamedTuple):
    """A row of rounds.csv. Both times are cumulative; bytes and energy are the round's own."""

    round: int
    clock_s: float
    wall_s: float
    selected: int
    completed: int
    accuracy: float | None
    loss: float | None
    bytes_up: int
    energy_j: float | None
    bytes_down: int
    worst_class_accuracy: float | None
    deadline_s: float
    note: str
    model_width: float = 1.0
    metric: float | None = None
    """The value of the watched metric. If the model has diverged, `loss` is infinite."""


class ClientRow(NamedTuple):
    """A row of clients.csv: one invitation."""

    round: int
    device: str
    probability: float | None
    pruning_ratio: float
    bandwidth_share: float | None
    local_steps: int | None
    outcome: str
    duration_s: float | None
    energy_j: float | None
    started_s: float
    bytes_up: int
    bytes_down: int
    explored: int


class CandidateRow(NamedTuple):
    """A row of candidates.csv: one polled device, invited or not."""

    round: int
    device: str
    probability: float
    eligible: int
    invited: int
    link_mbps: float
    snr_db: float
    distance_m: float
    cpu_load: float
    memory_load: float
    battery: float
    charging: float


class TelemetryRow(NamedTuple):
    """A row of telemetry.csv: one answer from a real node."""

    device: str
    time_s: float
    link_mbps: float | None = None
    snr_db: float | None = None
    distance_m: float | None = None
    cpu_load: float | None = None
    memory_load: float | None = None
    battery: float | None = None
    charging: float | None = None
    temperature_c: float | None = None
    signal_dbm: float | None = None
    measured_mbps: float | None = None
    """Bytes moved over all of the round trip but computing, so Flower's delays are in it."""
    measured_gflops: float | None = None
    partition_id: int | None = None
    num_partitions: int | None = None


class ExchangeRow(NamedTuple):
    """A row of exchanges.csv: one message to a real node, whether or not its reply was in time."""

    device: str
    kind: str
    outcome: str
    """`answered`, `error`, `expired`, or `open` when the run ended."""
    sent_s: float
    replied_s: float
    """By the node's own clock, which may be set wrong."""
    ended_s: float
    bytes_down: int
    bytes_up: int | None
    bandwidth_share: float | None
    compute_s: float | None
    local_steps: int | None
    examples: float | None
    gflop: float | None
    """The work that the simulated clock would charge for the steps."""


class EvaluationRow(NamedTuple):
    """A row of evaluations.csv: one node's part in a round's evaluation."""

    round: int
    device: str
    examples: int
    accuracy: float | None
    loss: float
    final: int
    """Whether the figure waited for every node, and not just for those that were free."""
    metric: float


class DeviceRow(NamedTuple):
    """A row of devices.csv: the final model on one device's own held-out examples."""

    device: str
    examples: int
    metric: float
    """Empty where it is undefined, and infinite if the model has diverged."""
    loss: float
    fine_tuned_metric: float | None = None
    fine_tuned_loss: float | None = None


class TwinRow(NamedTuple):
    """A row of twins.csv: what a twin believed when the run ended."""

    device: str
    finished_rounds: int
    idle_gflops: float
    link_factor: float
    overhead_s: float
    power_w: float
    miss_rate: float


class HierarchyRow(NamedTuple):
    """A row of hierarchy.csv: one polled device in one round, attached or not."""

    round: int
    device: str
    edge: int | None
    frequency_ghz: float
    importance: float
    queue_j: float
    energy_j: float
    budget_j: float
    latency_s: float
    x_m: float
    y_m: float


class EdgeRow(NamedTuple):
    """A row of edges.csv."""

    edge: int
    x_m: float
    y_m: float


class PaymentRow(NamedTuple):
    """A row of payments.csv: one device that delivered an update in one round."""

    round: int
    device: str
    quality: float
    reported_cost: float
    audited_cost: float
    reputation: float
    payment: float
    flagged: int
    accepted: int
    behaviour: str | None
    true_cost: float | None
    """These two are known in simulation only."""
