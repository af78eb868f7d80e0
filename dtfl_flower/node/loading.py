"""Lets a warm node load before its first round, so that no twin takes the wait for a slow link."""

import itertools
import os
from collections.abc import Callable
from contextlib import suppress

WARM_VARIABLE = "DTFL_WARM_NODE"
"""Set in a process that lasts for a whole run."""
LOADING_ANSWERS = 2
_queries = itertools.count()


def loading(prepare: Callable[[], object] = lambda: None) -> dict[str, bool]:
    """Return what to add to the answer to a query. The server asks again while it is `loading`.

    The first answer has waited for the app's imports. Only the second query is given the time that
    `prepare` may need.
    """
    if not os.environ.get(WARM_VARIABLE) or (asked := next(_queries)) >= LOADING_ANSWERS:
        return {}
    if asked:
        with suppress(Exception):  # Its first training says what is wrong.
            prepare()
    return {"loading": True}
