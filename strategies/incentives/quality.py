"""Judges a round's updates on the organiser's validation data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from strategies.aggregation import MaskedMean, Weighted
from strategies.incentives.settings import IncentiveSettings
from twins.state import Bools, Floats, Ints
from twins.storage import Arrays

IDLE_EFFECT = 0.1
"""An update that moves the outputs by less than this share of what is usual did no training."""


def indicators(predicted: Ints, labels: Ints) -> Floats:
    """Return accuracy, macro precision and macro recall, over the classes in `labels`."""
    truths = np.bincount(labels, minlength=predicted.max() + 1)
    hits = np.bincount(labels, predicted == labels, len(truths))[truths > 0]
    claims = np.bincount(predicted, minlength=len(truths))[truths > 0]
    precision, recall = hits / np.maximum(claims, 1), hits / truths[truths > 0]
    return np.array([hits.sum() / len(labels), precision.mean(), recall.mean()])


@dataclass(frozen=True)
class Judge:
    logits_of: Callable[[Arrays], Floats]
    """Runs a model on the validation examples."""
    labels: Ints
    settings: IncentiveSettings

    def assess(self, current: Arrays, updates: Weighted) -> tuple[Floats, Bools]:
        """Return each update's quality, and whether it passes. A pruned one is merged first."""
        before, scores, effects = self._logits(current), [], []
        for update, _ in updates.values():
            logits = self._logits(MaskedMean(current, [(update, 1.0)]).result())
            scores.append(indicators(logits.argmax(1), self.labels))
            effects.append((logits - before).std())
        settings = self.settings
        weights = [settings.accuracy_weight, settings.precision_weight, settings.recall_weight]
        normalised = np.array(scores) / np.maximum(np.max(scores, 0), 1e-12)
        quality = np.average(normalised, 1, weights if any(weights) else None)
        if not settings.threshold:
            return quality, np.ones(len(quality), bool)
        # The global model scores well, so a free rider who sends it back would be paid the most.
        trained = np.array(effects) > IDLE_EFFECT * np.quantile(effects, 0.75)
        usual = np.median(quality[trained]) if trained.any() else 0.0
        return quality, trained & (quality >= settings.threshold * usual)

    def marginal_gains(self, current: Arrays, updates: Weighted) -> Floats:
        """Return how much the validation loss of the mean rises when each update is left out."""

        def loss_without(left_out: int | None) -> float:
            others = (update for device, update in updates.items() if device != left_out)
            chances = log_softmax(self._logits(MaskedMean(current, others).result()), 1)
            return -float(chances[np.arange(len(self.labels)), self.labels].mean())

        return np.array([loss_without(device) for device in updates]) - loss_without(None)

    def _logits(self, arrays: Arrays) -> Floats:
        return np.nan_to_num(self.logits_of(arrays).astype(float)).clip(-1e9, 1e9)
