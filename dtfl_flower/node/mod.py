"""The client mod for users' own apps. It is free of torch."""

import time
import zlib
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from dtfl_flower.node.identity import abilities_of, introduce
from dtfl_flower.node.loading import loading
from strategies.protocol.codecs import PLAIN, Codec, Weights
from strategies.protocol.contract import (
    ARRAYS,
    CONFIG,
    INTRODUCE,
    METRICS,
    REPORT,
    Abilities,
    Instruction,
    Report,
)
from strategies.protocol.flower_internals import config_of, report_of
from strategies.protocol.wire import from_record, to_record
from strategies.submodels.masks import Mask
from strategies.submodels.padding import Outline, Padding
from twins.base.errors import InputError

ONLY_TWINFEDAVG = "TwinMod can prune and compress only under the strategy TwinFedAvg"


@dataclass(frozen=True, kw_only=True)
class TwinMod:
    """Lets a ClientApp with its own training loop work under `TwinFedAvg`. List it first.

    The app's functions always see the whole model's shapes, so pruning saves only transfer.

    Parameters
    ----------
    can_limit_steps
        The loop takes `config["local-steps"]` steps, in place of its epochs.
    can_stop_early
        The loop ends when `stopping_rule(config)` says so, and puts the steps that it took into
        its metrics as `local-steps`.
    """

    can_limit_steps: bool = False
    can_stop_early: bool = False

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        most = Abilities(False, bool(self.can_limit_steps), bool(self.can_stop_early))
        abilities, kind = abilities_of(context, most), message.metadata.message_type
        if INTRODUCE in message.content:
            said = _introduction(context, abilities) | loading()
            content = RecordDict({REPORT: ConfigRecord(said)})
            return Message(content, reply_to=message)
        if kind not in (MessageType.TRAIN, MessageType.EVALUATE):
            return call_next(message, context)
        asked = Instruction.from_scalars(config_of(message.content))
        if Codec.of(asked) != PLAIN and not asked.outline:
            raise InputError(ONLY_TWINFEDAVG)
        # Measure before working, so that the load is not our own.
        said = {} if asked.simulated else _introduction(context, abilities)
        if kind == MessageType.TRAIN:
            reply = _train(message, context, call_next, asked, abilities)
        else:
            reply = call_next(message, context)
        if reply.has_content():
            report_of(reply.content).update(said)
        return reply


def _introduction(context: Context, abilities: Abilities) -> dict[str, Any]:
    name = context.node_config.get("name")
    return introduce(context, None if name is None else str(name), abilities)


def _key(context: Context) -> int:
    """Each node has a rotation of its own, so that their errors average out."""
    own = context.node_config.get("partition-id")
    if isinstance(own, int) and 0 <= own < 2**32:
        return own
    return zlib.crc32(str(context.node_config.get("name", context.node_id)).encode())


def _train(
    message: Message,
    context: Context,
    call_next: ClientAppCallable,
    asked: Instruction,
    abilities: Abilities,
) -> Message:
    if not asked.outline:  # Any other strategy's config is the app's own business.
        if asked.mask:
            raise InputError(ONLY_TWINFEDAVG)
        return call_next(message, context)
    started_s, codec = time.monotonic(), Codec.of(asked)
    outline, padding = Outline.from_text(asked.outline), None
    shapes, weights = outline.shapes, outline.weights or Weights()
    if asked.mask:
        mask = Mask.unpack(asked.mask, outline.shapes)
        shapes, padding = mask.shapes, Padding(outline, mask, asked.activation_scaling or 0.0)
    content = RecordDict(dict(message.content))
    content[CONFIG] = abilities.heeded(config_of(content))
    if recodes := padding or codec != PLAIN:
        received = codec.decode_download(
            from_record(content.array_records[ARRAYS]), shapes, weights
        )
        content[ARRAYS] = to_record(padding.expand(received) if padding else received)
    message.content = content

    reply = call_next(message, context)
    if reply.has_error():
        return reply

    arrays, metrics = reply.content.get(ARRAYS), reply.content.metric_records.get(METRICS)
    if not isinstance(arrays, ArrayRecord) or metrics is None:
        raise InputError(f"TwinMod: a training reply needs the records {ARRAYS!r} and {METRICS!r}")
    steps: Any = metrics.get("local-steps")
    if steps is None and abilities.can_stop_early and asked.time_budget_s:
        raise InputError('TwinMod: with can_stop_early, put "local-steps" into the metrics')
    if recodes:
        trained = padding.cut(from_record(arrays)) if padding else from_record(arrays)
        if {name: values.shape for name, values in trained.items()} != shapes and codec != PLAIN:
            raise InputError("TwinMod: the reply's arrays are not those of the model that was sent")
        reply.content[ARRAYS] = to_record(codec.encode(trained, received, weights, _key(context)))
    compute_s = time.monotonic() - started_s
    report_of(reply.content).update(Report(steps, compute_s=compute_s).to_scalars())
    return reply
