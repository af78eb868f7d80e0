"""The server's side of a client algorithm: its own state, and which of each device's counts."""

import uuid
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache

import numpy as np

from strategies.channels.channel import Channel, FleetView
from strategies.channels.orders import Orders
from strategies.planning.plan import RoundState
from strategies.protocol.client_algorithm import ClientAlgorithm, ServerTurn, Vector, as_vector
from strategies.protocol.parcels import STATE_LOST, Parcel, Versions
from strategies.rounds.part import Horizon, Part
from strategies.submodels.layout import ModelLayout
from strategies.submodels.masks import Mask
from strategies.submodels.vectors import Vectors
from twins.base.arrays import Arrays
from twins.base.errors import users_code


class ClientStates(Part):
    """A device's state moves on only with an update that was used, as the server's does. So the
    two always agree, whatever is lost, late or screened out."""

    STATE = ("run", "own", "sent", "invited", "used", "examples", "states", "since")

    def __init__(
        self, algorithm: ClientAlgorithm, layout: ModelLayout, channel: Channel, simulated: bool
    ) -> None:
        self._algorithm, self._layout, self._channel = algorithm, layout, channel
        self._whole = self._vectors(None)
        self.run = "" if simulated else uuid.uuid4().hex
        """What real nodes file their states under."""
        self.own: Arrays = {}
        self.sent: dict[int, Arrays] = {}
        """The records of each round that some work in flight started from."""
        self.invited: dict[int, int] = {}
        """The round of each device's work in flight."""
        self.used: dict[int, int] = {}
        """The round of each device's last update that was used."""
        self.examples: dict[int, float] = {}
        """As each device first claimed, so that all of its records have the same weight."""
        self.states: dict[int, Arrays] = {}
        """Of the simulated devices that have trained."""
        self.since = 0
        """Work from before this round knows nothing of a fresh start."""
        self._saved: dict[int, int] = {}
        self._cuts: dict[int, Vectors] = {}

    def _vectors(self, mask: Mask | None) -> Vectors:
        return Vectors(self._layout.shapes, set(self._layout.weights), mask)

    def _zeros(self) -> Vector:
        return np.zeros(self._whole.size, np.float32)

    def saved(self) -> None:
        self._saved = dict(self.used)

    def before(self, server_round: int, model: Arrays, fleet: FleetView, horizon: Horizon) -> None:
        self.sent = {number: self.sent[number] for number in sorted(set(self.invited.values()))}
        own = defaultdict(self._zeros, self.own)
        self.sent[server_round] = {name: own[name] for name in self._algorithm.receives}

    def ordering(self, orders: Orders) -> Orders:
        @lru_cache(None)
        def cut(number: int, mask: Mask | None) -> tuple[Vectors, Arrays]:
            vectors = self._vectors(mask) if mask else self._whole
            return vectors, {name: v[vectors.places] for name, v in self.sent[number].items()}

        parcels, algorithm = [], self._algorithm
        kept = dict.fromkeys(() if self.run else algorithm.keeps, self._whole.size)
        columns = orders.devices.tolist(), orders.models, orders.column("server_round")
        for device, model, number in zip(*columns, strict=True):
            vectors, records = cut(number, model.mask)
            self.invited[device], self._cuts[device] = number, vectors
            used, saved = self.used.get(device, 0), self._saved.get(device, 0)
            stores = self.run and algorithm.keeps
            versions = Versions(f"{self.run}-{device}", used, saved) if stores else None
            expected = dict.fromkeys(algorithm.sends, vectors.size), kept
            parcels.append(Parcel(records, self.states.get(device, {}), versions, expected))
        return replace(orders, parcels=parcels)

    def stepped(self, start: Arrays, model: Arrays | None, state: RoundState) -> Arrays | None:
        ended = {device: self.invited.pop(device) for device in state.plan.devices.tolist()}
        cuts = {device: self._cuts.pop(device) for device in ended}
        ended = {device: number for device, number in ended.items() if number >= self.since}
        if any(state.errors.get(device) == STATE_LOST and device in self.used for device in ended):
            self._start_afresh()
            return model
        sums, examples = {name: self._zeros() for name in self._algorithm.sends}, self._zeros()
        for device, reply in state.finished.items():
            parcel, reply.parcel = reply.parcel, None
            counts = device in ended and device not in state.screened_out and reply.num_examples
            if not (model and parcel and counts):
                continue
            weight, places = (
                self.examples.setdefault(device, reply.num_examples),
                cuts[device].places,
            )
            self.used[device] = ended[device]
            if parcel.state:
                self.states[device] = parcel.state
            examples[places] += weight
            for name, values in parcel.records.items():
                sums[name][places] += weight * values
        return self._aggregated(start, model, sums, examples) if model and examples.any() else model

    def _start_afresh(self) -> None:
        """The server's state holds a share of the lost one, which would bias it for ever."""
        self.own, self.used, self.examples, self.states = {}, {}, {}, {}
        self.since = max(self.sent) + 1

    def _aggregated(self, start: Arrays, model: Arrays, sums: Arrays, examples: Vector) -> Arrays:
        whole, seen = self._whole, len(self.examples)
        fleet = sum(self.examples.values()) * max(len(self._channel.roster()) / seen, 1)
        own = defaultdict(self._zeros, {name: v.copy() for name, v in self.own.items()})
        before = whole.joined(model)
        turn = ServerTurn(whole.joined(start), before.copy(), own, sums, examples, fleet)
        with users_code("client: its aggregate"):
            self._algorithm.aggregate(turn)
        self.own = {
            name: as_vector(f"the server's state {name!r}", values, whole.size)
            for name, values in turn.state.items()
        }
        if np.array_equal(after := as_vector("the model", turn.model, whole.size), before):
            return model
        changed = {n: values.astype(model[n].dtype) for n, values in whole.split(after).items()}
        return self._layout.retied(model | changed)
