"""Each task's metrics are scikit-learn's, whether of all answers or pooled from nodes' sums."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional

from dtfl_flower import InputError
from dtfl_flower.running.pooling import Pooling
from dtfl_flower.tasks.next_token import NEXT_TOKEN
from dtfl_flower.tasks.scores import ClassScores, OwnScores, RegressionScores, TokenScores
from dtfl_flower.training import evaluation

MEAN, DEVIATION = np.array([100.0, -3.0]), np.array([20.0, 0.5])
REGRESSION = RegressionScores(MEAN, DEVIATION, ["height", "tilt"])


def sent(scores, answers, y, metric=""):
    sums = scores.sums(answers, y, metric)
    return {"num-examples": len(y), **{name: each.tolist() for name, each in sums.items()}}


def pooled(scores, answers, y, metric="", cuts=(1, 40)):
    pooling = Pooling(scores, metric, answers.shape[-1], y.shape[1:])
    parts = zip(answers.tensor_split(cuts), y.tensor_split(cuts), strict=True)
    return pooling.pooled([pooling.read(sent(scores, *part, metric)) for part in parts]).metrics


def classified(seed, classes, held, sureness=1.0):
    """Sorted by label, so that a node may hold a single class."""
    rng = np.random.default_rng(seed)
    y = np.sort(rng.choice(held, 300))
    logits = (rng.normal(size=(300, classes)) + np.eye(classes)[y]) * sureness
    return torch.tensor(logits, dtype=torch.float32), torch.from_numpy(y)


def regressed():
    y = torch.randn(90, 2, generator=torch.Generator().manual_seed(0))
    return y + y.roll(1, 0) * torch.tensor([0.3, 2.0]), y


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize(
    ("classes", "held", "sureness"),
    [(2, [0, 1], 1), (2, [0, 0, 0, 1], 0.05), (3, [0, 1, 2], 5), (5, [0, 3, 3, 4], 1)],
)
def test_class_metrics(classes, held, sureness):
    answers, y = classified(classes, classes, held, sureness)
    chances, predicted = answers.double().softmax(1).numpy(), answers.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(y, predicted),
        "balanced-accuracy": metrics.balanced_accuracy_score(y, predicted),
        "macro-f1": metrics.f1_score(y, predicted, average="macro"),
        "auroc": np.mean([metrics.roc_auc_score(y == c, chances[:, c]) for c in set(held)]),
        "loss": metrics.log_loss(y, chances, labels=range(classes)),
    }
    for name, value in expected.items():
        assert ClassScores().evaluate([(answers, y)], name).metrics[name] == pytest.approx(value)
        tolerance = 2e-3 if name == "auroc" else 1e-6
        assert pooled(ClassScores(), answers, y, name)[name] == pytest.approx(value, abs=tolerance)


def test_auroc_ranks_sure_answers_and_is_undefined_for_one_class_or_a_diverged_model():
    def auroc(second_logits, y):
        answers = torch.tensor([[0.0, each] for each in second_logits])
        return ClassScores().evaluate([(answers, torch.tensor(y))], "auroc").metrics["auroc"]

    assert auroc([100, 200, 300, 400], [0, 1, 0, 1]) == 3 / 4
    assert math.isnan(auroc([1, 2], [1, 1]))
    assert math.isnan(auroc([1, math.nan], [0, 1]))


def test_regression_metrics_are_in_the_users_units():
    answers, y = regressed()
    pair = [each.numpy() * DEVIATION + MEAN for each in (y, answers)]
    expected = {"loss": functional.mse_loss(answers, y).item()}
    for name, measure in (
        ("rmse", metrics.root_mean_squared_error),
        ("mae", metrics.mean_absolute_error),
        ("r2", metrics.r2_score),
    ):
        height, tilt = measure(*pair, multioutput="raw_values")
        expected |= {name: measure(*pair), f"{name}:height": height, f"{name}:tilt": tilt}
    for name in REGRESSION.NAMES:
        assert REGRESSION.evaluate([(answers, y)], name).metrics == pytest.approx(expected)
    assert pooled(REGRESSION, answers, y) == pytest.approx(expected)
    assert math.isnan(REGRESSION.evaluate([(answers * math.inf, y)], "rmse").metrics["rmse"])
    assert math.isnan(REGRESSION.evaluate([(answers, y * 0 + 0.1)]).metrics["r2"])


def test_tokens_are_scored_piece_by_piece_without_padding(monkeypatch):
    torch.manual_seed(0)
    model, x, y = nn.Embedding(7, 7), torch.randint(7, (50, 6)), torch.randint(7, (50, 6))
    y[::3, 2:] = -100
    answers, kept = model(x).detach(), y >= 0
    loss = functional.cross_entropy(answers[kept], y[kept]).item()
    accuracy = (answers[kept].argmax(1) == y[kept]).double().mean().item()
    expected = pytest.approx({"perplexity": math.exp(loss), "accuracy": accuracy, "loss": loss})
    assert pooled(TokenScores(), answers, y) == expected

    monkeypatch.setitem(evaluation.MOST_LOGITS, "cpu", 200)
    evaluator = evaluation.Evaluator(model, task=NEXT_TOKEN)
    arrays = {"weight": model.weight.detach().numpy()}
    assert evaluator(arrays, x.numpy(), y.numpy()).metrics == expected
    assert max(own.numel() for own, _ in evaluator.pieces(x.numpy(), y.numpy())) == 4 * 6 * 7


def test_a_users_metrics_come_first_in_the_users_units_and_their_loss_is_scaled():
    def measure(answers, y):
        return {"largest": (answers - y).abs().max(), "bias": (answers - y).mean()}

    scores = OwnScores(REGRESSION, measure, ["largest"], lambda a, y: (a - y).abs().mean(1))
    offered = scores.metrics(2, (3,))
    assert list(offered) == ["largest", "bias", "rmse", "mae", "r2", "loss"]
    assert (offered["largest"].lower_is_better, offered["bias"].lower_is_better) == (True, False)
    answers, y = regressed()
    errors, found = (answers - y).numpy() * DEVIATION, scores.evaluate([(answers, y)]).metrics
    assert (found["largest"], found["bias"]) == pytest.approx((abs(errors).max(), errors.mean()))
    assert found["loss"] == pytest.approx(functional.l1_loss(answers, y).item())
    parts = abs(errors[:30]).max(), abs(errors[30:]).max()
    mean_of_parts = {"largest": np.average(parts, weights=(30, 60))}
    assert pooled(scores, answers, y, cuts=[30]) == pytest.approx(found | mean_of_parts)


def test_a_users_metric_leaves_out_the_nodes_on_which_it_is_undefined():
    def measure(answers, y):
        if len(y.unique()) < 2:
            raise ValueError("one class")
        return {"ones": y.double().mean()}

    scores, (answers, y) = OwnScores(ClassScores(), measure), classified(0, 2, [0, 1])
    assert pooled(scores, answers, y, cuts=[40])["ones"] == y[40:].double().mean()
    assert math.isnan(scores.evaluate([(answers * math.nan, y)]).metrics["ones"])


@pytest.mark.parametrize(
    ("found", "lower", "message"),
    [({"rmse": 1}, (), "'rmse' is taken"), ({"a": 1}, ["b"], "'b' is to be low"), (3, (), "dict")],
)
def test_bad_metrics_of_a_user_are_refused(found, lower, message):
    with pytest.raises(InputError, match=message):
        OwnScores(REGRESSION, lambda *_: found, lower).metrics(2, (3,))


@pytest.mark.parametrize("kind", ["classes", "regression", "tokens"])
def test_a_node_cannot_send_sums_that_no_examples_give(kind):
    scores, metric = {
        "classes": (ClassScores(), "auroc"),
        "regression": (REGRESSION, ""),
        "tokens": (TokenScores(), ""),
    }[kind]
    pooling = Pooling(scores, metric, 2, (4,))
    honest = sent(scores, *scores.made_up(2, (4,)), metric)
    assert pooling.read(honest)
    for name in honest.keys() - {"num-examples"}:
        own = honest[name]
        for lie in ([-1e9, *own[1:]], [math.nan, *own[1:]], [*own, 0], 3, "text", None):
            assert pooling.read(honest | {name: lie}) is None, (name, lie)
