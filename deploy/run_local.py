"""Starts a SuperLink and some SuperNodes on loopback, runs the app on them, and stops it all."""

import argparse
import signal
import subprocess
import sys
from pathlib import Path

from dtfl_flower import InputError, load_config
from dtfl_flower.config.schema import parse_assignments
from dtfl_flower.launch.local_federation import CONNECTION, LocalFederation

DEPLOY = Path(__file__).resolve().parent


def run(arguments: argparse.Namespace) -> None:
    given = {"engine": "flower", "num-clients": arguments.nodes} | parse_assignments(arguments.set)
    values = load_config(arguments.config, given).model_dump()
    credentials = arguments.credentials and arguments.credentials.resolve()
    with LocalFederation(credentials) as federation:
        federation.start_superlink()
        if credentials:
            register = [DEPLOY / "register-nodes", credentials / "nodes", CONNECTION]
            subprocess.run(register, env=federation.environment, check=True)
        for number in range(arguments.nodes):
            share = {"partition-id": number, "num-partitions": arguments.nodes}
            federation.start_node(f"node-{number}", share, stock=number < arguments.stock)
        federation.await_nodes()
        log = federation.stream(DEPLOY.parent, values, connection=CONNECTION, echo=True)
        federation.require_success(log, CONNECTION)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, nargs="?", help="a TOML file of config keys")
    parser.add_argument("--nodes", type=int, default=3)
    parser.add_argument(
        "--stock",
        type=int,
        nargs="?",
        const=sys.maxsize,
        default=0,
        metavar="N",
        help="start Flower's own SuperNodes in place of warm ones: all, or the first N",
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--credentials", type=Path, help="use TLS and keys from make-credentials")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it also stops everything.
    try:
        run(parser.parse_args())
    except (InputError, subprocess.CalledProcessError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
