"""Runs a Flower app through `flwr run`, on a private SuperLink that is stopped afterwards."""

import json
import os
import re
import shutil
import socket
import subprocess
import sysconfig
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil
import tomli_w

from dtfl_flower.config.opt_outs import opted_out_environment
from twins.base.errors import InputError


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def stop_flower(home: Path) -> None:
    """Stop what was started. Flower detaches it, so it is known only by its `FLWR_HOME`."""
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        # Look again before the kill: a process may have started another as it was stopped.
        started = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("FLWR_HOME") == str(home)
        ]
        for process in started:
            with suppress(psutil.NoSuchProcess):
                stop(process)
        psutil.wait_procs(started, timeout=5)


class PrivateFlower:
    """A Flower home of its own, so that the user's SuperLink and connections are left alone."""

    def __init__(self, home: Path | None = None) -> None:
        self.home = home or Path(tempfile.mkdtemp(prefix="dtfl-"))
        self.home.mkdir(mode=0o700, exist_ok=home is None)
        self.environment = {
            **opted_out_environment(),
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
            "FLWR_HOME": str(self.home),
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        stop_flower(self.home)
        shutil.rmtree(self.home, ignore_errors=True)

    def flwr(self, *arguments: str, echo: bool = False) -> str:
        """Run the `flwr` command and return all that it printed; with `echo`, also show it."""
        with subprocess.Popen(
            ["flwr", *arguments],
            env=self.environment | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            lines = []
            try:
                for line in process.stdout or ():
                    lines.append(line)
                    if echo:
                        print(line, end="", flush=True)
            except BaseException:
                process.kill()
                raise
        return "".join(lines)

    def require_success(self, log: str, *connection: str) -> None:
        """Ask the SuperLink how the run in `log` ended, since `flwr run` exits with 0 anyway."""
        started = re.search(r"started run (\d+)", log)
        if started is None:
            raise InputError(f"flwr run did not start: {log.strip()[-500:]}")
        listing = self.flwr("ls", *connection, "--run-id", started[1], "--format", "json")
        (run,) = json.loads(listing[listing.index("{") :])["runs"]
        if run["status"] != "finished:completed":
            raise InputError(f"flwr run ended as {run['status']}: {run['status-details']}")

    def run(
        self, app: Path, values: Mapping[str, Any], supernodes: int = 0, connection: str = ""
    ) -> str:
        """Run `app` to its end, in simulation unless a `connection` is named. Return its log."""
        log = self.stream(app, values, supernodes, connection)
        self.require_success(log, *([connection] if connection else []))
        return log

    def stream(
        self,
        app: Path,
        values: Mapping[str, Any],
        supernodes: int = 0,
        connection: str = "",
        cores: int = 0,
        echo: bool = False,
    ) -> str:
        """Return the log of `app`, however it ends. Ray takes `cores`, or all of them if 0."""
        with tempfile.NamedTemporaryFile(suffix=".toml", dir=self.home, delete=False) as file:
            tomli_w.dump(values, file)
        target = [connection] if connection else []
        options = ["--stream", "--run-config", file.name]
        if supernodes:
            federation = f"num-supernodes={supernodes} client-resources-num-cpus=1"
            federation += f" init-args-num-cpus={cores}" if cores else ""
            options += ["--federation-config", federation]
        return self.flwr("run", str(app), *target, *options, echo=echo)
