"""The rows of a hierarchy's own tables."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dtfl_flower.records.rows import ClientRow, EdgeRow, HierarchyRow
from simulation.fleets.edges import Edges
from strategies.hierarchy.problem import DETACHED
from strategies.rounds.loop import RoundEnded


def edge_rows(edges: Edges) -> list[EdgeRow]:
    return [EdgeRow(edge, site.real, site.imag) for edge, site in enumerate(edges.sites_m.tolist())]


def hierarchy_rows(
    event: RoundEnded,
    clients: Sequence[ClientRow],
    name_of: Callable[[int], str],
    edges: Edges | None,
) -> Iterator[HierarchyRow]:
    if (tiers := event.state.tiers) is None:
        return
    started_s, places_m = event.state.started_s, np.full(len(tiers.devices), np.nan * (1 + 1j))
    if edges:
        places_m = edges.terrain.position_m(tiers.devices, np.array([started_s]))
    known_j: Counter[str] = Counter()
    for client in clients:
        if client.energy_j is not None:
            known_j.update({client.device: client.energy_j})
    for row, device in enumerate(tiers.devices.tolist()):
        name, edge = name_of(device), int(tiers.edges[row])
        yield HierarchyRow(
            event.server_round,
            name,
            None if edge == DETACHED else edge,
            float(tiers.frequency_ghz[row]),
            float(tiers.importance[row]),
            float(tiers.queue_j[row]),
            known_j.get(name, float(tiers.spent_j[row])),
            tiers.budget_j,
            event.clock_s - started_s,
            float(places_m[row].real),
            float(places_m[row].imag),
        )
