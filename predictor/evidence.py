"""What one round's probabilities were worked out from, kept so that they can be explained."""

from dataclasses import dataclass, field

import numpy as np
import torch

from predictor.features import WITH_HISTORY, Floats32, Inputs, with_history
from predictor.model import Predictor
from predictor.network import CompletionNetwork
from twins.base.arrays import Arrays, Ints
from twins.forecast import Forecast


@dataclass(frozen=True)
class Question:
    """One plan for one device, as it was put to the predictor."""

    sequence: Floats32
    pruning_ratio: float
    local_steps: int
    bandwidth_share: float
    placed: bool


@dataclass
class Evidence:
    """The planner adds a row for each device that it screens, and another for each plan sent."""

    feature_set: str = ""
    weights: Floats32 | None = None
    asked: list[tuple[Forecast, Inputs]] = field(default_factory=list)
    placed: Ints | None = None
    """The eligible devices that the ranking gave a place, which allocation may still leave out."""

    def add(self, predictor: Predictor, forecast: Forecast, inputs: Inputs) -> None:
        """Note one plan for each device. The weights are copied, as the round will change them."""
        if self.weights is None:
            parts = [part.detach().numpy().ravel() for part in _tensors(predictor.network)]
            self.feature_set, self.weights = predictor.feature_set, np.concatenate(parts)
        self.asked.append((forecast, inputs))

    @property
    def devices(self) -> Ints:
        return np.concatenate([forecast.outlook.devices for forecast, _ in self.asked])

    def to_arrays(self) -> Arrays:
        assert self.weights is not None
        works = [forecast.work for forecast, _ in self.asked]
        plans = [np.hstack([work.pruning_ratio, work.steps, work.share]) for work in works]
        return {
            "weights": self.weights,
            "history": np.concatenate([i.history[..., :WITH_HISTORY] for _, i in self.asked]),
            "last": np.concatenate([inputs.last for _, inputs in self.asked]),
            "plans": np.concatenate(plans, dtype=np.float32),
            "placed": np.isin(self.devices, self.devices if self.placed is None else self.placed),
        }


def _tensors(network: CompletionNetwork) -> list[torch.Tensor]:
    return [network.mean, network.deviation, *network.parameters()]


def predictor_in(arrays: Arrays, feature_set: str) -> Predictor:
    """Return the predictor as it was when `Evidence.to_arrays` was filled."""
    predictor = Predictor.untrained(feature_set, window=arrays["history"].shape[1] + 1)
    torch.nn.utils.vector_to_parameters(
        torch.tensor(arrays["weights"]), _tensors(predictor.network)
    )
    return predictor


def question_in(arrays: Arrays, row: int) -> Question:
    pruning_ratio, steps, share = arrays["plans"][row].tolist()
    sequence = with_history(arrays["history"][row], arrays["last"][row])
    return Question(sequence, pruning_ratio, int(steps), share, bool(arrays["placed"][row]))
