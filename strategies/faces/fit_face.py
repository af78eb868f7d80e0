"""The `configure_fit` face, for Flower's older strategy API and its NumPyClient."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.common import Code, FitIns, FitRes, GetPropertiesIns, Parameters, Scalar
from flwr.server import ClientManager, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy as FitStrategy
from flwr.serverapp import Grid

from strategies.channels.channel import FleetView
from strategies.channels.directory import NodeDirectory
from strategies.planning.plan import Horizon
from strategies.protocol.contract import (
    HELD_CLASSES,
    KEPT_WEIGHTS,
    Report,
    UnusableReplyError,
    Update,
)
from strategies.protocol.flower_internals import fit_ins_content, fit_res_of, node_proxy
from strategies.protocol.wire import NUMPY_STYPE
from strategies.rounds.loop import RoundStrategy
from strategies.rounds.planned import PlannedStrategy
from strategies.settings import NodeSettings
from twins.base.arrays import Ints

FitResults = list[tuple[ClientProxy, FitRes]]


def to_parameters(record: ArrayRecord) -> Parameters:
    return Parameters([array.data for array in record.values()], NUMPY_STYPE)


def to_named_record(parameters: Parameters, names: Sequence[str]) -> ArrayRecord:
    """Name the tensors by position. Their bytes say their own shapes and types."""
    pairs = zip(names, parameters.tensors, strict=False)
    return ArrayRecord({name: Array("", (), NUMPY_STYPE, data) for name, data in pairs})


def _node_of(proxy: ClientProxy) -> int:
    """A client's id is its node's number on a SuperLink, but any text under `start_server`."""
    return int(proxy.cid) if proxy.cid.isdecimal() else int.from_bytes(proxy.cid.encode())


class ProxyFleet(NodeDirectory):
    """The clients of Flower's own `Server`, polled through `get_properties`."""

    def __init__(self, client_manager: ClientManager) -> None:
        super().__init__()
        self.client_manager = client_manager
        self._wait_s = NodeSettings().wait_s
        client_manager.wait_for(1, int(self._wait_s))

    def available(self) -> Ints:
        with ThreadPoolExecutor(32) as pool:
            answers = list(pool.map(self._ask, self.client_manager.all().values()))
        heard = []
        for node_id, properties, round_trip_s in filter(None, answers):
            with suppress(UnusableReplyError):
                self.hear(node_id, properties, round_trip_s)
                heard.append(node_id)
        return self.devices_of(heard)

    def _ask(self, proxy: ClientProxy) -> tuple[int, dict[str, Scalar], float] | None:
        asked_s = self.now_s()
        try:
            answer = proxy.get_properties(GetPropertiesIns({}), self._wait_s, 0)
        except Exception:  # Whatever the transport raises, the client is not available.
            return None
        return _node_of(proxy), answer.properties, self.now_s() - asked_s


class FitFace(PlannedStrategy, FitStrategy):
    """Adds `configure_fit` and `aggregate_fit` to a planned strategy."""

    initial_arrays: ArrayRecord | None = None
    """Where Flower's `Server` starts from. With None it asks a client."""
    _proxy_fleet: ProxyFleet | None = None

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        return None if self.initial_arrays is None else to_parameters(self.initial_arrays)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        arrays = to_named_record(parameters, list(self.policy.layout.tensors))
        invitations = self.open_round(server_round, arrays, self._fleet_of(client_manager))
        if not invitations:  # Flower's Server would not call `aggregate_fit`.
            self.close_round(server_round, {})
        proxies = {_node_of(proxy): proxy for proxy in client_manager.all().values()}
        return [
            (proxies[node_id], FitIns(to_parameters(sent), scalars))
            for node_id, sent, scalars in invitations
            if node_id in proxies
        ]

    def aggregate_fit(
        self,
        server_round: int,
        results: FitResults,
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        readers = {_node_of(proxy): partial(self._update_of, result) for proxy, result in results}
        arrays, metrics = self.close_round(server_round, readers)
        scalars: dict[str, Any] = dict(metrics or {})
        return None if arrays is None else to_parameters(arrays), scalars

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        """Evaluate nothing. Override this to evaluate centrally under Flower's `Server`."""

    def _update_of(self, result: FitRes) -> Update:
        extra = HELD_CLASSES if self.state.plan.own_classes_only else KEPT_WEIGHTS
        names = [*self.policy.layout.tensors, extra]
        if result.status.code != Code.OK or len(result.parameters.tensors) > len(names):
            raise UnusableReplyError("it is not a successful fit of this model")
        arrays = to_named_record(result.parameters, names)
        return Update(arrays, result.num_examples, Report.from_scalars(result.metrics))

    def _fleet_of(self, client_manager: ClientManager) -> FleetView:
        if isinstance(client_manager, _FleetClients):
            return client_manager.fleet
        if self._proxy_fleet is None or self._proxy_fleet.client_manager is not client_manager:
            self._proxy_fleet = ProxyFleet(client_manager)
        return self._proxy_fleet


class _FleetClients(SimpleClientManager):
    """A client manager that also carries the channel's view of the fleet."""

    def __init__(self, fleet: FleetView, grid: Grid) -> None:
        super().__init__()
        self.fleet, self._grid = fleet, grid

    def all(self) -> dict[str, ClientProxy]:
        return {str(node): node_proxy(node, self._grid) for node in self._grid.get_node_ids()}


class FitLoop(RoundStrategy):
    """Drives the `configure_fit` face in our round loop, which has deadlines and events."""

    STATE = ("strategy",)

    def __init__(self, strategy: FitFace) -> None:
        self.strategy, self.incentives = strategy, strategy.incentives

    def see_horizon(self, horizon: Horizon) -> None:
        self.strategy.see_horizon(horizon)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._grid, self._names = grid, list(arrays)
        clients = _FleetClients(self.channel(grid), grid)
        pairs = self.strategy.configure_fit(server_round, to_parameters(arrays), clients)
        self.state = self.strategy.state
        contents = {int(proxy.cid): fit_ins_content(fit_ins) for proxy, fit_ins in pairs}
        return [
            Message(content, node_id, MessageType.TRAIN, ttl=self.strategy.ttl_s[node_id])
            for node_id, content in contents.items()
        ]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not len(self.state.plan.devices):
            return None, None
        results = [
            (node_proxy(reply.metadata.src_node_id, self._grid), fit_res_of(reply.content))
            for reply in replies
        ]
        parameters, scalars = self.strategy.aggregate_fit(server_round, results, [])
        if parameters is None:
            return None, None
        metrics: dict[str, Any] = scalars
        return to_named_record(parameters, self._names), MetricRecord(metrics)
