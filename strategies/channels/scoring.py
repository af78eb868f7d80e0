"""Asks devices to score the model on their own examples."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict

from strategies.channels.channel import EXPIRY_GRACE_S, Channel, FleetView, Reply
from strategies.channels.live import LiveChannel
from strategies.channels.patience import looks_s
from strategies.protocol.contract import (
    ARRAYS,
    CONFIG,
    LARGEST_REPORT,
    MAX_EXAMPLES,
    METRICS,
    Instruction,
)
from twins.base.arrays import Floats, Ints

SCOUTING_BATCHES = 4
CLASS_METRICS = ("class-examples", "class-correct", "class-losses")


@dataclass(frozen=True)
class Score:
    num_examples: float
    loss: float
    accuracy: float
    by_class: Floats = field(default_factory=lambda: np.zeros((3, 0)))
    """Rows of examples, right answers and summed losses. Empty if the device does not say."""


def scoring_content(arrays: ArrayRecord, instruction: Instruction) -> RecordDict:
    return RecordDict({ARRAYS: arrays, CONFIG: ConfigRecord(instruction.to_scalars())})


def questions(fleet: FleetView, devices: Ints, content: RecordDict, wait_s: float) -> list[Message]:
    return [
        Message(content, fleet.node_id(device), MessageType.EVALUATE, ttl=wait_s + EXPIRY_GRACE_S)
        for device in sorted(devices.tolist())
    ]


def ask(
    channel: Channel, devices: Ints, content: RecordDict, wait_s: float, watch: bool = False
) -> list[Reply]:
    """Send an evaluation message to each device, and return the replies that come in time.

    With `watch`, the wait may be long, and it ends early for a device that leaves.
    """
    until_s = channel.now_s() + wait_s
    waiting = dict.fromkeys(devices.tolist(), until_s)
    channel.push(sent := questions(channel, devices, content, wait_s))
    message_ids = {message.metadata.message_id for message in sent}
    answers: list[Reply] = []
    others: list[Reply] = []
    for look_s in looks_s(channel, waiting) if watch else [until_s]:
        while waiting and (reply := channel.next_reply(look_s)):
            if reply.message.metadata.reply_to_message_id in message_ids:
                answers.append(reply)
                waiting.pop(reply.device, None)
            else:
                others.append(reply)
    channel.abandon(set(devices.tolist()).difference(reply.device for reply in answers))
    if isinstance(channel, LiveChannel):  # Only there can training replies arrive meanwhile.
        channel.put_back(others)
    return answers


def ask_for_scores(
    channel: Channel,
    devices: Ints,
    arrays: ArrayRecord,
    wait_s: float,
    held_out: bool = False,
    watch: bool = False,
) -> dict[int, Score]:
    """Return the sound answers that come within `wait_s`, by device."""
    content, scores = scoring_content(arrays, Instruction(held_out=held_out)), {}
    for reply in ask(channel, devices, content, wait_s, watch):
        if (score := score_of(reply)) is None:
            logging.getLogger("dtfl").warning(
                "The evaluation by %s failed or was rejected.", channel.name(reply.device)
            )
        elif score.num_examples:
            scores[reply.device] = score
    return scores


def score_of(reply: Reply) -> Score | None:
    if reply.rejection or reply.message.has_error():
        return None
    metrics = reply.message.content.get(METRICS) or ConfigRecord()
    values = [metrics.get(key) for key in ("num-examples", "loss", "accuracy")]
    count, loss, accuracy = (v if isinstance(v, int | float) else math.nan for v in values)
    sound = 0 <= count <= MAX_EXAMPLES and 0 <= loss < LARGEST_REPORT and 0 <= accuracy <= 1
    return Score(count, loss, accuracy, _by_class(metrics, count)) if sound else None


def _by_class(metrics: Mapping[str, Any], count: float) -> Floats:
    """Return the figures for each class if they are possible, and else none."""
    with suppress(KeyError, TypeError, ValueError):
        table = np.array([metrics[key] for key in CLASS_METRICS], float)
        examples, correct, _ = table
        possible = table.ndim == 2 and ((table >= 0) & (table < LARGEST_REPORT)).all()
        if possible and examples.sum() == count and (correct <= examples).all():
            return table
    return np.zeros((3, 0))
