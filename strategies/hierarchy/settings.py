"""Settings of the hierarchy."""

from pydantic import Field

from twins.settings import Settings


class HierarchySettings(Settings):
    """These also apply to `game`, `dacm` and `hierfavg`."""

    edges: int = Field(5, ge=1, le=100)
    """Edge servers."""
    local_steps: int = Field(5, ge=1)
    """Steps that a device takes in an edge round (kappa 1)."""
    edge_rounds: int = Field(10, ge=1)
    """Edge rounds in a round (kappa 2)."""
    full_batch: bool = True
    """A step uses all of a device's examples; `false` uses `batch-size`."""
    budget_j: float = Field(0.0, ge=0)
    """A device's energy for each edge round, on average. 0 is what the median device would spend
    at its highest frequency with everyone attached."""
    v: float = Field(0.01, gt=0)
    """Weight of the objective against the energy queues (V)."""
    rho: float = Field(0.5, ge=0, le=1)
    """Weight of importance against latency."""
    latency_unit_s: float = Field(0.0, ge=0)
    """The latency that counts as 1 in the objective. 0 is the median device's time for a round."""
    temperature: float = Field(1.0, gt=0)
    """Divides the exponent of importance, in units of the root of the mean number of examples."""
    patience: float = Field(1.5, ge=1)
    """With no `deadline-s`, an edge waits this many times as long as it planned."""
    guidance: bool = False
    """Under each edge, let the twins and the predictor choose who is invited, and prune."""
    backhaul_mbps: float = Field(100.0, gt=0)
    """Rate from an edge to the cloud, in simulation."""
    cloud_s: float = Field(0.05, ge=0)
    """The cloud's own time in a round, in simulation."""
