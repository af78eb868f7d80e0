"""Uses of names that Flower does not publish. A test fails when Flower changes one."""

from contextlib import suppress
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common import Code, FitIns, FitRes, Parameters, Status
from flwr.compat.common import recorddict_compat
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from strategies.protocol.contract import ARRAYS, CONFIG, REPORT

_FIT_ARRAYS, _FIT_CONFIG, _FIT_METRICS = "fitins.parameters", "fitins.config", "fitres.metrics"


def allow_messages_outside_a_run() -> None:
    """Give this process the identity that `Message` reads, unless Flower has done so."""
    with suppress(RuntimeError):
        if TaskIdentity.run_id is not None:
            return
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1


def set_message_id(message: Message, message_id: str) -> None:
    """Name a message as Flower's own grids do when it is pushed."""
    message.metadata.__dict__["_message_id"] = message_id


def blank_run() -> Any:
    from flwr.supercore.run import Run

    return Run.create_empty(1)


def is_simulation(grid: Grid) -> bool:
    """Say whether this is the grid of Flower's simulation engine, rather than of SuperNodes."""
    return type(grid).__name__ == "InMemoryGrid"


def pull_briskly(grid: Grid) -> None:
    """Flower's simulation looks for replies every 0.1 s, which a short round would wait out."""
    if is_simulation(grid):
        vars(grid)["pull_interval"] = 0.025


def node_proxy(node_id: int, grid: Grid) -> ClientProxy:
    from flwr.server.compat.grid_client_proxy import GridClientProxy

    return GridClientProxy(node_id, grid, run_id=0)


def fit_ins_content(fit_ins: FitIns) -> RecordDict:
    return recorddict_compat.fitins_to_recorddict(fit_ins, keep_input=True)


def fit_res_of(content: RecordDict) -> FitRes:
    """Read a NumPyClient's reply. One that is not laid out as such becomes a failed result."""
    try:
        return recorddict_compat.recorddict_to_fitres(content, keep_input=True)
    except (KeyError, TypeError, ValueError) as error:
        return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, str(error)), Parameters([], ""), 0, {})


def is_fit_instruction(content: RecordDict) -> bool:
    return _FIT_CONFIG in content


def arrays_in(content: RecordDict) -> ArrayRecord:
    """Return the model in an invitation of either API."""
    return content.array_records[_FIT_ARRAYS if is_fit_instruction(content) else ARRAYS]


def config_of(content: RecordDict) -> ConfigRecord:
    scalars = content.get(_FIT_CONFIG if is_fit_instruction(content) else CONFIG)
    return scalars if isinstance(scalars, ConfigRecord) else ConfigRecord()


def claimed_examples(content: RecordDict) -> float:
    """Return the largest number of examples that a reply of either API claims."""
    keys = ("num-examples", "num_examples", "samples")
    records: list[Any] = [*content.metric_records.values(), *content.config_records.values()]
    claims = (record.get(key) for record in records for key in keys)
    return max((claim for claim in claims if isinstance(claim, int | float)), default=0)


def connected_nodes(grid: Grid) -> dict[int, str]:
    """Return each node's id, with the name it was registered under if it has one."""
    return {node.node_id: node.name for node in grid.get_nodes()}


def report_of(content: RecordDict) -> ConfigRecord:
    """Return the record in which a reply of either API reports, adding one if there is none."""
    key = _FIT_METRICS if _FIT_METRICS in content else REPORT
    report = content.get(key)
    if not isinstance(report, ConfigRecord):
        report = content[key] = ConfigRecord()
    return report
