"""Trains a run's cohorts on a Ray cluster, whose actors return partial aggregates."""

import logging
import os
import socket
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import grpc
import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

from dtfl_flower.config.references import references_in
from dtfl_flower.config.schema import Config
from dtfl_flower.config.user_code import running_code_digest
from dtfl_flower.data.datasets import Dataset
from dtfl_flower.data.partitions import Partition
from dtfl_flower.experiment import Experiment
from dtfl_flower.running.memory import steady_memory
from dtfl_flower.training.clients import Clients
from strategies.aggregation.aggregator import Aggregator
from strategies.aggregation.intake import Intake
from strategies.channels.orders import Orders, Reply
from twins.base.errors import InputError

CONNECT_WAIT_S = 5.0
RUN_BY_ACTORS = ("model", "task", "client")
MOST_TRIES = 3
"""Work that kills its actor would otherwise kill them all."""


def connect(address: str, key: str) -> None:
    try:
        if address != "auto":  # Ray itself keeps trying a dead address for minutes.
            parts = urlsplit(address if "://" in address else f"//{address}")
            if not (parts.hostname and parts.port):
                raise ValueError('it should be HOST:PORT, ray://HOST:PORT or "auto"')
            socket.create_connection((parts.hostname, parts.port), CONNECT_WAIT_S).close()
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                with grpc.insecure_channel(parts.netloc, [("grpc.enable_http_proxy", 0)]) as link:
                    grpc.channel_ready_future(link).result(CONNECT_WAIT_S)
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except grpc.FutureTimeoutError:
        raise InputError(f"{key}: cannot connect to {address!r} (it is not Ray's port)") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{key}: cannot connect to {address!r} ({error})") from error


def _own_code(config: Config) -> dict[str, str]:
    """Return a digest of the user's code that actors run, by key."""
    named = references_in(config.values()).items()
    return {key: running_code_digest(key, name) for key, name in named if key in RUN_BY_ACTORS}


class Actor:
    """It keeps the model and the data, which the actors of one machine share."""

    def start(self, config: Config, code: dict[str, str], data: Dataset, split: Partition) -> None:
        for key, digest in _own_code(config).items():
            if digest != code[key]:
                host = socket.gethostname()
                raise InputError(f"{key}: the node {host} has another version of it")
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        run = Experiment(config, data.schema)
        self._clients = Clients(run.model, data, split, config, config.seed, run.task)

    def work(
        self, orders: Orders, intake: Intake | None, frozen: tuple[str, Any]
    ) -> tuple[list[Reply], Aggregator | None]:
        """`frozen` is a checksum, and where to fetch the weights if this model's are others."""
        if self._clients.frozen.checksum != frozen[0]:
            self._clients.frozen.adopt(ray.get(frozen[1]))
        with steady_memory():
            return self._clients.work(orders, intake), intake.aggregator if intake else None


class RayWorkers:
    """A cohort is cut into one part for each actor that the cluster had room for. The parts are
    merged in their own order, so the result does not depend on who did them, or how often."""

    def __init__(self, experiment: Experiment) -> None:
        config, clients = experiment.config, experiment.clients
        kind = "GPU" if config.device == "cuda" else "CPU"
        if not (size := int(ray.cluster_resources().get(kind, 0))):
            raise InputError(f"device: the Ray cluster has no {kind}")
        self._size, self._wait_s = size, config.nodes.wait_s
        self._kind = ray.remote(num_cpus=1, num_gpus=int(kind == "GPU"))(Actor)
        self._setup = config, _own_code(config), ray.put(clients.data), ray.put(clients.partition)
        self._frozen = experiment.frozen
        self.idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, int | None]] = {}
        """For each call under way, its actor and its part; None while the actor starts."""
        for _ in range(min(size, config.cohort_size)):
            self._hire()

    @cached_property
    def _supply(self) -> tuple[str, Any]:
        """Not before the first work, since a resumed run takes them from its checkpoint."""
        return self._frozen.checksum, ray.put(self._frozen.arrays())

    def _hire(self) -> None:
        actor: Any = self._kind.remote()
        self._busy[actor.start.remote(*self._setup)] = actor, None

    def __call__(self, orders: Orders, intake: Intake | None) -> list[Reply]:
        splits = np.array_split(
            np.arange(len(orders.devices)), min(self._size, len(orders.devices))
        )
        parts = [Orders.of_rows([(orders, row) for row in rows]) for rows in splits]
        while len(self.idle) + len(self._busy) < len(parts):
            self._hire()
        empty = ray.put(replace(intake, aggregator=intake.aggregator.part()) if intake else None)
        waiting, losses = deque(range(len(parts))), Counter[int | None]()
        done: dict[int, Any] = {}
        while len(done) < len(parts):
            while waiting and self.idle:
                actor, place = self.idle.pop(), waiting.popleft()
                self._busy[actor.work.remote(parts[place], empty, self._supply)] = actor, place
            actor, part, result = self._next(working=len(done) + len(waiting) < len(parts))
            if actor is None:
                losses[part] += 1
                if losses[part] >= MOST_TRIES * (self._size if part is None else 1):
                    raise InputError(f"engine: Ray's actors keep dying ({result})")
                waiting += [] if part is None else [part]
                self._hire()
            else:
                self.idle.append(actor)
                done.update({} if part is None else {part: result})
        replies = []
        for _, (own, aggregator) in sorted(done.items()):
            replies += own
            if intake:
                intake.aggregator.merge(aggregator)
        return replies

    def _next(self, working: bool) -> tuple[Any, int | None, Any]:
        """Wait for a call to end. Return its actor (None if that was lost), part and result."""
        ended, _ = ray.wait(list(self._busy), timeout=None if working else self._wait_s)
        if not ended:
            raise InputError(
                f"engine: no Ray actor could start in {self._wait_s:g} s (nodes.wait-s)"
            )
        actor, part = self._busy.pop(ended[0])
        try:
            return actor, part, ray.get(ended[0])
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            return None, part, type(error).__name__

    def close(self) -> None:
        for actor in [*self.idle, *(actor for actor, _ in self._busy.values())]:
            ray.kill(actor)


@contextmanager
def ray_workers(experiment: Experiment) -> Iterator[RayWorkers]:
    """Use the cluster that this process is connected to, or else that of RAY_ADDRESS."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            key = 'engine = "ray" needs a cluster, from `ray start` or at RAY_ADDRESS'
            connect(os.environ.get("RAY_ADDRESS", "auto"), key)
            stack.callback(ray.shutdown)
        yield stack.enter_context(closing(RayWorkers(experiment)))
