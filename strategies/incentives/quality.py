"""Judges a round's updates on the organiser's validation data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from strategies.aggregation.aggregator import Updates
from strategies.aggregation.mean import merged_into
from strategies.incentives.agreement import agreement
from strategies.incentives.settings import IncentiveSettings
from twins.base.arrays import Arrays, Bools, Floats, Ints

IDLE_EFFECT, WILD_EFFECT = 0.001, 10.0
"""Times the usual move of the outputs. Honest training, even on little data, lies between."""
DOUBTFUL, CONTRARY = -0.1, -0.5
"""Agreements. That of a device with a single class may be near 0 although its labels are right."""
LEEWAY_IF_POOR = 0.7
"""Of how far an agreement may otherwise lag behind the median."""
EFFECT, AGREEMENT = 3, 4
"""Their places among an update's marks, after the three indicators."""
NOISE_MARGIN, TOO_SMALL_TO_TELL, MOST_ROWS = 1.3, 0.25, 64


def indicators(predicted: Ints, labels: Ints) -> Floats:
    """Return accuracy, macro precision and macro recall, over the classes in `labels`."""
    truths = np.bincount(labels, minlength=predicted.max() + 1)
    hits = np.bincount(labels, predicted == labels, len(truths))[truths > 0]
    claims = np.bincount(predicted, minlength=len(truths))[truths > 0]
    precision, recall = hits / np.maximum(claims, 1), hits / truths[truths > 0]
    return np.array([hits.sum() / len(labels), precision.mean(), recall.mean()])


def is_noise(current: Arrays, update: Updates) -> bool:
    """Say whether the change to the largest tensor is spread as evenly as white noise is.

    Training puts much of it in a few directions. In an m by n matrix of noise, the strongest
    direction holds (root m + root n) squared over mn of the energy (the Marchenko-Pastur law).
    """
    name = max(update.arrays, key=lambda name: update.arrays[name].size)
    start = current[name][update.mask.index(name) if update.mask else ...]
    (change,) = (update.arrays[name].astype(float) - start) * update.held.get(name, 1)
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

    def examine(self, current: Arrays, updates: dict[int, Updates]) -> dict[int, Floats]:
        """Return each update's three indicators, how far it moves the outputs, and its agreement.

        A pruned update is merged into the model first. Mere noise counts as moving nothing.
        """
        before, marks = self._logits(current), {}
        for device, update in updates.items():
            logits = self._logits(merged_into(current, update.weighing(1)))
            effect = 0.0 if is_noise(current, update) else (logits - before).std()
            agrees = agreement(before, logits, self.labels)
            marks[device] = np.append(indicators(logits.argmax(1), self.labels), [effect, agrees])
        return marks

    def quality(self, marks: Floats) -> Floats:
        """Weigh the indicators of [device, mark], each divided by the best device's."""
        settings = self.settings
        weights = [settings.accuracy_weight, settings.precision_weight, settings.recall_weight]
        normalised = marks[:, :EFFECT] / np.maximum(marks[:, :EFFECT].max(0), 1e-12)
        return np.asarray(np.average(normalised, 1, weights if any(weights) else None))

    def passes(self, marks: Floats) -> Bools:
        """Honest training on skewed data has a poor quality too, so that alone fails no update."""
        if not (threshold := self.settings.threshold):
            return np.ones(len(marks), bool)
        quality, effects, agrees = self.quality(marks), marks[:, EFFECT], marks[:, AGREEMENT]
        # The global model scores well, so a free rider who sends it back would be paid the most.
        trained = effects > IDLE_EFFECT * np.quantile(effects, 0.75)

        def usual(values: Floats) -> float:
            known = values[trained & ~np.isnan(values)]
            return float(np.median(known)) if len(known) else 0.0

        poor = quality < threshold * usual(quality)
        suspect = (agrees < DOUBTFUL) | (effects > WILD_EFFECT * usual(effects))
        contradicts = (agrees < CONTRARY) & (quality <= usual(quality))
        # A few steps on wrong labels hardly lower the quality, but their direction shows.
        leeway = np.where(poor, LEEWAY_IF_POOR, 1) / threshold
        dissents = agrees < np.minimum(usual(agrees) - leeway, usual(agrees) / 2)
        return np.asarray(trained & ~((poor & suspect) | contradicts | dissents))

    def marginal_gains(self, current: Arrays, updates: dict[int, Updates]) -> Floats:
        """Return how much the validation loss of the mean rises when each update is left out."""

        def loss_without(left_out: int | None) -> float:
            others = (update for device, update in updates.items() if device != left_out)
            chances = log_softmax(self._logits(merged_into(current, *others)), 1)
            return -float(chances[np.arange(len(self.labels)), self.labels].mean())

        return np.array([loss_without(device) for device in updates]) - loss_without(None)

    def _logits(self, arrays: Arrays) -> Floats:
        return np.nan_to_num(self.logits_of(arrays).astype(float)).clip(-1e9, 1e9)
