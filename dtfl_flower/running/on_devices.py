"""Scores the final model on each device's held-out examples, where the server has them all."""

import numpy as np

from dtfl_flower.experiment import Experiment
from dtfl_flower.records.devices import DeviceScore, DeviceScores
from dtfl_flower.training.held_out import dealt_rows, owned_rows
from twins.base.arrays import Arrays
from twins.base.streams import stream

MOST_DEVICES = 5000
"""A larger fleet is sampled."""


def score_on_devices(experiment: Experiment, arrays: Arrays, metric: str) -> DeviceScores:
    config, data, scoring = experiment.config, experiment.data, experiment.clients.score
    sizes = scoring.partition.sizes
    devices = np.flatnonzero(sizes)
    if len(devices) > MOST_DEVICES:
        devices = np.sort(stream(config.seed, "devices").choice(devices, MOST_DEVICES, False))
    codes = data.owners.test_codes if data.owners and config.partition == "column" else None
    if codes is None:
        held_out = dealt_rows(data, scoring.partition, devices, config.seed)
    else:
        held_out = owned_rows(codes, len(sizes), devices)
    held_out = {device: rows for device, rows in held_out.items() if len(rows)}

    def metrics(device: int) -> dict[str, float]:
        pieces = scoring.evaluator.pieces(data.x_test[rows := held_out[device]], data.y_test[rows])
        return experiment.task.scores.evaluate(pieces, metric).metrics

    scoring.evaluator.load(arrays)
    scores = {d: DeviceScore(d, len(rows), metrics(d)) for d, rows in held_out.items()}
    if steps := config.fine_tune_steps:
        for device, tuned in scoring.fine_tuned(arrays, list(held_out), steps):
            scoring.evaluator.load(tuned)
            scores[device] = scores[device]._replace(fine_tuned=metrics(device))
    return DeviceScores(list(scores.values()), codes is not None)
