"""Orders and replies as Flower's messages, for where they leave this process or our own code."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.common import Code, FitIns, FitRes

from strategies.aggregation.aggregator import Updates
from strategies.aggregation.intake import Intake
from strategies.channels.orders import Orders, Reply
from strategies.protocol import flower_internals as flower
from strategies.protocol.codecs import PLAIN, Codec, Weights
from strategies.protocol.contract import (
    ARRAYS,
    CONFIG,
    HELD_CLASSES,
    METRICS,
    Instruction,
    Report,
    UnusableReplyError,
    Update,
)
from strategies.protocol.parcels import parcel_in
from strategies.protocol.wire import from_record, to_named_record, to_parameters
from strategies.submodels.layout import ModelLayout
from strategies.submodels.masks import Mask
from strategies.submodels.policy import SubModel
from twins.base.arrays import Ints, Shape

OF_THE_MODEL = ("mask", "activation_scaling", *Codec.__annotations__)


def messages_of(
    orders: Orders, node_ids: Iterable[int], config: Mapping[str, Any] | None = None
) -> list[Message]:
    messages, kind = [], MessageType.TRAIN if orders.trains else MessageType.EVALUATE
    for row, node_id in enumerate(node_ids):
        instruction, record = orders.instruction(row), orders.models[row].record
        scalars = {**(config or {}), **instruction.to_scalars()}
        if orders.api == "fit":
            content = flower.fit_ins_content(FitIns(to_parameters(record), scalars))
        else:
            content = RecordDict({ARRAYS: record, CONFIG: ConfigRecord(scalars)})
        if orders.parcels:
            content.update(orders.parcels[row].to_records())
        ttl_s, group = float(orders.ttl_s[row]), str(instruction.server_round)
        messages.append(Message(content, node_id, kind, ttl=ttl_s, group_id=group))
    return messages


def orders_of(
    devices: Ints,
    records: Sequence[ArrayRecord],
    instructions: Sequence[Instruction],
    shapes: Mapping[str, Shape],
    weights: Weights,
    held: Collection[str] = (),
) -> Orders:
    """Read what was sent to each device, given the whole model's `shapes`. It may come without
    the tensors that devices hold, which are `held`."""
    distinct = {id(record): record for record in records}

    @cache
    def model_of(key: int, packed: bytes | None, scaling: float, codec: Codec) -> SubModel:
        mask = Mask.unpack(packed, shapes) if packed else None
        own, arrays = mask.shapes if mask else shapes, from_record(distinct[key])
        if len(arrays) < len(codec.download_names(own, weights)):
            own = {name: shape for name, shape in own.items() if name not in held}
        if "0" in arrays:  # Flower's older API numbers the tensors.
            arrays = dict(zip(codec.download_names(own, weights), arrays.values(), strict=False))
        came_as = None if codec == PLAIN else distinct[key]
        arrays = codec.decode_download(arrays, own, weights)
        if {name: values.shape for name, values in arrays.items()} != own:
            raise ValueError("the arrays that were sent do not fit the model and the mask")
        arrays = {name: arrays[name] for name in own}
        return SubModel(arrays, mask, scaling or 0.0, codec, weights=weights, came_as=came_as)

    models = [
        model_of(id(record), each.mask, each.activation_scaling, Codec.of(each))
        for record, each in zip(records, instructions, strict=True)
    ]
    names = {name for each in instructions for name, v in vars(each).items() if v is not None}
    told = {n: [getattr(each, n) for each in instructions] for n in names.difference(OF_THE_MODEL)}
    return Orders(devices, models, np.zeros(len(devices)), told)


def orders_in(messages: Sequence[Message], devices: Ints, layout: ModelLayout) -> Orders:
    """Read messages of one kind, of either API."""
    contents = [message.content for message in messages]
    instructions = [Instruction.from_scalars(flower.config_of(each)) for each in contents]
    known = layout.shapes, layout.coded, layout.unsent
    return replace(
        orders_of(devices, list(map(flower.arrays_in, contents)), instructions, *known),
        ttl_s=np.array([message.metadata.ttl for message in messages]),
        trains=all(m.metadata.message_type.startswith(MessageType.TRAIN) for m in messages),
        api="fit" if any(map(flower.is_fit_instruction, contents)) else "train",
        messages=messages,
    )


def read_reply(answer: Message | FitRes, orders: Orders, row: int, intake: Intake | None) -> Reply:
    """Read the answer to one of the orders. Its update, if that is sound, goes to `intake`."""
    device, model = int(orders.devices[row]), orders.models[row]
    if isinstance(answer, Message) and answer.has_error():
        return Reply(device, error=answer.error.reason or "no reason given")
    reply, own_classes = Reply(device), bool(orders.instruction(row).own_classes_only)
    if isinstance(answer, Message):
        reply.content, reply.metrics = answer.content, dict(answer.content.get(METRICS) or {})
    if not orders.trains:
        return reply
    try:
        if isinstance(answer, Message) and orders.api == "train":
            update = Update.from_content(answer.content)
        else:
            result = answer if isinstance(answer, FitRes) else flower.fit_res_of(answer.content)
            names = [*model.arrays, *[HELD_CLASSES] * own_classes]
            update = _update_of(result, model.codec.upload_names(names, model.weights))
            reply.metrics = update.metrics
        reply.num_examples, reply.report = update.num_examples, update.report
        if orders.parcels and reply.content:
            orders.parcels[row].check(parcel := parcel_in(reply.content))
            reply.parcel = parcel
        block = Updates.of_one(device, from_record(update.arrays), reply.num_examples, model.mask)
    except (UnusableReplyError, ValueError) as error:
        reply.rejection = str(error)
    else:
        reply.rejection = (
            intake.take_upload(block, model, own_classes).get(device) if intake else None
        )
    return reply


def _update_of(result: FitRes, names: list[str]) -> Update:
    if result.status.code != Code.OK or len(result.parameters.tensors) > len(names):
        raise UnusableReplyError("it is not a successful fit of this model")
    arrays = to_named_record(result.parameters, names)
    return Update(arrays, result.num_examples, Report.from_scalars(result.metrics))
