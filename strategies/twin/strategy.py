"""Twin-guided federated learning with pruning, as a strategy for both of Flower's APIs."""

from pathlib import Path

from predictor.settings import PredictorSettings
from strategies.faces.faces import Faces
from strategies.planning.estimator import Estimator
from strategies.planning.foresight import Foresight
from strategies.rounds.growth import Growth, why_no_growth
from strategies.settings import (
    CompressionSettings,
    PruningSettings,
    RoundSettings,
    ServerSettings,
    TwinSettings,
)
from strategies.submodels.layout import ModelLayout
from strategies.submodels.policy import SubModelPolicy
from strategies.twin.paper_planner import PaperPlanner
from strategies.twin.planner import TwinPlanner
from twins.base.errors import InputError
from twins.radio import Uplink
from twins.settings import HardwareSettings


class TwinStrategy(Faces):
    """Invites the devices that are predicted to finish, each with its own mask, steps and share.

    `configure_train` (Flower's Message API) and `configure_fit` (`flwr.server.strategy`) are two
    faces of one planner and one aggregation.

    Parameters
    ----------
    layout
        The model, from `describe_model`.
    local_epochs, batch_size
        How devices train, which the twins need to estimate time.
    uplink
        How a bandwidth share becomes a rate.
    rounds, twin, pruning, predictor, hardware, server, compression
        The config keys of those topics; each has defaults. Growth mutes most of a model, so it
        needs `rounds` with a `start_width`, and weights that are new.
    cache_dir
        Where the pre-trained predictor is kept. With None it is trained for every run.
    """

    def __init__(
        self,
        layout: ModelLayout,
        *,
        local_epochs: int = 1,
        batch_size: int = 32,
        uplink: Uplink | None = None,
        rounds: RoundSettings | None = None,
        twin: TwinSettings | None = None,
        pruning: PruningSettings | None = None,
        predictor: PredictorSettings | None = None,
        hardware: HardwareSettings | None = None,
        server: ServerSettings | None = None,
        compression: CompressionSettings | None = None,
        cache_dir: Path | None = None,
    ) -> None:
        rounds, predictor = rounds or RoundSettings(), predictor or PredictorSettings()
        if "stop_in_time" not in rounds.model_fields_set:
            rounds = rounds.model_copy(update={"stop_in_time": True})
        awake = rounds.start_width or 1.0
        if awake < 1 and (reason := why_no_growth(layout)):
            raise InputError(f"start_width: this model cannot grow, as {reason}")
        pruning, uplink = pruning or PruningSettings(), uplink or Uplink(shared=False)
        policy = SubModelPolicy(layout, pruning, batch_size, rounds.seed, awake=awake)
        policy.compression = compression or policy.compression
        estimator = Estimator(policy, local_epochs, uplink, predictor.window)
        self.twins = estimator.twins
        self.foresight = Foresight(estimator, predictor, hardware or HardwareSettings(), cache_dir)
        planner = twin_planner(self.foresight, rounds, twin or TwinSettings())
        self._inclusion = planner.inclusion
        super().__init__(planner, policy, server, planner.growth)


def twin_planner(foresight: Foresight, rounds: RoundSettings, twin: TwinSettings) -> TwinPlanner:
    if foresight.needs_fixed_deadline and foresight.estimator.policy.awake < 1:
        raise InputError("start-width: the seven features are learnt for one size of model")
    kind = PaperPlanner if twin.allocation == "least-pruning" else TwinPlanner
    return kind(foresight, Growth(foresight.estimator.policy), rounds, twin)
