"""One device's work on a Flower node: a cohort of one, through either of Flower's client APIs."""

import time
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, Scalar

from dtfl_flower.config.references import load_callable
from dtfl_flower.node.fetching import agreed_checksum
from dtfl_flower.node.identity import abilities_of, describe_node
from dtfl_flower.node.instructions import instruction_in, instruction_of
from dtfl_flower.node.keeping import own_clients
from dtfl_flower.node.state_store import StateStore
from dtfl_flower.node.stopping import stopping_rule
from dtfl_flower.tasks.models.state import arrays_of
from dtfl_flower.training.clients import Clients
from strategies.channels.messages import orders_of
from strategies.channels.orders import Orders
from strategies.protocol.contract import METRICS, Instruction, Report, Update
from strategies.protocol.flower_internals import arrays_in, is_fit_instruction, report_of
from strategies.protocol.parcels import PARCEL_RECORDS, STATE_LOST, Parcel, parcel_in, versions_in
from strategies.protocol.wire import from_record, to_record


def prepare(context: Context) -> None:
    """Load the data and the model. A node's own data must wait until the nodes agree on it."""
    if "data" not in context.node_config:
        own_clients(context, agreed_checksum(context))


def _orders(
    context: Context, arrays: ArrayRecord, instruction: Instruction
) -> tuple[Clients, Orders, float]:
    """The last is how long decoding took."""
    clients, device = own_clients(context, checksum := agreed_checksum(context))
    # Without a checksum, nothing says that this node's frozen weights are the server's.
    held = clients.frozen.tensors if checksum else ()
    known, began_s = (clients.shapes, clients.weights, held), time.monotonic()
    orders = orders_of(np.array([device]), [arrays], [instruction], *known)
    return clients, orders, time.monotonic() - began_s


def _train(
    context: Context, arrays: ArrayRecord, instruction: Instruction, parcel: Parcel | None = None
) -> tuple[Update, Parcel | None]:
    clients, orders, decoding_s = _orders(context, arrays, instruction)
    orders = replace(orders, parcels=[parcel] if parcel else [])
    hook, share = context.node_config.get("share-hook"), instruction.bandwidth_share
    if hook and context.run_config.get("uplink") == "shared":
        load_callable("share-hook", str(hook))(share or 1.0)
    hook, set_ghz = context.node_config.get("frequency-hook"), None
    if hook and (asked_ghz := instruction.frequency_ghz):
        set_ghz = float(load_callable("frequency-hook", str(hook))(asked_ghz) or asked_ghz)
    started_s = time.monotonic() - decoding_s
    # A simulated fleet has applied its own device's abilities already.
    if not instruction.simulated:
        orders = orders.within(np.array([abilities_of(context)]))
    heeded = orders.instruction(0)
    stop = stopping_rule(heeded.to_scalars()) if heeded.time_budget_s else None
    ((_, block, (report,), (parcel,)),) = clients.train(orders, stop)
    sent = to_record(orders.models[0].upload(block.first, int(orders.devices[0])))
    report.compute_s, report.frequency_ghz = time.monotonic() - started_s, set_ghz
    return Update(sent, int(block.weights[0]), report), parcel


def _readings(context: Context, instruction: Instruction) -> dict[str, Any]:
    """Measure before working, so that the load is not our own. A simulated device has its own."""
    return {} if instruction.simulated else describe_node(context)


class TwinClient(NumPyClient):
    """The client of the `configure_fit` face."""

    def __init__(self, context: Context) -> None:
        self._node = context

    def get_properties(self, config: dict[str, Scalar]) -> dict[str, Any]:
        return describe_node(self._node)

    def get_parameters(self, config: dict[str, Scalar]) -> NDArrays:
        clients, _ = own_clients(self._node)
        return list(arrays_of(clients.model).values())

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Any]]:
        instruction = instruction_of(config)
        readings = _readings(self._node, instruction)
        arrays = to_record({str(position): values for position, values in enumerate(parameters)})
        update, _ = _train(self._node, arrays, instruction)
        trained = list(from_record(update.arrays).values())
        return trained, int(update.num_examples), update.report.to_scalars() | readings


fit_app = ClientApp(client_fn=lambda context: TwinClient(context).to_client())
"""The ClientApp for Flower's own `Server`, which polls with `get_properties`."""


def _trained(message: Message, context: Context) -> Message:
    instruction = instruction_in(message, PARCEL_RECORDS)
    readings, parcel = _readings(context, instruction), parcel_in(message.content)
    store = StateStore(versions) if (versions := versions_in(message.content)) else None
    if store and parcel:
        if (state := store.read()) is None:
            return Message(Error(0, STATE_LOST), reply_to=message)
        parcel = replace(parcel, state=state)
    update, parcel = _train(context, arrays_in(message.content), instruction, parcel)
    if store and parcel:
        store.write(instruction.server_round, parcel.state)
        parcel = replace(parcel, state={})
    content = update.to_content()
    content.update(parcel.to_records() if parcel else {})
    report_of(content).update(readings)
    return Message(content, reply_to=message)


def answer_training(message: Message, context: Context) -> Message:
    received_s = time.monotonic()
    if is_fit_instruction(message.content):
        reply = fit_app(message, context)
    elif (reply := _trained(message, context)).has_error():
        return reply
    if context.run_config.get("incentive.scheme", "none") != "none":
        cost = _cost(message, context, time.monotonic() - received_s)
        report_of(reply.content).update(Report(cost=cost).to_scalars())
    return reply


def _cost(message: Message, context: Context, working_s: float) -> float:
    """Return the seconds since the invitation was made, as far as this node can tell.

    The way back is still to come, so Flower's delays can only make an honest report too low.
    """
    since_s = time.time() - message.metadata.created_at
    seconds = since_s if working_s < since_s < message.metadata.ttl else working_s
    hook = context.node_config.get("cost-hook")
    return float(load_callable("cost-hook", str(hook))(seconds)) if hook else seconds


def answer_evaluation(message: Message, context: Context) -> Message:
    readings = _readings(context, instruction := instruction_in(message))
    clients, orders, _ = _orders(context, arrays_in(message.content), instruction)
    content = RecordDict({METRICS: MetricRecord(next(clients.score(orders)))})
    report_of(content).update(readings)
    return Message(content, reply_to=message)
