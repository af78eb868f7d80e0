"""Asks devices to score the model on their own examples."""

import logging
import math
from dataclasses import dataclass

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict

from strategies.channel import Channel, Reply
from strategies.contract import ARRAYS, CONFIG, LARGEST_REPORT, METRICS, Instruction
from strategies.live import LiveChannel
from strategies.loop import EXPIRY_GRACE_S
from twins.state import Ints


@dataclass(frozen=True)
class Score:
    num_examples: float
    loss: float
    accuracy: float


def ask_for_scores(
    channel: Channel, devices: Ints, arrays: ArrayRecord, wait_s: float, held_out: bool = False
) -> dict[int, Score]:
    """Return the sound answers that come within `wait_s`, by device."""
    config = ConfigRecord(Instruction(held_out=held_out).to_scalars())
    content, ttl_s = RecordDict({ARRAYS: arrays, CONFIG: config}), wait_s + EXPIRY_GRACE_S
    until_s, waiting, scores = channel.now_s() + wait_s, set(devices.tolist()), {}
    channel.push(
        [
            Message(content, channel.node_id(d), MessageType.EVALUATE, ttl=ttl_s)
            for d in sorted(waiting)
        ]
    )
    others = []
    while waiting and (reply := channel.next_reply(until_s)):
        if reply.device not in waiting:
            others.append(reply)
        elif (score := _score_of(reply)) is None:
            logging.getLogger("dtfl").warning(
                "The evaluation by %s failed or was rejected.", channel.name(reply.device)
            )
        elif score.num_examples:
            scores[reply.device] = score
        waiting.discard(reply.device)
    channel.abandon(waiting)
    if isinstance(channel, LiveChannel):  # Only there can training replies arrive meanwhile.
        channel.put_back(others)
    return scores


def _score_of(reply: Reply) -> Score | None:
    if reply.rejection or reply.message.has_error():
        return None
    metrics = reply.message.content.get(METRICS) or ConfigRecord()
    values = [metrics.get(key) for key in ("num-examples", "loss", "accuracy")]
    count, loss, accuracy = (v if isinstance(v, int | float) else math.nan for v in values)
    sound = count >= 0 and 0 <= loss < LARGEST_REPORT and 0 <= accuracy <= 1
    return Score(count, loss, accuracy) if sound else None
