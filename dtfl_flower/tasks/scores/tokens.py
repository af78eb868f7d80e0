"""Scores of logits [example, position, vocabulary] against tokens [example, position]."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dtfl_flower.tasks.scores.scores import Figures, Scores, Sums, ratio
from dtfl_flower.tasks.tokens import NO_TARGET
from twins.base.arrays import Shape

COUNT, CORRECT, LOSSES = "tokens", "token-correct", "token-losses"
MOST_POSITIONS = 2**20


class TokenScores(Scores):
    """Every metric is per token, and leaves out padding."""

    NAMES = ("perplexity", "accuracy", "loss")

    @property
    def in_pieces(self) -> bool:
        return True

    def made_up(self, outputs: int, input_shape: Shape) -> tuple[Tensor, Tensor]:
        shape, draws = (2, input_shape[0]), torch.Generator().manual_seed(0)
        answers = torch.rand(*shape, outputs, generator=draws)
        return answers, torch.randint(outputs, shape, generator=draws)

    def sums(self, answers: Tensor, y: Tensor, pooled: str = "") -> Sums:
        logits, tokens = answers.flatten(0, 1), y.flatten().to(answers.device)
        losses = functional.cross_entropy(logits, tokens, ignore_index=NO_TARGET, reduction="none")
        terms = {
            COUNT: tokens != NO_TARGET,
            CORRECT: logits.argmax(1) == tokens,
            LOSSES: losses.double(),
        }
        return {name: np.array([each.sum().item()]) for name, each in terms.items()}

    def figures(self, sums: Sums) -> Figures:
        loss = ratio(sums[LOSSES], sums[COUNT])
        with np.errstate(over="ignore"):
            perplexity = float(np.exp(loss))
        accuracy = ratio(sums[CORRECT], sums[COUNT])
        return {"perplexity": perplexity, "accuracy": accuracy, "loss": loss}

    def are_possible(self, sums: Sums, examples: float) -> bool:
        count, correct, losses = (sums[name][0] for name in (COUNT, CORRECT, LOSSES))
        return bool(0 <= correct <= count <= examples * MOST_POSITIONS and losses >= 0)
