"""The task, model, optimiser and learning rate that suit those that a user has named."""

from collections.abc import Mapping
from typing import Any

from dtfl_flower.config.learning import GRU, PRETRAINED, DataSettings
from dtfl_flower.config.references import is_reference
from dtfl_flower.config.task_kinds import kind_of

LEARNING_RATES = {
    ("", "adamw"): 0.001,
    (PRETRAINED, "adamw"): 0.003,
    (GRU, "adamw"): 0.01,
    (GRU, "sgd"): 1.0,
}
"""The defaults that differ from the key's own, by model ("" for any) and optimiser."""
SHORT_ROUNDS = {"twin.min-work": 0.5, "twin.max-work": 1.0}
"""For adapters. More steps in a round would save only transfers, which cost next to nothing."""


def usual_optimiser(values: Mapping[str, Any]) -> str:
    """SCAFFOLD's controls are defined for SGD alone."""
    is_of_text = (model := str(values.get("model"))) == GRU or model.startswith(PRETRAINED)
    return "adamw" if is_of_text and values.get("client") != "scaffold" else "sgd"


def with_suited_training(given: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(given)
    task, dataset = str(values.get("task", "auto")), str(values.get("dataset"))
    if "model" not in values and kind_of(DataSettings(task=task)) == "next-token":
        values["model"] = GRU
    model = str(values.get("model"))
    has_labels = values.get("label-column") or is_reference(dataset) or dataset.endswith(".npz")
    if model == GRU and task == "auto" and not has_labels:
        values["task"] = "next-token"
    family = PRETRAINED if model.startswith(PRETRAINED) else model
    optimiser = str(values.setdefault("optimiser", usual_optimiser(values)))
    if rate := LEARNING_RATES.get((family, optimiser)) or LEARNING_RATES.get(("", optimiser)):
        values.setdefault("learning-rate", rate)
    if family == PRETRAINED and values.get("strategy", "twin") in ("twin", "oracle"):
        return SHORT_ROUNDS | values
    return values
