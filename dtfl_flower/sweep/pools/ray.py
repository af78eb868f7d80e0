"""Runs cells as tasks on a Ray cluster whose nodes share no files with this machine."""

import os
import socket
import tempfile
import threading
from pathlib import Path
from typing import Any

import ray
import tomli_w
from filelock import FileLock
from ray.exceptions import RayError

from dtfl_flower.config.cache import cache_dir
from dtfl_flower.config.opt_outs import opted_out_environment
from dtfl_flower.config.references import references_in
from dtfl_flower.config.schema import Values, flatten, make_config, read_toml
from dtfl_flower.config.user_code import running_code_digest
from dtfl_flower.running.ray_engine import CONNECT_WAIT_S, connect
from dtfl_flower.sweep.attempt import Attempt
from dtfl_flower.sweep.cell_run import run_attempt
from dtfl_flower.sweep.cells import Cell
from dtfl_flower.sweep.inputs import input_paths, packed, unpack
from dtfl_flower.sweep.stopping import Rule
from twins.base.errors import InputError
from twins.base.storage import replacing

Shipment = dict[str, tuple[str, Any]]
"""By config key: a name on the nodes (a folder's ends in /), and a reference to its bytes."""


class RayPool:
    def __init__(self, address: str, workers: int | None, cells: list[Cell]) -> None:
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            connect(address, "ray-address")
        elif address != "auto":
            raise InputError('ray-address: Ray is already connected here; pass "auto" to use it')
        self._shipped: dict[str, Any] = {}
        self._tasks: set[Any] = set()
        self._lock, self._closed = threading.Lock(), False
        resources = ray.cluster_resources()
        self.size = workers or max(1, int(resources.get("CPU", 0)))
        if any(map(_gpus_for, cells)) and not resources.get("GPU"):
            self.close()
            raise InputError(f"device: the Ray cluster at {address} has no GPU")
        # A retry would hand a cell that kills its worker to more workers.
        self._remote = ray.remote(num_cpus=1, max_retries=0)(_run_on_node)

    def run(self, cell: Cell, attempt: Attempt) -> str:
        with self._lock:
            if self._closed:
                raise RuntimeError("the pool is closed")
            shipment = self._ship(cell)
            remote = self._remote.options(num_gpus=_gpus_for(cell))
            task = remote.remote(cell.values, cell.digests, shipment, cell.rule)
            self._tasks.add(task)
        try:
            error, files = ray.get(task)
        except RayError as failure:
            attempt.note(str(failure))
            return f"{type(failure).__name__}: {str(failure).strip().splitlines()[-1]}"
        finally:
            with self._lock:
                self._tasks.discard(task)
        for name, content in files.items():
            with replacing(attempt.folder / name) as scratch:
                scratch.write_bytes(content)
        if not error:
            _restore_paths(attempt.run_folder / "config.toml", cell, shipment)
        return str(error)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            tasks = list(self._tasks)
        for task in tasks:
            ray.cancel(task, force=True)
        if tasks:
            ray.wait(tasks, num_returns=len(tasks), timeout=CONNECT_WAIT_S)
        if self._owns_connection:
            ray.shutdown()

    def _ship(self, cell: Cell) -> Shipment:
        shipment = {}
        for key, path in input_paths(cell.values).items():
            if key != "data-dir" and key in cell.digests:
                name = f"{cell.digests[key]}/{path.name}" + "/" * path.is_dir()
                if name not in self._shipped:
                    self._shipped[name] = ray.put(packed(path))
                shipment[key] = name, self._shipped[name]
        return shipment


def _gpus_for(cell: Cell) -> int:
    return int(cell.values["device"] == "cuda")


def _restore_paths(path: Path, cell: Cell, shipment: Shipment) -> None:
    """Name this machine's files in config.toml, so that it runs again here."""
    ours = {key: cell.values[key] for key in shipment}
    config = make_config({**flatten(read_toml(path)), **ours})
    path.write_text(tomli_w.dumps(config.model_dump()), encoding="utf-8")


def _run_on_node(
    values: Values, digests: dict[str, str], shipment: Shipment, rule: Rule | None
) -> tuple[str, dict[str, bytes]]:
    """Return the cell's error, if any, and its files."""
    os.environ.update(opted_out_environment())
    for key, name in references_in(values).items():
        if running_code_digest(key, name) != digests[key]:
            return f"{key}: the node {socket.gethostname()} has another version of {name!r}", {}
    values = values | {key: str(_receive(*file)) for key, file in shipment.items()}
    with tempfile.TemporaryDirectory(prefix="dtfl-") as scratch:
        error = run_attempt(values, Attempt(Path(scratch)), rule=rule)
        files = (path for path in Path(scratch).rglob("*") if path.is_file())
        return error, {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files}


def _receive(name: str, reference: Any) -> Path:
    """Write a file once on each node; a second write would make workers load it again."""
    path = cache_dir() / "shipped" / name
    if not path.exists():
        content = ray.get(reference)
        with FileLock(path.parent.with_suffix(".lock")):
            if not path.exists():
                unpack(content, path, is_folder=name.endswith("/"))
    return path
