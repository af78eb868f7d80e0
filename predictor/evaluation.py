"""How good predicted probabilities are, and which inputs moved one."""

from dataclasses import dataclass

import numpy as np
import torch

from predictor.bins import calibration_bins
from predictor.features import FEATURES, Floats32
from predictor.model import Predictor
from twins.base.arrays import Bools, Floats


@dataclass(frozen=True)
class Scores:
    examples: int
    finished_share: float
    auroc: float
    brier: float
    calibration_error: float
    """The mean gap between predicted and observed rates, over ten equal bins."""
    precision: float
    recall: float
    f1: float


def score(probability: Floats, finished: Bools, threshold: float) -> Scores:
    from sklearn import metrics  # Slow to import, and runs do not need it.

    bins = calibration_bins(probability)
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        finished, probability > threshold, average="binary", zero_division=0.0
    )
    both_outcomes = 0 < finished.sum() < len(finished)
    return Scores(
        examples=len(finished),
        finished_share=float(finished.mean()),
        auroc=float(metrics.roc_auc_score(finished, probability)) if both_outcomes else np.nan,
        brier=float(np.mean((probability - finished) ** 2)),
        calibration_error=float(
            np.abs(np.bincount(bins, probability - finished)).sum() / len(finished)
        ),
        precision=float(precision),
        recall=float(recall),
        f1=float(f1),
    )


@torch.inference_mode()
def inspect(predictor: Predictor, sequence: Floats32) -> tuple[float, list[float]]:
    """Return one [L, F] input's probability, and the temporal attention over its steps."""
    steps = torch.from_numpy(sequence)[None]
    logit, alpha = predictor.network.what_if(steps[:, :-1], steps[:, -1:])
    return logit.double().sigmoid().item(), alpha[0, 0].tolist()


def average_probability(predictor: Predictor) -> float:
    """The probability that `attribute` starts from."""
    return inspect(predictor, np.tile(predictor.network.mean.numpy(), (predictor.window, 1)))[0]


def attribute(predictor: Predictor, sequence: Floats32, steps: int = 256) -> dict[str, float]:
    """Share out, by integrated gradients, how one [L, F] input's probability differs from that
    of the average input. The feature attention cannot say this: it weighs latent dimensions."""
    network = predictor.network
    offset = (torch.from_numpy(sequence) - network.mean).nan_to_num()
    path = network.mean + (torch.arange(steps)[:, None, None] + 0.5) / steps * offset
    (gradient,) = torch.autograd.grad(network(path.requires_grad_()).sigmoid().sum(), path)
    shares = (gradient.mean(0) * offset).sum(0).tolist()
    return dict(zip(FEATURES[predictor.feature_set], shares, strict=True))
