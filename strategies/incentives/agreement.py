"""Whether what an update teaches agrees with the validation labels, whichever classes it holds."""

import numpy as np
from scipy.special import softmax

from twins.base.arrays import Floats, Ints

FORGIVEN_FORGETTING = 0.5
"""Skewed data makes a model forget what it knew. Wrong labels do too, so only a part is excused."""


def agreement(before: Floats, after: Floats, labels: Ints) -> float:
    """Compare logits [example, class]: are the classes that gain raised on their own examples?

    Return by how many standard deviations they are raised more there than on other classes'.
    A skew raises a class everywhere, which counts for nothing; wrong labels raise it elsewhere.
    It is NaN if the validation data lacks the classes that gain most.
    """
    gains = (softmax(after, 1) - softmax(before, 1)).mean(0).clip(0)
    classes = np.unique(labels)
    if gains[classes].sum() <= gains.sum() / 2:
        return np.nan
    known, change = _centred(before), _centred(after - before)
    forgotten = max(-(change * known).sum(), 0) / max((known**2).sum(), 1e-300)
    change += FORGIVEN_FORGETTING * forgotten * known
    change = change[:, classes]
    by_class = np.array([change[labels == each].mean(0) for each in classes])
    leads = (by_class.diagonal() - by_class.mean(0)) / np.maximum(change.std(0), 1e-300)
    return float(np.average(leads, weights=gains[classes]))


def _centred(logits: Floats) -> Floats:
    """Remove what all of an example's classes share, and what all of a class's examples do."""
    rows = logits - logits.mean(1, keepdims=True)
    return np.asarray(rows - rows.mean(0))
