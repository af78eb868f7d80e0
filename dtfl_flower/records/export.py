"""Turns a finished run's weights into an ordinary PyTorch model."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from dtfl_flower.config.schema import Config
from dtfl_flower.experiment import Experiment
from dtfl_flower.records.run_data import RunData
from dtfl_flower.records.weights import whole_state
from dtfl_flower.tasks.adapters.adapted import Adapted
from dtfl_flower.tasks.models.calling import in_mode, logits_of
from dtfl_flower.tasks.models.description import describe_model
from dtfl_flower.tasks.models.shrinking import BATCH_NORMS, shrink
from dtfl_flower.tasks.models.state import load_arrays
from strategies.settings import PruningSettings
from strategies.submodels.policy import SubModelPolicy
from twins.base.errors import InputError
from twins.base.streams import stream

CALIBRATION_BATCHES, CALIBRATION_BATCH_SIZE = 16, 128


def export_model(
    config: Config, data: RunData, weights: Path, width: float, awake: float
) -> nn.Module:
    """`awake` is the width to which training had widened the model."""
    if not 0 < width <= 1:
        raise InputError(f"width: must be above 0 and at most 1, not {width}")
    experiment = Experiment(config, data.schema)
    model = shrink(experiment.model, None)  # A copy: the user's factory may return one object.
    state = whole_state(experiment.frozen, weights)
    try:
        load_arrays(model, state)
    except RuntimeError as error:
        raise InputError(f"{weights}: no weights for model {config.model!r} ({error})") from error
    if isinstance(model, Adapted):
        if width < 1:
            raise InputError("width: fewer adapters would not make a pre-trained model any smaller")
        model.keeps_outputs = False  # Its new owner may change any of its weights.
    if width == 1:
        return in_mode(model, False)
    pruning, layout = _pruning_of(config), describe_model(model, experiment.input_shape)
    policy = SubModelPolicy(layout, pruning, config.batch_size, config.seed)
    cut = replace(policy, awake=width).core(state)
    scaling = replace(policy, awake=awake).scaling(width)
    small = in_mode(shrink(model, cut.mask, scaling, baked=True), False)
    if cut.mask:
        _measure_norms(small, data, config.seed)
    return small


def _pruning_of(config: Config) -> PruningSettings:
    """Cut and scale as training did. Where its units kept changing, keep the largest."""
    scaling = {
        "heterofl": config.heterofl.scaling,
        "fedrolex": config.heterofl.scaling,
        "federated-dropout": config.federated_dropout.scaling,
    }.get(config.strategy, config.pruning.scaling)
    prefix = config.strategy == "heterofl" or config.pruning.units == "prefix"
    return PruningSettings(units="prefix" if prefix else "magnitude", scaling=scaling)


@torch.no_grad()
def _measure_norms(model: nn.Module, data: RunData, seed: int) -> None:
    """The run's batch statistics are a mean over all widths, so measure this width's own."""
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, BATCH_NORMS)}
    if not momenta:
        return
    try:
        x = data.x_train
    except InputError as error:
        logging.getLogger("dtfl").warning("BatchNorm keeps the run's own statistics. %s", error)
        return
    for norm in momenta:
        norm.reset_running_stats()
        norm.train().momentum = None
    shape = CALIBRATION_BATCHES, CALIBRATION_BATCH_SIZE
    for rows in stream(seed, "export").integers(len(x), size=shape):
        logits_of(model, torch.from_numpy(x[rows]))
    for norm, momentum in momenta.items():
        norm.eval().momentum = momentum
