"""The stopping rule, on a real node's clock."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from strategies.protocol.contract import Instruction
from twins.work import should_stop


def stopping_rule(config: Mapping[str, Any]) -> Callable[[int], bool]:
    """Start the clock. The result, given the steps done so far, says whether to upload now."""
    asked, started_s = Instruction.from_scalars(config), time.monotonic()

    def stop(steps: int) -> bool:
        if not (asked.time_budget_s and steps):
            return False
        told = asked.lead_s or 0, asked.upload_s or 0, asked.time_budget_s
        return bool(should_stop(time.monotonic() - started_s, steps, *told))

    return stop
