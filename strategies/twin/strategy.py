"""Twin-guided federated learning with pruning, as a strategy for both of Flower's APIs."""

from pathlib import Path

from predictor.settings import PredictorSettings
from strategies.faces.fit_face import FitFace
from strategies.planning.estimator import Estimator
from strategies.planning.foresight import Foresight
from strategies.settings import (
    PruningSettings,
    RoundSettings,
    ServerSettings,
    TwinSettings,
)
from strategies.submodels.layout import ModelLayout
from strategies.submodels.policy import SubModelPolicy
from strategies.twin.paper_planner import PaperPlanner
from strategies.twin.planner import TwinPlanner
from twins.base.arrays import Arrays
from twins.radio import Uplink
from twins.settings import HardwareSettings


class TwinStrategy(FitFace):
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
    rounds, twin, pruning, predictor, hardware, server
        The config keys of those topics; each has defaults.
    cache_dir
        Where the pre-trained predictor is kept. With None it is trained for every run.
    new_weights
        Growth mutes most of a model, so it needs a `twin` that was given a `start_width`. With
        this, it also needs the run to start from exactly these weights.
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
        cache_dir: Path | None = None,
        new_weights: Arrays | None = None,
    ) -> None:
        rounds, twin = rounds or RoundSettings(), twin or TwinSettings()
        if "start_width" not in twin.model_fields_set:
            twin = twin.model_copy(update={"start_width": 1.0})
        predictor = predictor or PredictorSettings()
        policy = SubModelPolicy(layout, pruning or PruningSettings(), batch_size, rounds.seed)
        estimator = Estimator(
            policy, local_epochs, uplink or Uplink(shared=False), predictor.window
        )
        self.twins = estimator.twins
        self.foresight = Foresight(estimator, predictor, hardware or HardwareSettings(), cache_dir)
        kind = PaperPlanner if twin.allocation == "least-pruning" else TwinPlanner
        planner = kind(self.foresight, rounds, twin)
        planner.growth.new_weights = new_weights
        self._inclusion = planner.inclusion
        super().__init__(planner, policy, server)
