"""Turns off the usage reports of libraries, in the processes that this project starts."""

import os

OPT_OUTS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}


def opted_out_environment() -> dict[str, str]:
    """Return this process's environment with the opt-outs. A variable that the user set wins."""
    return {**OPT_OUTS, **os.environ}
