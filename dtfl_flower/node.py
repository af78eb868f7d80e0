"""One device's work on a Flower node: a cohort of one, through either of Flower's client APIs."""

import time
from dataclasses import replace
from functools import lru_cache
from typing import Any

from flwr.app import Context, Message
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, Scalar

from dtfl_flower.config import Config, config_from_flower
from dtfl_flower.experiment import Experiment
from dtfl_flower.identity import describe_node, partition_of
from dtfl_flower.learning.clients import Clients, Invitation
from dtfl_flower.replies import evaluation_content, invitation_of
from strategies.contract import Instruction, Update
from strategies.flower_internals import is_fit_instruction
from strategies.wire import from_record, to_record
from twins.work import should_stop


@lru_cache(maxsize=1)
def _clients(config: Config) -> Clients:
    return Experiment(config).clients


def _own_clients(context: Context) -> tuple[Clients, int]:
    device, count = partition_of(context)
    config = config_from_flower(context.run_config)
    return _clients(config.model_copy(update={"num_clients": count})), device


def _train(clients: Clients, invitation: Invitation, received_s: float) -> Update:
    budget_s, started_s = invitation.instruction.time_budget_s, time.monotonic()

    def stop(steps: int) -> bool:
        now_s = time.monotonic()
        step_s = (now_s - started_s) / steps
        return budget_s is not None and bool(should_stop(now_s - received_s, step_s, 0, budget_s))

    (update,) = clients.train([invitation], stop)
    return replace(update, report=replace(update.report, compute_s=time.monotonic() - started_s))


class TwinClient(NumPyClient):
    """The client of the `configure_fit` face."""

    def __init__(self, context: Context) -> None:
        self._context, self._received_s = context, time.monotonic()

    def get_properties(self, config: dict[str, Scalar]) -> dict[str, Any]:
        return describe_node(self._context)

    def get_parameters(self, config: dict[str, Scalar]) -> NDArrays:
        clients, _ = _own_clients(self._context)
        return [tensor.numpy() for tensor in clients.model.state_dict().values()]

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Any]]:
        clients, device = _own_clients(self._context)
        arrays = to_record(dict(zip(clients.shapes, parameters, strict=True)))
        invitation = Invitation(device, arrays, Instruction.from_scalars(config))
        update = _train(clients, invitation, self._received_s)
        trained = list(from_record(update.arrays).values())
        return trained, update.num_examples, update.report.to_scalars()


fit_app = ClientApp(client_fn=lambda context: TwinClient(context).to_client())
"""A ClientApp for Flower's own `Server`, which polls with `get_properties`."""


def answer_training(message: Message, context: Context) -> Message:
    if is_fit_instruction(message.content):
        return fit_app(message, context)
    received_s = time.monotonic()
    clients, device = _own_clients(context)
    update = _train(clients, invitation_of(message, device), received_s)
    return Message(update.to_content(), reply_to=message)


def answer_evaluation(message: Message, context: Context) -> Message:
    clients, device = _own_clients(context)
    return Message(evaluation_content(clients, invitation_of(message, device)), reply_to=message)
