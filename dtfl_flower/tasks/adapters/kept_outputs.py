"""What frozen layers put out for each example, kept in bounded memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from weakref import WeakKeyDictionary

import psutil
from torch import Tensor, UntypedStorage

MOST_BYTES = 2 * 2**30
MOST_OF_FREE_MEMORY = 0.125


class KeptOutputs:
    """When it is full, the depth that was used longest ago makes room. Within one depth nothing
    does, since a pass through too many examples would then never find one."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes, self.size_bytes = most_bytes, 0
        self._depths: OrderedDict[int, dict[bytes, Tensor]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, depth: int, example: bytes, compute: Callable[[], Tensor]) -> Tensor:
        with self._lock:
            found = self._shelf(depth).get(example)
        if found is None:
            found = compute()
            with self._lock:
                self._keep(depth, example, found)
        return found

    def _shelf(self, depth: int) -> dict[bytes, Tensor]:
        shelf = self._depths.setdefault(depth, {})
        self._depths.move_to_end(depth)
        return shelf

    def _keep(self, depth: int, example: bytes, output: Tensor) -> None:
        shelf = self._shelf(depth)
        for other in self._depths.values():
            while other and other is not shelf and not self._fits(output):
                self.size_bytes -= other.popitem()[1].nbytes
        if self._fits(output) and example not in shelf:
            shelf[example] = output
            self.size_bytes += output.nbytes

    def _fits(self, output: Tensor) -> bool:
        return self.size_bytes + output.nbytes <= self._most_bytes


_by_weights: WeakKeyDictionary[UntypedStorage, KeptOutputs] = WeakKeyDictionary()


def kept_for(frozen: Tensor) -> KeptOutputs:
    """The copies of a model that share this weight share their outputs, for as long as it lives."""
    if (storage := frozen.untyped_storage()) not in _by_weights:
        free_bytes = psutil.virtual_memory().available
        _by_weights[storage] = KeptOutputs(min(MOST_BYTES, MOST_OF_FREE_MEMORY * free_bytes))
    return _by_weights[storage]
