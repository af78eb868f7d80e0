"""Builds the channel to a run's fleet, and the engine that trains a simulated one."""

import time
from contextlib import ExitStack
from pathlib import Path

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from dtfl_flower.config.learning import ON_NODES
from dtfl_flower.config.schema import DEFAULTS, Config
from dtfl_flower.data.model_inputs import declared_schema
from dtfl_flower.data.stored_task import has_begun, read_task
from dtfl_flower.experiment import Experiment
from dtfl_flower.node.supplying import Supply, SupplyingChannel, SupplyingGrid
from simulation.grids.channel import SimulatedChannel
from simulation.grids.workers import Workers, flower_nodes
from simulation.participants import Participants
from simulation.world import Workload, World
from strategies.channels.channel import Channel
from strategies.channels.live import PULL_INTERVAL_S
from strategies.protocol.flower_internals import is_simulation, pull_briskly
from twins.base.errors import InputError

ROLL_CALL = f"{MessageType.QUERY}.partition"


def connect(
    config: Config, flower_grid: Grid | None, stack: ExitStack
) -> tuple[Experiment, Channel]:
    """Choose the engine and the fleet. Real nodes get a simulated fleet only if one is named."""
    simulated = flower_grid is None or config.engine != "flower" or is_simulation(flower_grid)
    if config.nodes_hold_data and (config.fleet not in ("auto", "real") or simulated):
        raise InputError(
            f'input-shape, classes and dataset = "{ON_NODES}" are for SuperNodes that hold their '
            "own data, with no simulated fleet"
        )
    if config.engine != "flower":
        if config.fleet == "real":
            raise InputError('fleet: "real" needs SuperNodes; start it with flwr run')
        if config.api == "fit":
            raise InputError(
                'api: "fit" runs NumPyClients, which need flwr run and engine = "flower"'
            )
        experiment = Experiment(config)
        if config.engine == "batched":
            return experiment, simulated_channel(experiment, experiment.clients.work)
        from dtfl_flower.running.ray_engine import ray_workers

        return experiment, simulated_channel(
            experiment, stack.enter_context(ray_workers(experiment))
        )
    if flower_grid is None:
        raise InputError(
            'engine: "flower" runs under flwr run; to run it here, add --set engine=batched'
        )
    if config.fleet == "real" or (config.fleet == "auto" and not is_simulation(flower_grid)):
        return _on_real_nodes(config.model_copy(update={"fleet": "real"}), flower_grid)
    pull_briskly(flower_grid)
    node_ids = nodes_by_partition(flower_grid, config.nodes.wait_s)
    if config.num_clients not in (0, len(node_ids)):
        raise InputError(
            f"num-clients is {config.num_clients}, but Flower has {len(node_ids)} nodes; "
            f"add --federation-config 'num-supernodes={config.num_clients}'"
        )
    experiment = Experiment(config.model_copy(update={"num_clients": len(node_ids)}))
    if experiment.frozen.tensors:
        flower_grid = SupplyingGrid(flower_grid, _supply(experiment))
    return experiment, simulated_channel(experiment, flower_nodes(flower_grid, node_ids))


def _on_real_nodes(config: Config, grid: Grid) -> tuple[Experiment, Channel]:
    """A new run asks the nodes whose data it will use. One that resumes has settled that."""
    if config.nodes_hold_data and config.dataset not in (DEFAULTS["dataset"], ON_NODES):
        raise InputError("dataset cannot be set beside input-shape or classes: the nodes hold it")
    channel, folder = SupplyingChannel(grid, config), Path(config.resume)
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
    channel.supply(_supply(experiment := Experiment(config, schema, channel.notes)))
    return experiment, channel


def _supply(experiment: Experiment) -> Supply:
    return Supply(experiment.frozen, experiment.input_shape, experiment.schema.outputs)


def simulated_channel(experiment: Experiment, workers: Workers) -> SimulatedChannel:
    config, samples = experiment.config, experiment.clients.partition.sizes
    world = World(experiment.fleet, experiment.uplink, config.hardware, config)
    workload = Workload(
        experiment.layout, samples, config.batch_size, config.local_epochs, config.hardware.max_ghz
    )
    people = Participants(
        len(samples), config.participants, config.seed, config.incentive.cost_price
    )
    return SimulatedChannel(workers, world, workload, people, config.nodes)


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
