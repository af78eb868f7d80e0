"""Takes devices through a client algorithm's part of their training."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from dtfl_flower.training.jobs import Job
from strategies.protocol.client_algorithm import ClientAlgorithm, DeviceTurn, Vector, as_vector
from strategies.protocol.parcels import Parcel
from strategies.submodels.padding import Padding
from strategies.submodels.policy import SubModel
from strategies.submodels.vectors import Vectors
from twins.base.arrays import Arrays, Shape
from twins.base.errors import InputError, users_code


def _read_only(vector: Vector) -> Vector:
    view = vector.view()
    view.flags.writeable = False
    return view


class Turns:
    """Those of one cohort, by row."""

    def __init__(
        self, algorithm: ClientAlgorithm, shapes: Mapping[str, Shape], trainable: Sequence[str]
    ) -> None:
        self._algorithm = algorithm
        self._turns: dict[int, tuple[DeviceTurn, Vectors, Arrays]] = {}

        @lru_cache(None)
        def start_of(model: SubModel) -> tuple[Vectors, Vector]:
            vectors = Vectors(shapes, set(trainable), model.mask)
            return vectors, _read_only(vectors.joined(model.arrays))

        self._start_of = start_of

    def begin(
        self,
        row: int,
        job: Job,
        model: SubModel,
        parcel: Parcel,
        padding: Padding | None,
        learning_rate: float,
    ) -> Job:
        """Return the job as the algorithm changes it."""
        algorithm, (vectors, start) = self._algorithm, self._start_of(model)
        whole = {
            name: parcel.state[name].copy()
            if name in parcel.state
            else np.zeros(vectors.whole_size, np.float32)
            for name in algorithm.keeps
        }
        state = {name: values[vectors.places] for name, values in whole.items()}
        received = {name: _read_only(parcel.records[name]) for name in algorithm.receives}
        turn = DeviceTurn(start, received, state, learning_rate)
        self._turns[row] = turn, vectors, whole
        job = replace(job, proximal_mu=job.proximal_mu + algorithm.proximal_mu)
        with users_code("client: its correction"):
            correction = algorithm.correction(turn)
        if correction is None:
            return job
        parts = vectors.split(as_vector("the correction", correction, vectors.size))
        return replace(job, correction=padding.expand(model.arrays | parts) if padding else parts)

    def finish(self, row: int, trained: Arrays, steps: int) -> Parcel:
        algorithm, (turn, vectors, whole) = self._algorithm, self._turns.pop(row)
        records = {name: np.zeros(vectors.size, np.float32) for name in algorithm.sends}
        if not steps:
            return Parcel(records, whole)
        # The server judges what diverges.
        with np.errstate(invalid="ignore", over="ignore"), users_code("client: its finish"):
            records = algorithm.finish(turn, _read_only(vectors.joined(trained)), steps) or {}
        for field, found in (("sends", records), ("keeps", turn.state)):
            names = getattr(algorithm, field)
            if not isinstance(found, Mapping) or found.keys() != set(names):
                made = list(found) if isinstance(found, Mapping) else type(found).__name__
                raise InputError(f"client: it {field} {list(names)}, but finish made {made}")
        for name, values in turn.state.items():
            whole[name][vectors.places] = as_vector(f"the state {name!r}", values, vectors.size)
        sent = {n: as_vector(f"the record {n!r}", v, vectors.size) for n, v in records.items()}
        return Parcel(sent, whole)
