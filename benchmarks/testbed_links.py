"""A network namespace for each node, behind a link whose two directions `tc` shapes (Linux)."""

import ipaddress
import os
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import psutil

from dtfl_flower import InputError

SERVER = "10.77.0.1"
FIRST_LINK = ipaddress.IPv4Address("10.78.0.0")
PACKET_BYTES = 1514
QUEUE_S = 0.1
LEAST_MBPS = 0.001


def require_isolation() -> None:
    """The testbed adds interfaces and addresses, which must not touch a real network."""
    if missing := [tool for tool in ("ip", "tc", "unshare", "nsenter") if not shutil.which(tool)]:
        raise InputError(f"the testbed needs {', '.join(missing)} (iproute2 and util-linux)")
    others = [name for name, link in psutil.net_if_stats().items() if link.isup and name != "lo"]
    if others or os.geteuid():
        raise InputError("run the testbed as root with loopback alone, as under scripts/isolated")


def queue_for(mbps: float) -> str:
    if mbps < LEAST_MBPS:
        return "pfifo limit 0"
    bytes_per_s = mbps * 1e6 / 8
    # A larger burst would let small messages through for free.
    burst = max(2 * PACKET_BYTES, round(bytes_per_s * 0.005))
    limit = burst + max(10 * PACKET_BYTES, round(bytes_per_s * QUEUE_S))
    return f"tbf rate {round(mbps * 1e6)}bit burst {burst} limit {limit}"


class _Shaper:
    """One `tc` for a whole run, since starting one for each change would load the cores."""

    def __init__(self, *within: str) -> None:
        command = [*within, "tc", "-batch", "-"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, bufsize=1)
        self._queues: dict[str, str] = {}

    def shape(self, interface: str, mbps: float) -> None:
        if self.process.poll() is not None:
            raise InputError("tc has failed; the kernel needs veth, tbf and pfifo")
        if self._queues.get(interface) != (queue := queue_for(mbps)):
            self._queues[interface] = queue
            print(f"qdisc replace dev {interface} root {queue}", file=self.process.stdin)


class Links:
    """Each namespace lasts as long as the `tc` inside it, and the nodes started there."""

    def __init__(self, count: int) -> None:
        self._count, self._uplinks = count, list[_Shaper]()

    def __enter__(self) -> Self:
        require_isolation()
        with ExitStack() as stack:
            _ip([], f"address replace {SERVER}/32 dev lo")
            stack.callback(_ip, [], f"address del {SERVER}/32 dev lo")
            self._downlinks = _Shaper()
            stack.enter_context(self._downlinks.process)
            for node in range(self._count):
                self._uplinks.append(shaper := _Shaper("unshare", "--net"))
                stack.enter_context(shaper.process)
                self._wire(node, shaper.process)
                stack.callback(_ip, [], f"link del node{node}")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def within(self, node: int) -> list[str]:
        """Return the command that runs another in a node's namespace."""
        return ["nsenter", f"--net=/proc/{self._uplinks[node].process.pid}/ns/net"]

    def shape(self, node: int, up_mbps: float, down_mbps: float) -> None:
        """A rate of 0 drops every packet, as when a device is out of reach."""
        self._uplinks[node].shape("uplink", up_mbps)
        self._downlinks.shape(f"node{node}", down_mbps)

    def _wire(self, node: int, holder: subprocess.Popen[str]) -> None:
        ours = Path("/proc/self/ns/net").readlink()
        while holder.poll() is None and Path(f"/proc/{holder.pid}/ns/net").readlink() == ours:
            time.sleep(0.01)
        near, far = FIRST_LINK + 4 * node + 1, FIRST_LINK + 4 * node + 2
        _ip(
            [],
            f"link add node{node} type veth peer name uplink netns {holder.pid}",
            f"address add {near}/30 dev node{node}",
            f"link set node{node} up",
        )
        _ip(
            self.within(node),
            "link set lo up",
            f"address add {far}/30 dev uplink",
            "link set uplink up",
            f"route add {SERVER} via {near}",
        )


def _ip(within: list[str], *commands: str) -> None:
    batch = "\n".join(commands) + "\n"
    done = subprocess.run(
        [*within, "ip", "-batch", "-"], input=batch, text=True, capture_output=True
    )
    if done.returncode:
        raise InputError(f"ip failed: {done.stderr.strip()}")
