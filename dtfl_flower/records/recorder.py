"""Turns the loop's events into a run's files."""

import json
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dtfl_flower.config.metrics import Goal
from dtfl_flower.config.schema import Config
from dtfl_flower.records.config_file import write_config
from dtfl_flower.records.devices import DEVICES, DeviceScores, device_row, device_summary
from dtfl_flower.records.evidence import write_evidence
from dtfl_flower.records.folder import Run
from dtfl_flower.records.growing_table import GrowingTable, edited_table
from dtfl_flower.records.own_files import OwnFiles
from dtfl_flower.records.rows import (
    CandidateRow,
    ClientRow,
    DeviceRow,
    EdgeRow,
    EvaluationRow,
    ExchangeRow,
    HierarchyRow,
    PaymentRow,
    RoundRow,
    TelemetryRow,
    TwinRow,
)
from dtfl_flower.records.tables import table_bytes
from dtfl_flower.records.tabulation import Tabulator
from dtfl_flower.records.tier_rows import edge_rows, hierarchy_rows
from dtfl_flower.records.totals import Totals, evaluations_in
from dtfl_flower.records.weights import WEIGHTS, weights_bytes
from simulation.grids.channel import SimulatedChannel
from strategies.channels.channel import Channel
from strategies.channels.live import LiveChannel
from strategies.rounds.loop import RoundEnded
from strategies.submodels.layout import ModelLayout
from strategies.submodels.policy import codec_for
from twins.base.arrays import Arrays
from twins.base.storage import sync_file
from twins.store import TwinStore

TABLES: dict[str, Any] = {
    "rounds.csv": RoundRow,
    "clients.csv": ClientRow,
    "candidates.csv": CandidateRow,
}
PREDICTOR = "predictor.safetensors"


class Recorder:
    """Appends rows as rounds end. In simulation it adds what only the fleet knows."""

    STATE = ("totals", "sizes", "checksums", "contents")

    def __init__(
        self,
        folder: Path,
        config: Config,
        channel: Channel,
        layout: ModelLayout,
        contents: Mapping[str, str],
    ) -> None:
        self.folder, self.config, self._channel = folder, config, channel
        self._rows = Tabulator(channel.name, layout, config.batch_size)
        codec = codec_for(layout, config.compression)
        self._arrays_sent = len(codec.download_names(layout.sent, layout.coded))
        self._fleet = channel if isinstance(channel, SimulatedChannel) else None
        self._edges = self._fleet.world.fleet.edges if self._fleet else None
        rows = dict(TABLES)
        if config.fleet == "real":
            rows["telemetry.csv"], rows["exchanges.csv"] = TelemetryRow, ExchangeRow
        if config.nodes_hold_data:
            rows["evaluations.csv"] = EvaluationRow
        if config.has_edges:
            rows["hierarchy.csv"] = HierarchyRow
        if config.incentive.scheme != "none":
            rows["payments.csv"] = PaymentRow
        self._tables = {name: GrowingTable(folder / name, rows[name]._fields) for name in rows}
        self.files = OwnFiles(folder)
        self.totals = Totals()
        self._on_devices: dict[str, Any] = {}
        self.sizes: dict[str, int] = {}
        """The bytes of each table that the last checkpoint covers."""
        self.checksums: dict[str, int] = {}
        self.contents = self._contents_now = dict(contents)

    def open(self) -> None:
        """Begin the tables, or drop the rows that came after the checkpoint."""
        config = self.config
        covered = {
            table: table.covered(self.sizes.get(name, 0), self.checksums.get(name))
            for name, table in self._tables.items()
        }
        for name in filter(self.files.was_edited, ("twins.csv", "edges.csv")):
            raise edited_table(self.folder / name)
        # Nothing is refused from here on, and nothing was changed before.
        write_config(config, self.folder / "config.toml")
        self.files.remove("summary.json")
        self.files.remove(DEVICES)
        self.files.make_way([PREDICTOR])
        for table, content in covered.items():
            table.open(content)
        if self._edges:
            self.files.write("edges.csv", table_bytes([EdgeRow._fields, *edge_rows(self._edges)]))
        # Code may be mended before resuming. The run is then of neither version.
        self.contents = {
            key: then if (then := self.contents.get(key, now)).endswith(now) else f"{then}+{now}"
            for key, now in self._contents_now.items()
        }
        self._started_s = time.perf_counter() - self.totals.wall_s

    def watch(self, goal: Goal) -> None:
        """A run that resumes with another target is judged anew."""
        self.totals.goal = goal
        if self.totals.target != goal.target:
            rounds = Run(self.folder).rounds if self.totals.rounds else None
            self.totals.retarget(goal, () if rounds is None else evaluations_in(rounds))

    def sync(self) -> None:
        """Make the rows so far safe on disk, for a checkpoint to refer to."""
        for name, table in self._tables.items():
            sync_file(table.path)
            self.sizes[name], self.checksums[name] = table.size, table.checksum

    def _append(self, name: str, rows: Iterable[Sequence[object]]) -> None:
        self._tables[name].append(rows)

    def record(self, event: RoundEnded) -> RoundRow:
        truths = self._fleet.take_settlements() if self._fleet else []
        by_start = {(truth.device, truth.sent_s): truth for truth in truths}
        exchanges = [event.state] if event.state.exchanges is None else event.state.exchanges
        clients = [
            row
            for each in exchanges
            for row in self._rows.clients(event.server_round, each, by_start)
        ]
        work = truths or clients  # The fleet also knows of work besides training, such as polls.
        energies_j = [each.energy_j for each in work if each.energy_j is not None]
        scores: dict[str, Any] = dict(event.evaluation or {})
        metrics = scores.get("metrics", {})
        loss = metrics.get("loss")
        row = RoundRow(
            round=event.server_round,
            clock_s=event.clock_s,
            wall_s=time.perf_counter() - self._started_s,
            selected=len(clients),
            completed=sum(client.outcome == "completed" for client in clients),
            accuracy=metrics.get("accuracy"),
            loss=math.inf if loss is not None and math.isnan(loss) else loss,
            bytes_up=sum(each.bytes_up for each in work),
            energy_j=math.fsum(energies_j) if energies_j or not clients else None,
            bytes_down=sum(each.bytes_down for each in work),
            worst_class_accuracy=scores.get("worst_class_accuracy"),
            deadline_s=event.state.plan.deadline_s,
            note=" ".join(event.notes),
            model_width=event.state.model_width,
            metric=metrics.get(self.totals.goal.metric.name),
        )
        if polled := event.state.plan.candidates:
            settings, name = self.config.predictor, self._channel.name
            write_evidence(self.folder, settings, row.round, polled.evidence, name)
        self._append("candidates.csv", self._rows.candidates(event))
        if isinstance(self._channel, LiveChannel):
            self._append("telemetry.csv", self._rows.telemetry(event, self._channel))
            self._append("exchanges.csv", self._rows.exchanges(self._channel.take_timings()))
        self.record_evaluation(row.round, scores)
        if event.state.tiers:
            rows = hierarchy_rows(event, clients, self._channel.name, self._edges)
            self._append("hierarchy.csv", rows)
        if event.state.payments:
            self._append("payments.csv", self._rows.payments(event, truths))
        self._append("clients.csv", clients)
        self._append("rounds.csv", [row])
        self.totals.add(row, clients, metrics)
        return row

    def record_unfinished(self) -> None:
        """Charge the work that is in flight as the run ends. If it resumes, that work goes on."""
        self.totals.in_flight = self._fleet.unsettled() if self._fleet else {}

    def record_evaluation(self, server_round: int, scores: Mapping[str, Any]) -> None:
        if "devices" in scores:
            rows = self._rows.evaluations(server_round, scores, self.totals.goal.metric.name)
            self._append("evaluations.csv", rows)

    def record_devices(self, found: DeviceScores) -> None:
        metric = self.totals.goal.metric
        rows = [device_row(self._channel.name(own.device), own, metric) for own in found.scores]
        self.files.write(DEVICES, table_bytes([DeviceRow._fields, *rows]))
        self._on_devices = device_summary(rows, found.are_own, metric)

    def write_twins(self, twins: TwinStore) -> None:
        known = np.flatnonzero(~np.isnan(twins.table["time_s"][:, -1]))
        rows = twins.table[known]
        columns = (
            rows["finished_rounds"],
            np.exp(rows["log_gflops"]),
            np.exp(rows["log_link_factor"]),
            *(rows[name] for name in ("overhead_s", "power_w", "miss_rate")),
        )
        names = map(self._channel.name, known.tolist())
        beliefs = zip(names, *(column.tolist() for column in columns), strict=True)
        self.files.write("twins.csv", table_bytes([TwinRow._fields, *beliefs]))

    def finish(self, arrays: Arrays, data_fingerprint: str | None) -> None:
        """Write the model, and then the summary, which marks the run as finished."""
        if isinstance(live := self._channel, LiveChannel):
            live.rehearse(self._arrays_sent)
            self._append("exchanges.csv", self._rows.exchanges(live.take_timings(final=True)))
        if (self.folder / PREDICTOR).exists():
            self.files.claim(PREDICTOR, (self.folder / PREDICTOR).read_bytes())
        self.files.write(WEIGHTS, weights_bytes(arrays))
        summary = self.totals.summary(len(self._channel.roster())) | self._on_devices
        if data_fingerprint:
            summary["data_fingerprint"] = data_fingerprint
        summary["contents"] = self.contents
        self.files.write("summary.json", f"{json.dumps(summary, indent=2)}\n".encode())
