"""A share hook that limits all that an interface sends, with Linux's token bucket filter.

Node config:  share-hook="rate_limit:apply"
Environment:  DTFL_INTERFACE=wlan0 DTFL_UPLINK_MBPS=20   (the rate of the whole shared uplink)

It needs CAP_NET_ADMIN. The limit stays until the next round replaces it, because Flower uploads
the reply after the ClientApp has ended. `tc qdisc del dev wlan0 root` lifts it.
"""

import os
import subprocess

LEAST_KBIT = 64  # Leaves room for the SuperNode's heartbeats.


def apply(share: float) -> None:
    kbit = max(LEAST_KBIT, round(share * float(os.environ["DTFL_UPLINK_MBPS"]) * 1000))
    bucket = ["tbf", "rate", f"{kbit}kbit", "burst", "16kb", "latency", "200ms"]
    interface = os.environ["DTFL_INTERFACE"]
    subprocess.run(["tc", "qdisc", "replace", "dev", interface, "root", *bucket], check=True)
