"""How good a model's answers are."""

from dtfl_flower.tasks.scores.classes import ClassScores
from dtfl_flower.tasks.scores.own import OwnScores
from dtfl_flower.tasks.scores.regression import RegressionScores
from dtfl_flower.tasks.scores.scores import Evaluation, Scores
from dtfl_flower.tasks.scores.tokens import TokenScores

__all__ = ["ClassScores", "Evaluation", "OwnScores", "RegressionScores", "Scores", "TokenScores"]
