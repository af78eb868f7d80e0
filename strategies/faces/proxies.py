"""The clients of Flower's older `Server`, as a fleet."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from flwr.common import GetPropertiesIns, Scalar
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy

from strategies.channels.directory import NodeDirectory
from strategies.protocol.contract import UnusableReplyError
from strategies.settings import NodeSettings
from twins.base.arrays import Ints


def node_of(proxy: ClientProxy) -> int:
    """A client's id is its node's number on a SuperLink, but any text under `start_server`."""
    return int(proxy.cid) if proxy.cid.isdecimal() else int.from_bytes(proxy.cid.encode())


class ProxyFleet(NodeDirectory):
    """The clients of Flower's own `Server`, polled through `get_properties`."""

    def __init__(self, client_manager: ClientManager) -> None:
        super().__init__()
        self.client_manager = client_manager
        self._wait_s = NodeSettings().wait_s
        client_manager.wait_for(1, int(self._wait_s))

    def available(self) -> Ints:
        with ThreadPoolExecutor(32) as pool:
            answers = list(pool.map(self._ask, self.client_manager.all().values()))
        heard = []
        for node_id, properties, round_trip_s in filter(None, answers):
            with suppress(UnusableReplyError):
                self.hear(node_id, properties, round_trip_s)
                heard.append(node_id)
        return self.devices_of(heard)

    def _ask(self, proxy: ClientProxy) -> tuple[int, dict[str, Scalar], float] | None:
        asked_s = self.now_s()
        try:
            answer = proxy.get_properties(GetPropertiesIns({}), self._wait_s, 0)
        except Exception:  # Whatever the transport raises, the client is not available.
            return None
        return node_of(proxy), answer.properties, self.now_s() - asked_s
