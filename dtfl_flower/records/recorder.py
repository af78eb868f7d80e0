"""Turns the loop's events into a run's files."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from flwr.app import ArrayRecord
from safetensors.numpy import save

from dtfl_flower.config import Config
from dtfl_flower.records.evidence import write_evidence
from dtfl_flower.records.folder import Run
from dtfl_flower.records.rows import (
    CandidateRow,
    ClientRow,
    EdgeRow,
    HierarchyRow,
    PaymentRow,
    RoundRow,
    TelemetryRow,
    TwinRow,
)
from dtfl_flower.records.tables import append_rows
from dtfl_flower.records.tabulation import Tabulator
from dtfl_flower.records.tier_rows import edge_rows, hierarchy_rows
from dtfl_flower.records.totals import Totals
from simulation.fleet_grid import FleetGrid
from strategies.channel import Channel
from strategies.layout import ModelLayout
from strategies.live import LiveChannel
from strategies.loop import RoundEnded
from strategies.wire import from_record
from twins.errors import InputError
from twins.storage import replacing, sync_file
from twins.store import TwinStore

TABLES: dict[str, Any] = {
    "rounds.csv": RoundRow,
    "clients.csv": ClientRow,
    "candidates.csv": CandidateRow,
}


class Recorder:
    """Appends rows as rounds end. In simulation it adds what only the fleet knows."""

    STATE = ("totals", "sizes")

    def __init__(self, folder: Path, config: Config, channel: Channel, layout: ModelLayout) -> None:
        self.folder, self.config, self._channel = folder, config, channel
        self._rows = Tabulator(channel.name, layout, config.batch_size)
        self._edges = channel.world.fleet.edges if isinstance(channel, FleetGrid) else None
        self._tables = dict(TABLES)
        if config.fleet == "real":
            self._tables["telemetry.csv"] = TelemetryRow
        if config.has_edges:
            self._tables["hierarchy.csv"] = HierarchyRow
        if config.incentive.scheme != "none":
            self._tables["payments.csv"] = PaymentRow
        self.totals = Totals(config.target_accuracy)
        self.sizes = dict.fromkeys(self._tables, 0)
        """The bytes of each table that the last checkpoint covers."""

    def open(self) -> None:
        """Begin the tables, or drop the rows that came after the checkpoint."""
        config = self.config
        for name, size in self.sizes.items():
            path = self.folder / name
            if size > (path.stat().st_size if path.exists() else 0):
                raise InputError(f"{path} is shorter than when the checkpoint was written")
        with replacing(self.folder / "config.toml") as scratch:
            scratch.write_text(tomli_w.dumps(config.model_dump()), encoding="utf-8")
        (self.folder / "summary.json").unlink(missing_ok=True)
        for name, row in self._tables.items():
            (self.folder / name).touch()
            os.truncate(self.folder / name, self.sizes[name])
            if not self.sizes[name]:
                append_rows(self.folder / name, [row._fields])
        if self._edges:
            with replacing(self.folder / "edges.csv") as scratch:
                append_rows(scratch, [EdgeRow._fields, *edge_rows(self._edges)])
        if self.totals.target_accuracy != config.target_accuracy:
            evaluated = Run(self.folder).rounds.dropna(subset="accuracy")
            pairs = zip(evaluated.accuracy, evaluated.clock_s, strict=True)
            self.totals.retarget(config.target_accuracy, pairs)
        self._started_s = time.perf_counter() - self.totals.wall_s

    def sync(self) -> None:
        """Make the rows so far safe on disk, for a checkpoint to refer to."""
        for name in self.sizes:
            sync_file(self.folder / name)
            self.sizes[name] = (self.folder / name).stat().st_size

    def record(self, event: RoundEnded) -> RoundRow:
        truths = self._channel.take_settlements() if isinstance(self._channel, FleetGrid) else []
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
        row = RoundRow(
            round=event.server_round,
            clock_s=event.clock_s,
            wall_s=time.perf_counter() - self._started_s,
            selected=len(clients),
            completed=sum(client.outcome == "completed" for client in clients),
            accuracy=scores.get("accuracy"),
            loss=scores.get("loss"),
            bytes_up=sum(each.bytes_up for each in work),
            energy_j=math.fsum(energies_j) if energies_j or not clients else None,
            bytes_down=sum(each.bytes_down for each in work),
            worst_class_accuracy=scores.get("worst_class_accuracy"),
            deadline_s=event.state.plan.deadline_s,
            note=" ".join(event.notes),
            model_width=event.state.plan.model_width,
        )
        if polled := event.state.plan.candidates:
            settings, name = self.config.predictor, self._channel.name
            write_evidence(self.folder, settings, row.round, polled.evidence, name)
        append_rows(self.folder / "candidates.csv", self._rows.candidates(event))
        if isinstance(self._channel, LiveChannel):
            append_rows(self.folder / "telemetry.csv", self._rows.telemetry(event, self._channel))
        if event.state.tiers:
            rows = hierarchy_rows(event, clients, self._channel.name, self._edges)
            append_rows(self.folder / "hierarchy.csv", rows)
        if event.state.payments:
            append_rows(self.folder / "payments.csv", self._rows.payments(event, truths))
        append_rows(self.folder / "clients.csv", clients)
        append_rows(self.folder / "rounds.csv", [row])
        self.totals.add(row, clients)
        return row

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
        with replacing(self.folder / "twins.csv") as scratch:
            append_rows(
                scratch, [TwinRow._fields, *zip(names, *(c.tolist() for c in columns), strict=True)]
            )

    def finish(self, arrays: ArrayRecord, data_fingerprint: str | None) -> None:
        """Write the model, and then the summary, which marks the run as finished."""
        with replacing(self.folder / "model.safetensors") as scratch:
            scratch.write_bytes(save({name: a.copy() for name, a in from_record(arrays).items()}))
        summary = self.totals.summary(self._channel.population)
        if data_fingerprint:
            summary["data_fingerprint"] = data_fingerprint
        with replacing(self.folder / "summary.json") as scratch:
            scratch.write_text(json.dumps(summary, indent=2) + "\n")
