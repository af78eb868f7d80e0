"""Builds the Grid that a run's strategy sees."""

import time
from collections.abc import Sequence

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from dtfl_flower.experiment import Experiment
from dtfl_flower.replies import evaluation_content, invitation_of
from simulation.batch_grid import FIRST_NODE_ID, BatchGrid
from simulation.fleet_grid import FleetGrid
from simulation.world import Workload, World
from strategies.live import FIRST_CONTACT_S, PULL_INTERVAL_S
from twins.errors import InputError

ROLL_CALL = f"{MessageType.QUERY}.partition"


def fleet_grid(experiment: Experiment, inner: Grid, node_ids: Sequence[int]) -> FleetGrid:
    config, samples = experiment.config, experiment.clients.partition.sizes
    world = World(experiment.fleet, experiment.uplink, config.hardware)
    workload = Workload(experiment.layout, samples, config.batch_size, config.local_epochs)
    return FleetGrid(inner, node_ids, world, workload)


def batched_grid(experiment: Experiment) -> FleetGrid:
    if experiment.config.api == "fit":
        raise InputError('api: "fit" runs NumPyClients, which need flwr run and engine = "flower"')
    clients = experiment.clients

    def handle(messages: list[Message]) -> list[Message]:
        replies, training = [], []
        for message in messages:
            invitation = invitation_of(message, message.metadata.dst_node_id - FIRST_NODE_ID)
            if message.metadata.message_type == MessageType.TRAIN:
                training.append((message, invitation))
            else:
                content = evaluation_content(clients, invitation)
                replies.append(Message(content, reply_to=message))
        updates = clients.train([invitation for _, invitation in training])
        for (message, _), update in zip(training, updates, strict=True):
            replies.append(Message(update.to_content(), reply_to=message))
        return replies

    inner = BatchGrid(experiment.num_clients, handle)
    return fleet_grid(experiment, inner, inner.get_node_ids())


def nodes_by_partition(grid: Grid) -> list[int]:
    """Wait for Flower's nodes, which register after the ServerApp starts, and ask who is who."""
    partitions: dict[int, int] = {}
    expected, give_up_s = 1, time.monotonic() + FIRST_CONTACT_S
    while len(partitions) < expected:
        strangers = [node for node in grid.get_node_ids() if node not in partitions]
        if not strangers:
            if time.monotonic() > give_up_s:
                raise InputError(f"only {len(partitions)} of {expected} nodes have connected")
            time.sleep(PULL_INTERVAL_S)
            continue
        questions = [Message(RecordDict(), node, ROLL_CALL) for node in strangers]
        for reply in grid.send_and_receive(questions):
            if reply.has_error():
                raise InputError(f"a node could not start: {reply.error.reason}")
            own, total = (int(str(value)) for value in reply.content["partition"].values())
            partitions[reply.metadata.src_node_id], expected = own, total
    if sorted(partitions.values()) != list(range(expected)):
        raise InputError(f"a simulated fleet needs one node for each partition-id below {expected}")
    return sorted(partitions, key=partitions.__getitem__)
