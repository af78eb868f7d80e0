import numpy as np
import pytest
from bench import MLP_MEGABITS, Bench, flat, recorded, timed_fleet

import dtfl_flower as dtfl

SQUARE = {
    "strategy": "hierarchical",
    "fleet": "square",
    "num-clients": 8,
    "samples-per-client": 20,
    "square.least-cycles": 25e4,
    "square.most-cycles": 75e4,
    "model-mbit": 1.0,
    "hardware.band-mhz": 6.4,
    "hardware.compute-w": 1.5625,
    "hardware.transfer-w": 0.1,
    "hardware.receive-share": 0.0,
    "hierarchy.edges": 2,
    "hierarchy.edge-rounds": 2,
}


@pytest.mark.parametrize("name", ["hierarchical", "game", "dacm", "hierfavg"])
def test_one_edge_and_one_edge_round_is_flowers_fedavg(name):
    same = {"fleet": "ideal", "num-clients": 6, "partition": "dirichlet", "deadline-s": 1e4}
    tiers = {"hierarchy.edges": 1, "hierarchy.edge-rounds": 1, "hierarchy.budget-j": 1e3}
    ours = Bench({**same, **tiers, "strategy": name, "hierarchy.rho": 1.0}).run(2)[-1]
    theirs = Bench({**same, "strategy": "FedAvg", "batch-size": 2000, "local-epochs": 5}).run(2)[-1]
    assert len(ours.state.finished) == 6
    np.testing.assert_allclose(flat(ours.arrays), flat(theirs.arrays), atol=1e-6)


def test_edges_and_cloud_weigh_by_samples():
    values = {"strategy": "hierfavg", "fleet": "ideal", "num-clients": 5, "partition": "dirichlet"}
    bench = Bench({**values, "hierarchy.edges": 2, "hierarchy.edge-rounds": 3, "deadline-s": 99})
    clients = bench.experiment.clients

    def mean(models, weights):
        means = {k: np.average([t[k] for t in models], 0, weights) for k in models[0]}
        return {name: values.astype("f4") for name, values in means.items()}

    sizes, edge_models = clients.partition.sizes, []
    for members in ([0, 2, 4], [1, 3]):
        model = bench.start
        for _ in range(3):
            updates = [bench.trained(d, model, local_steps=5, full_batch=True) for d in members]
            model = mean(updates, sizes[members])
        edge_models.append(model)
    expected = mean(edge_models, [sizes[::2].sum(), sizes[1::2].sum()])
    np.testing.assert_allclose(flat(bench.run(1)[0].arrays), flat(expected), atol=1e-5)


def test_latency_is_the_slowest_edges_own_timeline(tmp_path):
    """Edge 0 holds the devices of 1 s and 3 s, and broadcasts at the worse rate."""
    values = {"strategy": "hierfavg", "hierarchy.edges": 2, "hierarchy.edge-rounds": 3}
    run = recorded(tmp_path, {**timed_fleet(tmp_path, [1, 2, 3]), **values, "num-server-rounds": 1})
    rows = run.clients.groupby("device")
    np.testing.assert_allclose(rows.duration_s.mean(), [3 + 1, 2 + 2, 3 + 3], rtol=1e-3)
    np.testing.assert_allclose(rows.started_s.apply(np.ptp), [12, 8, 12], rtol=1e-3)
    expected_s = 0.05 + MLP_MEGABITS / 100 + 3 * 6
    assert run.hierarchy.latency_s.tolist() == pytest.approx([expected_s] * 3, rel=1e-3)
    assert run.hierarchy.edge.tolist() == [0, 1, 0]


def test_frequency_sets_time_and_energy_by_the_papers_formulas(tmp_path):
    exact = {"square.most-cycles": 25e4, "num-clients": 1, "hierarchy.edges": 1, "strategy": "game"}
    run = recorded(
        tmp_path, {**SQUARE, **exact, "hierarchy.budget-j": 0.01, "num-server-rounds": 2}
    )
    row, cycles = run.clients.iloc[-1], 5 * 20 * 25e4
    frequency_hz = run.hierarchy.frequency_ghz.iloc[-1] * 1e9
    transfer_s = (row.duration_s - cycles / frequency_hz) / 2  # Alone, it has the whole band.
    assert frequency_hz < 2.4e9
    assert row.energy_j == pytest.approx(cycles * 1e-28 * frequency_hz**2 + 0.1 * transfer_s, 1e-3)
    assert row.bytes_up == 125_000


def test_queues_follow_the_records_and_hold_the_budget(tmp_path):
    values = {**SQUARE, "hierarchy.budget-j": 0.012, "num-server-rounds": 15, "hierarchy.v": 1e-4}
    rows = recorded(tmp_path, values).hierarchy
    energy_j, queue_j = (
        rows.pivot(index="round", columns="device", values=v) for v in ("energy_j", "queue_j")
    )
    expected = np.maximum(queue_j.shift(fill_value=0) + energy_j - 2 * 0.012, 0)
    np.testing.assert_allclose(queue_j, expected, atol=1e-9)
    assert queue_j.max().max() > 0
    assert (energy_j.mean() <= 1.1 * 2 * 0.012).all()
    assert rows.edge.notna().mean() > 0.5


def test_a_budget_below_every_upload_is_refused(tmp_path):
    with pytest.raises(dtfl.InputError, match=r"hierarchy\.budget-j = 1e-05 is below every device"):
        recorded(tmp_path, {**SQUARE, "hierarchy.budget-j": 1e-5})


def test_a_device_that_leaves_costs_its_edge_one_deadline(tmp_path):
    fleet = timed_fleet(tmp_path, [1, 1, 1], leaves_s={2: 6})
    values = {"strategy": "hierfavg", "hierarchy.edges": 2, "hierarchy.edge-rounds": 3}
    run = recorded(tmp_path, {**fleet, **values, "deadline-s": 9, "num-server-rounds": 1})
    assert run.clients.groupby("device").outcome.agg(list).tolist() == [
        ["completed"] * 3,
        ["completed"] * 3,
        ["offline"],
    ]
    assert run.hierarchy.latency_s[0] == pytest.approx(9 + 2 + 2 + 0.05, rel=1e-3)


def test_guidance_prunes_the_slow_and_spares_the_hopeless(tmp_path):
    values = {"strategy": "hierfavg", "hierarchy.edges": 1, "hierarchy.guidance": True}
    fleet = timed_fleet(tmp_path, [1, 1, 1, 3, 100])
    settings = {"deadline-s": 5, "twin.exploration": 0.0, "num-server-rounds": 1}
    rows = recorded(tmp_path, {**fleet, **values, **settings}).clients
    ratios = rows.groupby("device").pruning_ratio.mean()
    assert ratios.index.tolist() == ["d00", "d01", "d02", "d03"]
    assert ratios.d00 == 0 < ratios.d03
    assert set(rows.outcome) == {"completed"}
