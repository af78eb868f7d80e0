import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn

from dtfl_flower.tasks.models.built_in import build_model
from dtfl_flower.training.evaluation import Evaluator


def test_scores_by_hand():
    # The logits are the inputs, so these are the predicted chances. No example is of class 1.
    chances = np.array([[0.5, 0.25, 0.25], [0.25, 0.5, 0.25], [0.1, 0.1, 0.8], [0.25, 0.25, 0.5]])
    arrays = {"weight": np.eye(3, dtype="f4"), "bias": np.zeros(3, "f4")}
    scores = Evaluator(nn.Linear(3, 3))(arrays, np.log(chances, dtype="f4"), np.array([0, 0, 2, 2]))
    assert scores.metrics["accuracy"] == 3 / 4
    assert scores.sums["class-correct"].tolist() == [1, 0, 2]
    assert scores.metrics["loss"] == pytest.approx(-np.log(0.5 * 0.25 * 0.8 * 0.5) / 4)


@pytest.mark.parametrize("normalised", [False, True])
def test_scores_over_several_batches_are_scikit_learns(normalised):
    def model(seed):
        cnn = build_model("cnn", (2, 8, 8), 3, seed)
        return nn.Sequential(nn.BatchNorm2d(2), nn.Dropout(), *cnn) if normalised else cnn

    rng, own, scored = np.random.default_rng(0), model(0), model(1).eval()
    x = rng.normal(size=(1207, 2, 8, 8)).astype("f4") * 30
    y = rng.integers(3, size=len(x))
    arrays = {name: tensor.numpy() for name, tensor in scored.state_dict().items()}
    scores = Evaluator(own)(arrays, x, y)

    chances = scored(torch.from_numpy(x)).detach().double().softmax(1).numpy()
    assert scores.metrics["accuracy"] == metrics.accuracy_score(y, chances.argmax(1))
    assert scores.metrics["loss"] == pytest.approx(metrics.log_loss(y, chances), rel=1e-5)
    recalls = metrics.recall_score(y, chances.argmax(1), average=None)
    assert scores.metrics["balanced-accuracy"] == pytest.approx(recalls.mean())
    assert own.training
    torch.testing.assert_close(own.state_dict(), model(0).state_dict())
