"""Builds the Grid that a run's strategy sees."""

import time
from collections.abc import Sequence
from pathlib import Path

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from dtfl_flower.config.learning import ON_NODES
from dtfl_flower.config.schema import DEFAULTS, Config
from dtfl_flower.data.model_inputs import declared_schema
from dtfl_flower.data.stored_task import has_begun, read_task
from dtfl_flower.experiment import Experiment
from dtfl_flower.node.admission import AdmittingChannel
from dtfl_flower.node.replies import evaluation_content, invitation_of
from simulation.grids.batch_grid import FIRST_NODE_ID, BatchGrid
from simulation.grids.fleet_grid import FleetGrid
from simulation.participants import Participants
from simulation.world import Workload, World
from strategies.channels.live import PULL_INTERVAL_S
from strategies.protocol.flower_internals import is_simulation, pull_briskly
from twins.base.errors import InputError

ROLL_CALL = f"{MessageType.QUERY}.partition"


def connect(config: Config, flower_grid: Grid | None) -> tuple[Experiment, Grid]:
    """Choose the engine and the fleet. Real nodes get a simulated fleet only if one is named."""
    simulated = flower_grid is None or config.engine == "batched" or is_simulation(flower_grid)
    if config.nodes_hold_data and (config.fleet not in ("auto", "real") or simulated):
        raise InputError(
            f'input-shape, classes and dataset = "{ON_NODES}" are for SuperNodes that hold their '
            "own data, with no simulated fleet"
        )
    if config.engine == "batched":
        if config.fleet == "real":
            raise InputError('fleet: "real" needs SuperNodes; start it with flwr run')
        experiment = Experiment(config)
        return experiment, batched_grid(experiment)
    if flower_grid is None:
        raise InputError(
            'engine: "flower" runs under flwr run; to run it here, add --set engine=batched'
        )
    if config.fleet == "real" or (config.fleet == "auto" and not is_simulation(flower_grid)):
        return _on_real_nodes(config.model_copy(update={"fleet": "real"}), flower_grid), flower_grid
    pull_briskly(flower_grid)
    node_ids = nodes_by_partition(flower_grid, config.nodes.wait_s)
    if config.num_clients not in (0, len(node_ids)):
        raise InputError(
            f"num-clients is {config.num_clients}, but Flower has {len(node_ids)} nodes; "
            f"add --federation-config 'num-supernodes={config.num_clients}'"
        )
    experiment = Experiment(config.model_copy(update={"num_clients": len(node_ids)}))
    return experiment, fleet_grid(experiment, flower_grid, node_ids)


def _on_real_nodes(config: Config, grid: Grid) -> Experiment:
    """A new run asks the nodes whose data it will use. One that resumes has settled that."""
    if config.nodes_hold_data and config.dataset not in (DEFAULTS["dataset"], ON_NODES):
        raise InputError("dataset cannot be set beside input-shape or classes: the nodes hold it")
    channel, folder = AdmittingChannel(grid, config), Path(config.resume)
    if not (config.resume and has_begun(folder)):
        schema = channel.agree()
    else:
        task, schema = read_task(folder), None
        if task and task.on_nodes:
            schema = task.data
        elif not task and config.nodes_hold_data:
            schema = declared_schema(config, config.model)
        channel.adopt(schema)
    if schema and not config.nodes_hold_data and config.dataset == DEFAULTS["dataset"]:
        config = config.model_copy(update={"dataset": ON_NODES})
    return Experiment(config, schema, channel)


def fleet_grid(experiment: Experiment, inner: Grid, node_ids: Sequence[int]) -> FleetGrid:
    config, samples = experiment.config, experiment.clients.partition.sizes
    world = World(experiment.fleet, experiment.uplink, config.hardware)
    workload = Workload(
        experiment.layout, samples, config.batch_size, config.local_epochs, config.hardware.max_ghz
    )
    people = Participants(
        len(samples), config.participants, config.seed, config.incentive.cost_price
    )
    return FleetGrid(inner, node_ids, world, workload, people)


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
        updates = clients.train([invitation for _, invitation in training], local=True)
        for (message, _), update in zip(training, updates, strict=True):
            replies.append(Message(update.to_content(), reply_to=message))
        return replies

    inner = BatchGrid(experiment.num_clients, handle)
    return fleet_grid(experiment, inner, inner.get_node_ids())


def nodes_by_partition(grid: Grid, wait_s: float) -> list[int]:
    """Wait for Flower's nodes, which register after the ServerApp starts, and ask who is who."""
    partitions: dict[int, int] = {}
    expected, give_up_s = 1, time.monotonic() + wait_s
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
            answer = reply.content["partition"]
            own, total = (int(str(answer[key])) for key in ("partition-id", "num-partitions"))
            partitions[reply.metadata.src_node_id], expected = own, total
    if sorted(partitions.values()) != list(range(expected)):
        raise InputError(f"a simulated fleet needs one node for each partition-id below {expected}")
    return sorted(partitions, key=partitions.__getitem__)
