"""The area under the ROC curve of each class against the rest, averaged over the classes that have
examples. Nodes cannot send each example's score, so they count their scores in fixed bins."""

import math

import numpy as np
import torch
from torch import Tensor

from twins.base.arrays import Floats, Ints

BINS = 256
SHARPNESS, REACH = 4.0, 6.0
"""Bins are even in asinh(SHARPNESS * log-odds) within ±REACH: narrow around chance, where a new
model's scores lie, and wide out to the log-odds of 50 that a confident one gives."""


def of_answers(answers: Tensor, labels: Ints) -> float:
    odds, held = _log_odds(answers), np.unique(labels)
    if len(held) < 2 or not np.isfinite(odds).all():
        return math.nan
    from sklearn.metrics import roc_auc_score

    return float(np.mean([roc_auc_score(labels == each, odds[:, each]) for each in held]))


def histograms(answers: Tensor, labels: Ints) -> Ints:
    """Return counts [class, whether the example is of it, bin], flattened."""
    classes = np.arange(answers.shape[1])
    above_chance = np.nan_to_num(_log_odds(answers) + math.log(max(1, len(classes) - 1)))
    places = np.arcsinh(SHARPNESS * above_chance.clip(-1e6, 1e6)) / REACH
    bins = ((places + 1) * BINS / 2).clip(0, BINS - 1).astype(np.int64)
    rows = 2 * classes + (labels[:, None] == classes)
    return np.bincount((rows * BINS + bins).ravel(), minlength=2 * len(classes) * BINS)


def of_histograms(counts: np.ndarray) -> float:
    """Two examples in one bin count as a tie."""
    tables = [table for table in counts.reshape(-1, 2, BINS) if table.sum(1).all()]
    if not tables:
        return math.nan
    from sklearn.metrics import roc_auc_score

    truth, scores = np.indices((2, BINS)).reshape(2, -1)
    return float(np.mean([roc_auc_score(truth, scores, sample_weight=t.ravel()) for t in tables]))


def are_possible(counts: np.ndarray, examples: np.ndarray) -> bool:
    expected = np.stack([examples.sum() - examples, examples], 1)
    return bool((counts >= 0).all() and (counts.reshape(-1, 2, BINS).sum(2) == expected).all())


def _log_odds(answers: Tensor) -> Floats:
    """They rank as probabilities do, but do not round to a tie where a model is sure."""
    logits = answers.double()
    best = logits.argmax(1, keepdim=True)
    logs = logits.log_softmax(1)
    odds = logs - torch.log1p(-logs.exp())
    rest = logits.scatter(1, best, -math.inf).logsumexp(1, keepdim=True)
    return odds.scatter(1, best, logits.gather(1, best) - rest).numpy()
