"""A task of your own: dtfl run --set task=examples.own_task:RareClasses"""

import torch
from sklearn.metrics import cohen_kappa_score
from torch.nn import functional


class RareClasses:
    """Every method is optional. What is left out comes from the built-in task of this kind."""

    kind = "classification"
    lower_is_better = ("brier",)

    def batches(self, y, batch_size, rng):
        """Yield one epoch, as positions among a device's labels. Rare classes are drawn more."""
        chances = 1 / torch.from_numpy(y).bincount().numpy()[y]
        for _ in range(0, len(y), batch_size):
            yield rng.choice(len(y), batch_size, p=chances / chances.sum())

    def augment(self, x, y, rng):
        """Draw from `rng`, so that a run can be repeated and resumed."""
        return x + x.new_tensor(rng.normal(0, 0.1, x.shape)), y

    def loss(self, outputs, y):
        """Return one loss for each example. This is the focal loss."""
        losses = functional.cross_entropy(outputs, y, reduction="none")
        return (1 - torch.exp(-losses)) ** 2 * losses

    def metrics(self, outputs, y):
        """The first is the one that `target` applies to, unless `metric` names another."""
        errors = outputs.softmax(1) - functional.one_hot(y, outputs.shape[1])
        return {
            "brier": errors.square().sum(1).mean(),
            "kappa": cohen_kappa_score(y, outputs.argmax(1)),
        }

    def optimiser(self, parameters, learning_rate):
        return torch.optim.SGD(parameters, learning_rate, momentum=0.9, nesterov=True)
