"""A fleet at work: who is online, what work costs, and what training has drained."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from simulation.fleets.edges import EdgeProcess
from simulation.fleets.fleet import Fleet
from strategies.protocol.contract import Abilities, Instruction
from strategies.submodels.layout import Cost, ModelLayout
from strategies.submodels.masks import Mask
from twins.base.arrays import Floats, Ints
from twins.integrator import Execution, Fate, execute
from twins.radio import Uplink
from twins.settings import HardwareSettings
from twins.state import BATTERY, TELEMETRY_INTERVAL_S, Telemetry, recent_sensors
from twins.work import TRAINING_PASSES, Work, steps_per_epoch


@dataclass(frozen=True)
class Workload:
    """What the clock must know to price a message."""

    layout: ModelLayout
    samples: Ints
    batch_size: int
    local_epochs: int
    max_ghz: float = 1.0

    def work(
        self,
        devices: Ints,
        instructions: Sequence[Instruction],
        shares: Floats,
        trains: Sequence[bool],
        abilities: Sequence[Abilities],
    ) -> Work:
        """Price training, or else evaluation: one forward pass over the data, and no upload."""
        samples, masks_sent = self.samples[devices], [each.mask for each in instructions]
        instructions = list(map(Instruction.within, instructions, abilities))
        full_batch = [bool(each.full_batch) for each in instructions]
        asked_sizes = [each.batch_size or self.batch_size for each in instructions]
        epochs = [each.local_epochs or self.local_epochs for each in instructions]
        batch_sizes = np.where(full_batch, samples, asked_sizes).clip(1)
        kinds = [
            (sent, each.mask, each.pruning_ratio or 0.0, size)
            for sent, each, size in zip(masks_sent, instructions, batch_sizes.tolist(), strict=True)
        ]
        costs = {kind: vars(self._cost(*kind)) for kind in set(kinds)}
        rows = [costs[kind] for kind in kinds]
        columns = {name: np.array([row[name] for row in rows], float) for name in rows[0]}
        columns["flops_per_sample"] /= np.where(trains, 1, TRAINING_PASSES)
        columns["upload_bytes"] *= trains
        epoch = steps_per_epoch(samples, batch_sizes)
        asked = np.array([each.local_steps for each in instructions], float)
        steps = np.where(np.isnan(asked), epoch * np.where(trains, epochs, 1), asked)
        top_ghz = self.max_ghz
        return Work.of(
            **columns,
            samples=samples,
            batch_size=batch_sizes,
            steps=np.where(samples > 0, steps, 0).astype(np.int64),
            share=shares,
            budget_s=[each.time_budget_s or np.inf for each in instructions],
            clock_share=[(each.frequency_ghz or top_ghz) / top_ghz for each in instructions],
            broadcast_mbps=[each.broadcast_mbps or np.inf for each in instructions],
        )

    def _cost(
        self, sent: bytes | None, trained: bytes | None, ratio: float, batch_size: int
    ) -> Cost:
        mask = Mask.unpack(sent, self.layout.shapes) if sent else None
        cost = self.layout.cost(mask, batch_size, ratio)
        if trained == sent:
            return cost
        whole = self.layout.cost(None, batch_size)
        return replace(
            cost, flops_per_sample=whole.flops_per_sample, memory_bytes=whole.memory_bytes
        )


class World:
    STATE = ("drain_j", "drained_at_s", "flat")

    def __init__(self, fleet: Fleet, uplink: Uplink, hardware: HardwareSettings) -> None:
        self.fleet, self.uplink, self.hardware = fleet, uplink, hardware
        self.drain_j = np.zeros(len(fleet.names))
        self.drained_at_s = np.zeros(len(fleet.names))
        self.flat = np.zeros(len(fleet.names), bool)

    def online(self, now_s: float) -> Ints:
        """Return who is online. A device that training has emptied is off until it charges."""
        online = self.fleet.process.online_at(np.arange(len(self.flat)), now_s)
        flat = np.flatnonzero(self.flat)
        if len(flat):
            self.flat[flat] = self._drain_j(flat, now_s) > 0
        return np.flatnonzero(online & ~self.flat)

    def telemetry(self, devices: Ints, now_s: float, window: int, samples: Ints) -> Telemetry:
        time_s, sensors = recent_sensors(self.fleet.process, devices, now_s, window)
        drained = self._drain_j(devices, now_s)[:, None] / self.hardware.battery_j
        sensors[..., BATTERY] = np.maximum(sensors[..., BATTERY] - drained, 0)
        edges = self.fleet.edges
        edge_mbps = (
            edges.channels(devices, time_s[:, -1:] - TELEMETRY_INTERVAL_S)[0, :, 0]
            if edges
            else None
        )
        return Telemetry(devices, time_s, sensors, samples.astype(float), edge_mbps=edge_mbps)

    def execute(
        self,
        devices: Ints,
        now_s: float,
        work: Work,
        limit_s: Floats,
        attached: dict[int, int] | None = None,
    ) -> Execution:
        """`attached` gives the edge that each device talks to."""
        process, drain_j = self.fleet.process, self._drain_j(devices, now_s)
        if isinstance(process, EdgeProcess):
            process = replace(process, attached=attached)
        return execute(process, devices, now_s, work, limit_s, self.uplink, self.hardware, drain_j)

    def spend(self, devices: Ints, run: Execution, started_s: Floats, now_s: float) -> Floats:
        """Take from the batteries what work has used by now, and return that energy."""
        energy_j = run.energy_j(now_s - started_s, self.hardware)
        charged_s = self.fleet.process.last_charged_s(devices, now_s)
        recharged_j = run.energy_j(np.maximum(charged_s - started_s, 0), self.hardware)
        self.drain_j[devices] = self._drain_j(devices, now_s) + energy_j - recharged_j
        self.drained_at_s[devices] = now_s
        self.flat[devices] |= (run.fate == Fate.BATTERY) & (started_s + run.ended_s <= now_s)
        return energy_j

    def _drain_j(self, devices: Ints, now_s: float) -> Floats:
        charged = self.fleet.process.last_charged_s(devices, now_s) > self.drained_at_s[devices]
        return np.where(charged, 0.0, self.drain_j[devices])
