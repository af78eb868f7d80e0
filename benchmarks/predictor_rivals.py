"""What the predictor is compared with: itself with a part removed, and other learners."""

from collections.abc import Iterator

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from predictor.features import FEATURES, WITH_HISTORY, Floats32
from predictor.network import CompletionNetwork
from twins.base.arrays import Floats

Examples = tuple[Floats32, Floats32]
"""Sequences [example, L, feature], and whether each finished."""
Attempts = Iterator[tuple[str, Floats]]
"""Each setting tried, with its probabilities."""

TIME_FEATURES = ("time_over_deadline", "expected_time_over_deadline", "least_time_over_deadline")


class NoFeatureAttention(CompletionNetwork):
    def __init__(self, features: int) -> None:
        super().__init__(features)
        del self.feature_key, self.feature_query

    def _attend(self, encoded: Tensor) -> Tensor:
        return encoded


class NoTemporalAttention(CompletionNetwork):
    def _recall(self, earlier: Tensor, final: Tensor) -> tuple[Tensor, Tensor]:
        return final, torch.empty(0)


class NoConcatenation(CompletionNetwork):
    def __init__(self, features: int) -> None:
        super().__init__(features)
        hidden = self.gru.hidden_size
        self.head[0] = nn.Linear(hidden, self.head[0].out_features)
        self.head.register_forward_pre_hook(lambda _, given: given[0][..., :hidden])


class _Rival(CompletionNetwork):
    """Keeps only the scaling of the inputs."""

    def __init__(self, features: int) -> None:
        super().__init__(features)
        del self.encoder, self.feature_key, self.feature_query, self.gru, self.head

    def _scaled(self, sequences: Tensor) -> Tensor:
        return ((sequences - self.mean) / self.deviation).nan_to_num()


class Lstm(_Rival):
    def __init__(self, features: int) -> None:
        super().__init__(features)
        self.lstm = nn.LSTM(features, 32, batch_first=True)
        self.head = nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 1))

    def forward(self, sequences: Tensor) -> Tensor:
        return self.head(self.lstm(self._scaled(sequences))[0][:, -1])[:, 0]


class Mlp(_Rival):
    def __init__(self, features: int) -> None:
        super().__init__(features)
        self.head = nn.Sequential(
            nn.Linear(features + WITH_HISTORY * 7, 64),
            nn.ReLU(),
            nn.Linear(64, 48),
            nn.ReLU(),
            nn.Linear(48, 1),
        )

    def forward(self, sequences: Tensor) -> Tensor:
        return self.head(_flat(self._scaled(sequences)))[:, 0]


def _flat(sequences: Tensor) -> Tensor:
    """The last step, and the seven steps before it of the features that have a history."""
    return torch.cat([sequences[:, -1], sequences[:, -8:-1, :WITH_HISTORY].flatten(1)], dim=1)


def _pooled(rollouts: Examples, outcomes: Examples, weight: float) -> tuple[Floats32, ...]:
    weights = np.repeat(np.float32([1, weight]), [len(rollouts[1]), len(outcomes[1])])
    return *map(np.concatenate, zip(rollouts, outcomes, strict=True)), weights


def logistic(rollouts: Examples, outcomes: Examples, unseen: Floats32) -> Attempts:
    for weight in (1, 20, 1000):
        sequences, finished, weights = _pooled(rollouts, outcomes, weight)
        for name in TIME_FEATURES:
            column = [FEATURES["full"].index(name)]
            model = LogisticRegression().fit(sequences[:, -1, column], finished, weights)
            probability = model.predict_proba(unseen[:, -1, column])[:, 1]
            yield f"{name}, outcomes x{weight}", probability


def boosting(rollouts: Examples, outcomes: Examples, unseen: Floats32) -> Attempts:
    for weight in (1, 8):
        sequences, finished, weights = _pooled(rollouts, outcomes, weight)
        model = HistGradientBoostingClassifier(
            learning_rate=0.07, max_iter=300, min_samples_leaf=40, max_features=0.5, random_state=0
        )
        model.fit(_flat(torch.from_numpy(sequences)).numpy(), finished, weights)
        probability = model.predict_proba(_flat(torch.from_numpy(unseen)).numpy())[:, 1]
        yield f"outcomes x{weight}", probability
