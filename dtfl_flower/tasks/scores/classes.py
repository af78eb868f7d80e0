"""Scores of logits [example, class] against labels [example]."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dtfl_flower.tasks.scores import auroc
from dtfl_flower.tasks.scores.scores import Figures, Scores, Sums, ratio
from twins.base.arrays import Shape

EXAMPLES, CORRECT, LOSSES = "class-examples", "class-correct", "class-losses"
PREDICTED, RANKS = "class-predicted", "class-ranks"


class ClassScores(Scores):
    NAMES = ("accuracy", "balanced-accuracy", "macro-f1", "auroc", "loss")

    def made_up(self, outputs: int, input_shape: Shape) -> tuple[Tensor, Tensor]:
        y = torch.arange(max(8, outputs)) % outputs
        return torch.randn(len(y), outputs, generator=torch.Generator().manual_seed(0)), y

    def sums(self, answers: Tensor, y: Tensor, pooled: str = "") -> Sums:
        classes, labels, predicted = answers.shape[1], y.numpy(), answers.argmax(1).numpy()
        losses = functional.cross_entropy(answers, y, reduction="none").double().numpy()
        sums = {
            EXAMPLES: np.bincount(labels, minlength=classes),
            CORRECT: np.bincount(labels[predicted == labels], minlength=classes),
            LOSSES: np.bincount(labels, losses, classes),
            PREDICTED: np.bincount(predicted, minlength=classes),
        }
        return sums | ({RANKS: auroc.histograms(answers, labels)} if pooled == "auroc" else {})

    def figures(self, sums: Sums) -> Figures:
        examples, correct = sums[EXAMPLES], sums[CORRECT]
        held, either = examples > 0, examples + sums[PREDICTED]
        figures = {
            "accuracy": ratio(correct, examples),
            "balanced-accuracy": ratio(correct[held] / examples[held], held),
            "macro-f1": ratio(2 * correct[either > 0] / either[either > 0], either > 0),
            "loss": ratio(sums[LOSSES], examples),
        }
        return figures | ({"auroc": auroc.of_histograms(sums[RANKS])} if RANKS in sums else {})

    def are_possible(self, sums: Sums, examples: float) -> bool:
        held, predicted = sums[EXAMPLES], sums[PREDICTED]
        return bool(
            all((sums[name] >= 0).all() for name in (CORRECT, LOSSES))
            and held.sum() == predicted.sum() == examples
            and (sums[CORRECT] <= np.minimum(held, predicted)).all()
            and (RANKS not in sums or auroc.are_possible(sums[RANKS], held))
        )

    def exact(self, answers: Tensor, y: Tensor, metric: str) -> Figures:
        if metric == "auroc":
            return {metric: auroc.of_answers(answers, y.numpy())}
        if metric not in ("balanced-accuracy", "macro-f1"):
            return {}
        from sklearn.metrics import f1_score, recall_score

        pair = y.numpy(), answers.argmax(1).numpy()
        if metric == "macro-f1":
            return {metric: float(f1_score(*pair, average="macro"))}
        # This is `balanced_accuracy_score`, less its warning of classes that have no example.
        return {metric: float(recall_score(*pair, labels=np.unique(pair[0]), average="macro"))}
