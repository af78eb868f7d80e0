"""Judges a round's updates on the organiser's validation data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from strategies.aggregation import Contribution, MaskedMean, Weighted
from strategies.incentives.settings import IncentiveSettings
from twins.state import Bools, Floats, Ints
from twins.storage import Arrays

IDLE_EFFECT = 0.1
"""An update that moves the outputs by less than this share of what is usual did no training."""
NOISE_MARGIN, TOO_SMALL_TO_TELL, MOST_ROWS = 1.3, 0.25, 64


def indicators(predicted: Ints, labels: Ints) -> Floats:
    """Return accuracy, macro precision and macro recall, over the classes in `labels`."""
    truths = np.bincount(labels, minlength=predicted.max() + 1)
    hits = np.bincount(labels, predicted == labels, len(truths))[truths > 0]
    claims = np.bincount(predicted, minlength=len(truths))[truths > 0]
    precision, recall = hits / np.maximum(claims, 1), hits / truths[truths > 0]
    return np.array([hits.sum() / len(labels), precision.mean(), recall.mean()])


def is_noise(current: Arrays, update: Contribution) -> bool:
    """Say whether the change to the largest tensor is spread as evenly as white noise is.

    Training puts much of it in a few directions. In an m by n matrix of noise, the strongest
    direction holds (root m + root n) squared over mn of the energy (the Marchenko-Pastur law).
    """
    name = max(update.arrays, key=lambda name: update.arrays[name].size)
    start = current[name][update.mask.index(name) if update.mask else ...]
    change = (update.arrays[name].astype(float) - start) * update.held.get(name, 1)
    change = change.reshape(len(change), -1)[:MOST_ROWS]
    of_noise = np.sqrt(change.shape).sum() ** 2 / change.size
    if of_noise > TOO_SMALL_TO_TELL:
        return False
    energies = np.linalg.eigvalsh(change @ change.T)
    return bool(energies[-1] < NOISE_MARGIN * of_noise * energies.sum())


@dataclass(frozen=True)
class Judge:
    logits_of: Callable[[Arrays], Floats]
    """Runs a model on the validation examples."""
    labels: Ints
    settings: IncentiveSettings

    def examine(self, current: Arrays, updates: Weighted) -> dict[int, Floats]:
        """Return each update's three indicators, and how far it moves the outputs.

        A pruned update is merged into the model first. Mere noise counts as moving nothing.
        """
        before, marks = self._logits(current), {}
        for device, (update, _) in updates.items():
            logits = self._logits(MaskedMean(current, [(update, 1.0)]).result())
            effect = 0.0 if is_noise(current, update) else (logits - before).std()
            marks[device] = np.append(indicators(logits.argmax(1), self.labels), effect)
        return marks

    def quality(self, marks: Floats) -> Floats:
        """Weigh the indicators of [device, mark], each divided by the best device's."""
        settings = self.settings
        weights = [settings.accuracy_weight, settings.precision_weight, settings.recall_weight]
        normalised = marks[:, :-1] / np.maximum(marks[:, :-1].max(0), 1e-12)
        return np.asarray(np.average(normalised, 1, weights if any(weights) else None))

    def passes(self, marks: Floats) -> Bools:
        if not self.settings.threshold:
            return np.ones(len(marks), bool)
        # The global model scores well, so a free rider who sends it back would be paid the most.
        quality, effects = self.quality(marks), marks[:, -1]
        trained = effects > IDLE_EFFECT * np.quantile(effects, 0.75)
        usual = np.median(quality[trained]) if trained.any() else 0.0
        return np.asarray(trained & (quality >= self.settings.threshold * usual))

    def marginal_gains(self, current: Arrays, updates: Weighted) -> Floats:
        """Return how much the validation loss of the mean rises when each update is left out."""

        def loss_without(left_out: int | None) -> float:
            others = (update for device, update in updates.items() if device != left_out)
            chances = log_softmax(self._logits(MaskedMean(current, others).result()), 1)
            return -float(chances[np.arange(len(self.labels)), self.labels].mean())

        return np.array([loss_without(device) for device in updates]) - loss_without(None)

    def _logits(self, arrays: Arrays) -> Floats:
        return np.nan_to_num(self.logits_of(arrays).astype(float)).clip(-1e9, 1e9)
