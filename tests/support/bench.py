"""A strategy on a fleet whose devices take known times."""

import numpy as np
from flwr.app import ArrayRecord

import dtfl_flower as dtfl
from dtfl_flower.config.schema import make_config
from dtfl_flower.running.engines import simulated_channel
from dtfl_flower.running.factories import build_strategy
from dtfl_flower.tasks.models.state import arrays_of
from strategies.channels.messages import messages_of
from strategies.channels.orders import Orders, Reply
from strategies.faces.grid import ChannelGrid
from strategies.planning.plan import RoundPlan, RoundState
from strategies.protocol.contract import Report
from strategies.protocol.wire import from_record
from strategies.rounds.loop import play_rounds
from strategies.rounds.part import Horizon
from strategies.submodels.policy import SubModel

MLP_MEGABITS = 4810 * 32e-6
KNOWN_TIMES = {"latency-s": 0.0, "link-sensor": True}
UNCOMPRESSED = {"compression.up-bits": 32, "compression.down-bits": 32}


def timed_fleet(folder, transfer_s, leaves_s=None):
    """Return the keys of a fleet where device d moves the model one way in `transfer_s[d]`,
    computes in no time to speak of, and goes offline at `leaves_s[d]` if that is given."""
    rows = ["device,time_s,link_mbps,gflops,online"]
    for device, seconds in enumerate(transfer_s):
        leaves = (leaves_s or {}).get(device, 1e6)
        times = {0: 1, leaves: 0, 2e6: 0}
        rows += [f"d{device:02},{t},{MLP_MEGABITS / seconds},1e4,{on}" for t, on in times.items()]
    path = folder / "fleet.csv"
    path.write_text("\n".join(rows))
    return {"fleet": str(path), "uplink": "independent", "samples-per-client": 20, **KNOWN_TIMES}


def recorded(folder, values):
    return dtfl.run({"out-dir": str(folder), **values}, quiet=True, report=False)


class Bench:
    def __init__(self, values):
        self.experiment = dtfl.Experiment(make_config(values))
        self.channel = simulated_channel(self.experiment, self.experiment.clients.work)
        self.strategy = build_strategy(self.experiment, self.channel)
        self.grid = ChannelGrid(self.channel, self.strategy.layout)
        self.start = {
            name: own.copy()
            for name, own in arrays_of(self.experiment.model, self.experiment.layout.sent).items()
        }
        self.pushes = []
        send = self.channel.send

        def noting_send(orders):
            self.pushes.append((self.channel.now_s(), orders))
            return send(orders)

        self.channel.send = noting_send

    @property
    def sent(self):
        """As the messages that real nodes would get."""
        return [
            message
            for _, orders in self.pushes
            for message in messages_of(orders, map(self.channel.node_id, orders.devices.tolist()))
        ]

    def rounds(self, count):
        return play_rounds(self.strategy, self.channel, self.start, Horizon(count))

    def run(self, rounds):
        return list(self.rounds(rounds))

    def trained(self, device, arrays, **told):
        """Return what one device makes of these arrays."""
        orders = Orders.of(np.array([device]), SubModel(arrays), 60.0, **told)
        (piece,) = self.experiment.clients.train(orders)
        return piece.block.first


def flat(arrays):
    arrays = from_record(arrays) if isinstance(arrays, ArrayRecord) else arrays
    return np.concatenate([values.ravel() for values in arrays.values()])


def ended_round(invited, replies, waited_s=10.0):
    """`replies` gives each finisher's (seconds, examples, loss)."""
    state = RoundState(RoundPlan(np.array(invited), waited_s), 0.0, waited_s=waited_s)
    for device, (seconds, examples, loss) in replies.items():
        state.arrivals_s[device] = seconds
        state.finished[device] = Reply(
            device, examples, Report(1, loss, loss**2), elapsed_s=seconds
        )
    return state
