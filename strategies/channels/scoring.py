"""Asks devices how well a model fits their data."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from strategies.channels.channel import Channel
from strategies.channels.orders import Orders
from strategies.channels.waiting import for_all, gather, patiently
from strategies.protocol.contract import LARGEST_REPORT, MAX_EXAMPLES, printable
from strategies.submodels.policy import SubModel
from twins.base.arrays import Floats, Ints

CLASS_METRICS = ("class-examples", "class-correct", "class-losses")


@dataclass(frozen=True)
class Score:
    num_examples: float
    loss: float
    by_class: Floats = field(default_factory=lambda: np.zeros((3, 0)))
    """Rows of examples, right answers and summed losses. Empty if the device does not say."""


def questions(devices: Ints, model: SubModel, wait_s: float, **told: Any) -> Orders:
    return replace(Orders.of(devices, model, wait_s, **told), trains=False)


def ask(
    channel: Channel, asked: Orders, patient: bool = False, log: str = "dtfl"
) -> dict[int, Mapping[str, Any]]:
    """Return each device's metrics, if they come in time and are of some examples.

    A `patient` wait may be long. It ends early for a device that leaves, and names the silent.
    """
    until_s = channel.now_s() + float(asked.waits_s.max(initial=0))
    tickets = channel.send(asked)
    waiting = patiently(channel, tickets, asked.devices, until_s) if patient else None
    (came,) = gather(channel, waiting or for_all(tickets, until_s))
    channel.abandon(set(tickets) - set(came))
    problems, answers = dict.fromkeys(asked.devices.tolist() * patient, "no reply came in time"), {}
    for reply in channel.collect(came):
        problems.pop(reply.device, None)
        if problem := reply.error or reply.rejection:
            problems[reply.device] = problem
        elif examples_in(reply.metrics):
            answers[reply.device] = reply.metrics
        elif reply.metrics.get("num-examples") != 0:
            problems[reply.device] = "its metrics give no positive num-examples"
    for device, problem in problems.items():
        name = channel.name(device)
        logging.getLogger(log).warning("No evaluation from %s: %s", name, printable(problem))
    return answers


def evaluating_nodes(channel: Channel, final: bool) -> Ints:
    """Return the nodes that are free. A run's last figure is for the busy ones too."""
    return np.union1d(channel.available(), channel.connected()) if final else channel.available()


def examples_in(metrics: Mapping[str, Any]) -> float:
    count = metrics.get("num-examples")
    return count if isinstance(count, int | float) and 0 < count <= MAX_EXAMPLES else 0


def mean_metrics(each_devices: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Average each metric by examples, over the devices that give a finite value for it."""
    given: defaultdict[str, list[tuple[Any, float]]] = defaultdict(list)
    for metrics in filter(examples_in, each_devices):
        for key, value in metrics.items():
            if key != "num-examples" and (np.abs(np.array(value, float)) < LARGEST_REPORT).all():
                given[key].append((value, examples_in(metrics)))
    means = {}
    for key, pairs in given.items():
        values, weights = zip(*pairs, strict=True)
        if len({np.shape(value) for value in values}) == 1:
            means[key] = np.average(np.array(values, float), axis=0, weights=weights).tolist()
    return means


def scores_in(answers: Mapping[int, Mapping[str, Any]]) -> dict[int, Score]:
    """Return the sound answers of this project's client."""
    return {device: score for device, own in answers.items() if (score := score_of(own))}


def score_of(metrics: Mapping[str, Any]) -> Score | None:
    loss, count = metrics.get("loss"), examples_in(metrics)
    if not (count and isinstance(loss, int | float) and 0 <= loss < LARGEST_REPORT):
        return None
    return Score(count, loss, _by_class(metrics, count))


def _by_class(metrics: Mapping[str, Any], count: float) -> Floats:
    """Return the figures for each class if they are possible, and else none."""
    with suppress(KeyError, TypeError, ValueError):
        table = np.array([metrics[key] for key in CLASS_METRICS], float)
        examples, correct, _ = table
        possible = table.ndim == 2 and ((table >= 0) & (table < LARGEST_REPORT)).all()
        if possible and examples.sum() == count and (correct <= examples).all():
            return table
    return np.zeros((3, 0))
