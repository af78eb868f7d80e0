"""One device's rows of a fleet file, from values that were each measured over some time."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from twins.state import SENSORS
from twins.work import free_share

READINGS = [name for name in SENSORS if name != "link_mbps"]
DECIMALS = 4
"""Of the rows' times."""
INSTANT_S = 0.001


def _steps(*spans: tuple[ArrayLike, ArrayLike, ArrayLike]) -> pd.Series:
    """Take starts, ends and values. Return the values by the time from which each holds: over its
    own span, and over the nearer half of the gaps beside it."""
    start_s, end_s, values = (
        np.concatenate([np.asarray(c, float) for c in each]) for each in zip(*spans, strict=True)
    )
    order = np.argsort(start_s, kind="stable")
    order = order[np.isfinite(values[order])]
    start_s, end_s = start_s[order], end_s[order]
    from_s = np.minimum((np.maximum.accumulate(end_s)[:-1] + start_s[1:]) / 2, start_s[1:])
    return pd.Series(values[order], np.append(0.0, from_s)[: len(order)])


def _online(exchanges: pd.DataFrame, heard_s: pd.Series, first_round_s: float) -> pd.Series:
    """A device is away until it is first heard, and from an error or a lost message until its
    next sign of life. So is one that was never there."""
    answered = exchanges[exchanges.outcome == "answered"]
    life_s = np.sort(np.append(answered.sent_s, heard_s))
    errors, lost = (exchanges[exchanges.outcome == each] for each in ("error", "expired"))
    # The round waited for work that was lost, so until its expiry the link counts as slow.
    away_s = [*errors.ended_s, *lost.ended_s.where(lost.kind == "train", lost.sent_s)]
    begins = len(life_s) > 0 and life_s[0] <= first_round_s
    changes = [(0.0, float(begins)), *((t, 0.0) for t in away_s), *((t, 1.0) for t in life_s)]
    time_s, online = np.array(sorted(changes, key=lambda change: change[0])).T
    changed = np.diff(online, prepend=-1) != 0
    return pd.Series(online[changed], time_s[changed])


def rows_of(
    exchanges: pd.DataFrame,
    phases: pd.DataFrame,
    slowed: pd.DataFrame,
    scored: pd.DataFrame,
    readings: pd.DataFrame,
    usual: pd.Series,
    span_s: tuple[float, float],
) -> pd.DataFrame:
    """`usual` fills in for what was never measured. `span_s` is from round 1 to the run's end."""
    down_from_s = phases.sent_s + phases.latency_s / 2
    down_to_s, up_to_s = down_from_s + phases.down_s, phases.ended_s - phases.latency_s / 2
    up_from_s, missed = up_to_s - phases.up_s, (slowed.sent_s, slowed.ended_s)
    up_mbps = phases.bytes_up * 8e-6 / phases.up_s
    columns = {
        "online": _online(exchanges, readings.time_s, span_s[0]),
        "latency_s": _steps((phases.sent_s, phases.sent_s, phases.latency_s)),
        "downlink_mbps": _steps(
            (down_from_s, down_to_s, phases.bytes_down * 8e-6 / phases.down_s),
            (*missed, slowed.downlink_mbps),
            (scored.sent_s, scored.ended_s, scored.downlink_mbps),
        ),
        "link_mbps": _steps(
            (up_from_s, up_to_s, up_mbps / phases.bandwidth_share),
            (*missed, slowed.link_mbps / slowed.bandwidth_share),
        ),
        "gflops": _steps((down_to_s, up_from_s, phases.gflop / phases.compute_s)),
        **{name: _steps((readings.time_s, readings.time_s, readings[name])) for name in READINGS},
    }
    for name, steps in columns.items():
        steps.index = pd.Index(np.round(steps.index.to_numpy(float).clip(0), DECIMALS))
        columns[name] = steps[~steps.index.duplicated(keep="last")]
    table = pd.DataFrame(columns).sort_index()
    # A file starts again after its last row, so that row marks the end of the run.
    table = table.reindex(table.index.union([round(span_s[1], DECIMALS)])).ffill()
    table = table.fillna(usual.to_dict())
    table["gflops"] /= free_share(table.cpu_load.to_numpy(float))
    return table.astype({"online": int}).rename_axis("time_s").reset_index()


def with_first_delays(
    rows: pd.DataFrame, exchanges: pd.DataFrame, start_s: float, loading_s: float
) -> pd.DataFrame:
    """Give a node's introduction and its first invitation the delays that they had, since twins
    learn from those. Each holds for an instant, so that a trace that starts again omits them."""
    table = rows.set_index("time_s")
    edges_s = np.round([0, INSTANT_S, max(start_s - INSTANT_S, 0), start_s + INSTANT_S], DECIMALS)
    table = table.reindex(table.index.union(pd.Index(np.unique(edges_s))), method="ffill")
    first = exchanges.query("kind == 'query' and outcome == 'answered' and ended_s <= @start_s")
    if len(first):
        table.loc[table.index < edges_s[1], "latency_s"] = first.took_s.iloc[-1]
    table.loc[(table.index >= edges_s[2]) & (table.index < edges_s[3]), "latency_s"] += loading_s
    return table.rename_axis("time_s").reset_index()
