"""`dtfl node`: a SuperNode that stays warm."""

import logging
import os
from collections.abc import Sequence

from strategies.protocol import flower_supernode as flower
from twins.base.errors import InputError


def serve(arguments: Sequence[str]) -> None:
    options = flower.read_options(arguments)
    if os.name != "posix":
        raise InputError("dtfl node needs Linux or macOS; use flower-supernode here")
    from dtfl_flower.node.warm.node import WarmNode
    from dtfl_flower.node.warm.worker import warm_up

    flower.start_services(options)
    try:
        # Before connecting, so that no message waits for the imports.
        warm_up()
        with flower.connect(options) as link:
            logging.getLogger("dtfl").info("SuperNode ID: %d", link.node_id)
            WarmNode(link, options).serve()
    finally:
        flower.stop_services()
