"""`configure_train` and `configure_fit`: two thin faces of one planned round."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy as FitStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from strategies.aggregation.aggregator import Collector
from strategies.aggregation.intake import Intake
from strategies.channels.channel import Channel, FleetView
from strategies.channels.live import LiveChannel
from strategies.channels.messages import messages_of, read_reply
from strategies.channels.scoring import mean_metrics
from strategies.channels.waiting import Waiting
from strategies.faces.grid import ChannelGrid
from strategies.faces.proxies import ProxyFleet, node_of
from strategies.protocol import flower_internals as flower
from strategies.protocol.wire import from_record, to_named_record, to_parameters, to_record
from strategies.rounds.loop import RoundEnded, play_rounds
from strategies.rounds.part import Horizon
from strategies.rounds.planned import Planned, exchange
from twins.base.arrays import Arrays
from twins.base.errors import InputError


class Faces(Planned, Strategy, FitStrategy):
    """A planned strategy for both of Flower's APIs. Our own loop plays it through `api`'s face,
    so that a subclass's changes to that hold."""

    carries_parcels = False
    api: Literal["train", "fit"] = "train"
    initial_arrays: ArrayRecord | None = None
    """Where Flower's `Server` starts from. With None it asks a client."""
    live: LiveChannel | None = None
    _proxies: ProxyFleet | None = None
    _config: Mapping[str, Any] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        node_ids = self._invite(server_round, arrays, self.channel(grid))
        return messages_of(self._orders, node_ids, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        record, metrics = self._aggregate({each.metadata.src_node_id: each for each in replies})
        return record, MetricRecord(metrics) if metrics else None

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        arrays = to_named_record(parameters, self.layout.sent)
        if not (node_ids := self._invite(server_round, arrays, self._fleet_of(client_manager))):
            self._aggregate({})  # Flower's Server would not call `aggregate_fit`.
        proxies, orders = {node_of(p): p for p in client_manager.all().values()}, self._orders
        return [
            (
                proxies[node],
                FitIns(to_parameters(model.record), orders.instruction(row).to_scalars()),
            )
            for row, (node, model) in enumerate(zip(node_ids, orders.models, strict=True))
            if node in proxies
        ]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        record, metrics = self._aggregate({node_of(proxy): result for proxy, result in results})
        return to_parameters(record) if record else None, metrics

    def _invite(self, server_round: int, arrays: ArrayRecord, fleet: FleetView) -> list[int]:
        self.open(server_round, from_record(arrays), fleet)
        self.state.note_sent(orders := self.through_ordering(self.orders()))
        self._orders, self._node_ids = orders, list(map(fleet.node_id, orders.devices.tolist()))
        return self._node_ids

    def _aggregate(
        self, answers: Mapping[int, Message | FitRes]
    ) -> tuple[ArrayRecord | None, dict[str, Any]]:
        state, intake = self.state, Intake(self.layout, self.aggregator())
        rows = ((row, answers[node]) for row, node in enumerate(self._node_ids) if node in answers)
        replies = [read_reply(answer, self._orders, row, intake) for row, answer in rows]
        for reply in replies:
            reply.elapsed_s = state.arrivals_s.get(
                reply.device, self.fleet.now_s() - state.started_s
            )
        state.finished = {}
        state.note(replies)
        model = self.close(intake.aggregator.result())
        metrics = mean_metrics(reply.metrics for reply in state.finished.values())
        return to_record(model) if model else None, metrics

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        return None if self.initial_arrays is None else to_parameters(self.initial_arrays)

    def configure_evaluate(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []

    def aggregate_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return None

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        """Evaluate nothing. Override this to evaluate centrally under Flower's `Server`."""

    def summary(self) -> None:
        """Log nothing: the settings are the caller's own."""

    def channel(self, grid: Grid) -> Channel:
        if isinstance(grid, ChannelGrid):
            return grid.channel
        if self.live is None or self.live.grid is not grid:
            self.live = self._connect(grid)
        return self.live

    def _connect(self, grid: Grid) -> LiveChannel:
        return LiveChannel(grid)

    def _fleet_of(self, client_manager: ClientManager) -> FleetView:
        if isinstance(client_manager, _ChannelClients):
            return client_manager.grid.channel
        if self._proxies is None or self._proxies.client_manager is not client_manager:
            self._proxies = ProxyFleet(client_manager)
        return self._proxies

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        *,
        on_round: Callable[[RoundEnded], object] = lambda event: None,
    ) -> Result:
        """Run rounds as `Strategy.start` does, each to its own deadline or at most `timeout`."""
        if evaluate_config:
            raise InputError("evaluate_config: only TwinFedAvg runs an app's federated evaluation")
        result, self._config = Result(arrays=initial_arrays), dict(train_config or {})

        def evaluate(server_round: int, model: Arrays) -> MetricRecord | None:
            result.arrays = to_record(model)
            if metrics := evaluate_fn(server_round, result.arrays) if evaluate_fn else None:
                result.evaluate_metrics_serverapp[server_round] = metrics
            return metrics

        evaluate(0, model := from_record(initial_arrays))
        horizon = Horizon(num_rounds, longest_wait_s=timeout)
        for event in play_rounds(self, self.channel(grid), model, horizon, evaluate):
            if self._metrics:
                result.train_metrics_clientapp[event.server_round] = MetricRecord(self._metrics)
            on_round(event)
        return result

    def play(self, server_round: int, model: Arrays, channel: Channel) -> Waiting[Arrays | None]:
        grid, record = ChannelGrid(channel, self.layout), to_record(model)
        if self.api == "fit":
            record_or_none = yield from self._play_fit(server_round, record, grid)
        else:
            own_grid = self.live.grid if self.live else grid
            sent = self.configure_train(
                server_round, record, ConfigRecord({**self._config}), own_grid
            )
            replies = yield from self._relay(list(sent), grid)
            record_or_none, metrics = self.aggregate_train(server_round, replies)
            self._metrics: dict[str, Any] = dict(metrics or {})
        return from_record(record_or_none) if record_or_none else None

    def _play_fit(
        self, number: int, model: ArrayRecord, grid: ChannelGrid
    ) -> Waiting[ArrayRecord | None]:
        pairs = self.configure_fit(number, to_parameters(model), _ChannelClients(grid))
        ttl_s = dict(zip(self._node_ids, self._orders.ttl_s.tolist(), strict=True))
        sent = [
            Message(
                flower.fit_ins_content(fit_ins), node_of(proxy), "train", ttl=ttl_s[node_of(proxy)]
            )
            for proxy, fit_ins in pairs
        ]
        results = [
            (flower.node_proxy(each.metadata.src_node_id, grid), flower.fit_res_of(each.content))
            for each in (yield from self._relay(sent, grid))
        ]
        parameters, self._metrics = (
            self.aggregate_fit(number, results, []) if self._node_ids else (None, {})
        )
        return to_named_record(parameters, model) if parameters else None

    def _relay(self, messages: list[Message], grid: ChannelGrid) -> Waiting[list[Message]]:
        """Wait as a planned round does, and return the sound replies."""
        orders, kept, state = grid.orders_in(messages), Collector(), self.state
        intake, longest_s = Intake(self.layout, kept), self.horizon.longest_wait_s
        yield from exchange(grid.channel, orders, state, intake, longest_s)
        return grid.replies_to(orders, state.finished.values(), kept)


class _ChannelClients(SimpleClientManager):
    def __init__(self, grid: ChannelGrid) -> None:
        super().__init__()
        self.grid = grid

    def all(self) -> dict[str, ClientProxy]:
        nodes = map(self.grid.channel.node_id, self.grid.channel.roster().tolist())
        return {str(node): flower.node_proxy(node, self.grid) for node in nodes}
