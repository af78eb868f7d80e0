"""A real SuperLink and real SuperNodes on loopback, stopped afterwards."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import tomli_w

from dtfl_flower.launch.superlink import PrivateFlower, free_port
from twins.base.errors import InputError

CONNECTION = "local-federation"
START_S = 60.0


class LocalFederation(PrivateFlower):
    """With `credentials`, a folder from deploy/make-credentials, it uses TLS and authentication."""

    def __init__(self, credentials: Path | None = None, host: str = "127.0.0.1") -> None:
        super().__init__()
        self._host = host
        # The processes share the cores, where torch's threads would mostly wait for each other.
        self.environment.setdefault("OMP_NUM_THREADS", "1")
        self._credentials, self._port = credentials, free_port()
        self.nodes: dict[str, subprocess.Popen[bytes]] = {}

    def start_superlink(self) -> None:
        connection: dict[str, Any] = {"address": f"{self._host}:{self._port}"}
        options = ["--insecure"]
        if keys := self._credentials:
            connection["root-certificates"] = str(keys / "ca.crt")
            options = [
                f"--ssl-ca-certfile={keys / 'ca.crt'}",
                f"--ssl-certfile={keys / 'superlink.crt'}",
                f"--ssl-keyfile={keys / 'superlink.key'}",
                "--enable-supernode-auth",
            ]
        else:
            connection["insecure"] = True
        table = {"superlink": {"default": CONNECTION, CONNECTION: connection}}
        (self.home / "config.toml").write_text(tomli_w.dumps(table), encoding="utf-8")
        options += ["--disable-runtime-dependency-installation", f"--port={self._port}"]
        superlink = self._start("superlink", "flower-superlink", f"--host={self._host}", *options)
        give_up_s = time.monotonic() + START_S
        while superlink.poll() is None and time.monotonic() < give_up_s:
            with suppress(OSError), socket.create_connection((self._host, self._port), 1):
                return
            time.sleep(0.2)
        raise InputError(f"the SuperLink did not start: {self.log_of('superlink')[-500:]}")

    def start_node(
        self,
        name: str,
        settings: Mapping[str, str | int | float],
        stock: bool = False,
        options: Sequence[str] = (),
        within: Sequence[str] = (),
    ) -> None:
        """Start a warm node, or Flower's own if `stock`. `within` is a command to run it under."""
        pairs = (f"{key}={json.dumps(value)}" for key, value in {"name": name, **settings}.items())
        joining = ["--insecure"]
        if keys := self._credentials:
            joining = [
                f"--root-certificates={keys / 'ca.crt'}",
                f"--auth-supernode-private-key={keys / 'nodes' / name}",
            ]
        joining += [f"--superlink={self._host}:{self._port}", "--node-config", " ".join(pairs)]
        command = ["dtfl", "node"]
        if stock or os.name != "posix":
            command = ["flower-supernode", "--host=127.0.0.1", f"--port={free_port()}"]
        self.nodes[name] = self._start(name, *within, *command, *joining, *options)

    def await_nodes(self) -> None:
        """Wait until every node has connected, which a warm one does after its imports."""
        give_up_s = time.monotonic() + START_S * len(self.nodes)
        for name, node in self.nodes.items():
            while "SuperNode ID" not in self.log_of(name):
                if node.poll() is not None or time.monotonic() > give_up_s:
                    raise InputError(f"{name} did not start: {self.log_of(name)[-500:]}")
                time.sleep(0.2)

    def kill_node(self, name: str) -> None:
        """End a node and its ClientApp at once, as a power cut would."""
        node = self.nodes.pop(name)
        for process in [
            psutil.Process(node.pid),
            *psutil.Process(node.pid).children(recursive=True),
        ]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()

    def log_of(self, name: str) -> str:
        return (self.home / f"{name}.log").read_text(encoding="utf-8", errors="replace")

    def _start(self, name: str, *command: str) -> subprocess.Popen[bytes]:
        with (self.home / f"{name}.log").open("ab") as log:
            return subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
