"""Asks devices to score the model on their own examples."""

import logging
import math
from dataclasses import dataclass

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict

from strategies.channel import EXPIRY_GRACE_S, Channel, FleetView, Reply
from strategies.contract import ARRAYS, CONFIG, LARGEST_REPORT, METRICS, Instruction
from strategies.live import LiveChannel
from twins.state import Ints


@dataclass(frozen=True)
class Score:
    num_examples: float
    loss: float
    accuracy: float


def scoring_content(arrays: ArrayRecord, instruction: Instruction) -> RecordDict:
    return RecordDict({ARRAYS: arrays, CONFIG: ConfigRecord(instruction.to_scalars())})


def questions(fleet: FleetView, devices: Ints, content: RecordDict, wait_s: float) -> list[Message]:
    return [
        Message(content, fleet.node_id(device), MessageType.EVALUATE, ttl=wait_s + EXPIRY_GRACE_S)
        for device in sorted(devices.tolist())
    ]


def ask(channel: Channel, devices: Ints, content: RecordDict, wait_s: float) -> list[Reply]:
    """Send an evaluation message to each device, and return the replies that come in time."""
    until_s, waiting = channel.now_s() + wait_s, set(devices.tolist())
    channel.push(questions(channel, devices, content, wait_s))
    answers: list[Reply] = []
    others: list[Reply] = []
    while waiting and (reply := channel.next_reply(until_s)):
        (answers if reply.device in waiting else others).append(reply)
        waiting.discard(reply.device)
    channel.abandon(waiting)
    if isinstance(channel, LiveChannel):  # Only there can training replies arrive meanwhile.
        channel.put_back(others)
    return answers


def ask_for_scores(
    channel: Channel, devices: Ints, arrays: ArrayRecord, wait_s: float, held_out: bool = False
) -> dict[int, Score]:
    """Return the sound answers that come within `wait_s`, by device."""
    content, scores = scoring_content(arrays, Instruction(held_out=held_out)), {}
    for reply in ask(channel, devices, content, wait_s):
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
    sound = count >= 0 and 0 <= loss < LARGEST_REPORT and 0 <= accuracy <= 1
    return Score(count, loss, accuracy) if sound else None
