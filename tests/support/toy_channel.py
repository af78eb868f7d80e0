"""A simulated channel to reason about by hand. Unless a test says otherwise, a device downloads for
1 s at 1 W, takes four steps of 1 s at 3 W, and uploads for 1 s over its share at 1 W."""

from dataclasses import replace

import numpy as np
from toys import fleet_of

from simulation.fleets.settings import NetworkSettings
from simulation.grids.channel import SimulatedChannel
from simulation.world import Workload, World
from strategies.aggregation.aggregator import Collector, Updates
from strategies.aggregation.intake import Intake
from strategies.channels.orders import Orders, Reply
from strategies.faces.grid import ChannelGrid
from strategies.planning.plan import Planner
from strategies.protocol.codecs import Codec
from strategies.protocol.contract import Report
from strategies.rounds.loop import play_rounds
from strategies.rounds.part import Horizon
from strategies.rounds.planned import Planned
from strategies.settings import PruningSettings
from strategies.submodels.layout import ModelLayout, TensorLayout
from strategies.submodels.policy import SubModel, SubModelPolicy
from twins.radio import Uplink
from twins.settings import HardwareSettings

# 250,000 floats are 1 MB. Used 100 times each, they cost 3 x 2 x 25e6 = 0.15 GFLOP an example.
LAYOUT = ModelLayout({"w": TensorLayout((10, 25_000), np.dtype("f4"), True, uses=100)})
HARDWARE = HardwareSettings(battery_wh=100 / 3600, memory_mb=100.0)  # 100 J.
START = {"w": np.zeros((10, 25_000), "f4")}


class Toy:
    """A fleet whose device d adds d + 1 to every weight, and the orders that it really ran."""

    def __init__(self, *devices, uplink=None, samples=None, broken=(), **network):
        network = NetworkSettings(**{"latency_s": 0.0, "link_sensor": True} | network)
        self.ran, self.broken = [], broken
        self.samples = np.array(samples or [40] * len(devices))
        world = World(fleet_of(*devices), uplink or Uplink(), HARDWARE, network)
        workload = Workload(LAYOUT, self.samples, batch_size=10, local_epochs=1)
        self.channel = SimulatedChannel(self.work, world, workload)
        self.grid = ChannelGrid(self.channel, LAYOUT)

    def work(self, orders, intake):
        replies = []
        for row, device in enumerate(orders.devices.tolist()):
            self.ran.append((device, orders.instruction(row).to_scalars()))
            count, error = int(self.samples[device]), "out of cheese" * (device in self.broken)
            replies.append(Reply(device, count, Report(compute_s=999.0), error=error))
            if orders.trains and not error:
                arrays = {"w": orders.models[row].arrays["w"] + device + 1}
                intake.take(Updates.of_one(device, arrays, count))
        return replies

    def invite(self, device, trains=True, pruning_ratio=None, **told):
        model = SubModel(START, codec=Codec(pruning_ratio))
        return replace(Orders.of(np.array([device]), model, 1e4, **told), trains=trains)

    def send(self, *orders):
        return self.channel.send(Orders.of_rows([(each, 0) for each in orders]))

    def replies(self, tickets, until_s, count=1):
        came = self.channel.receive(tickets, until_s, count)
        return self.channel.collect(came, Intake(LAYOUT, Collector()))

    def round(self, *orders, deadline_s=60.0):
        """Return the replies, and the settlements by device."""
        tickets = self.send(*orders)
        replies = self.replies(tickets, self.channel.now_s() + deadline_s, len(tickets))
        self.channel.abandon(tickets)
        return replies, {each.device: each for each in self.channel.take_settlements()}

    def run_strategy(self, plan):
        class Fixed(Planner):
            def plan(self, server_round, fleet):
                return plan

        policy = SubModelPolicy(LAYOUT, PruningSettings(min_width=1.0), 10, 0)
        return next(play_rounds(Planned(Fixed(), policy), self.channel, START, Horizon(1)))
