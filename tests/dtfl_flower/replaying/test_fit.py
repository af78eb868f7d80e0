"""Records made on a known fleet give that fleet back."""

import numpy as np
import pandas as pd
import pytest
from shaped import Shape, ShapedNodes, steady

from dtfl_flower import InputError, Run
from dtfl_flower.replaying.fit import fit_fleet

COLUMNS = ["latency_s", "downlink_mbps", "link_mbps"]
STEP_GFLOP = 3 * 2 * (64 * 64 + 64 * 10) * 32 / 1e9
"""Of the default model on a whole batch of digits."""


@pytest.fixture
def played(tmp_path, monkeypatch):
    def play(shapes, rounds, server_s=0.0, **keys):
        return ShapedNodes(tmp_path, monkeypatch, shapes, server_s).run(rounds, **keys)

    return play


def at(fitted, device, time_s):
    return fitted.table.query("device == @device and time_s <= @time_s").iloc[-1]


def test_a_steady_fleet_comes_back_whatever_its_clocks_say(played):
    shapes = {
        "zeta": steady(0.4, 0.1, latency_s=0.5, step_s=0.05, ahead_s=-200, loading_s=6),
        "alpha": steady(0.1, 0.3, latency_s=0.2, step_s=0.01, ahead_s=4, loading_s=6),
    }
    fitted = fit_fleet(played(shapes, 4, server_s=0.3, **{"samples-per-client": 320}))
    assert fitted.examples == {"zeta": 320, "alpha": 320}
    assert list(fitted.examples) == list(fitted.table.device.unique()) == ["zeta", "alpha"]
    for name, shape in shapes.items():
        rows = fitted.table[fitted.table.device == name]
        truth = [shape.latency_s, shape.down_mbps(0), shape.up_mbps(0), STEP_GFLOP / shape.step_s]
        loading = rows.latency_s > 1
        assert rows.latency_s[loading].tolist() == pytest.approx([shape.latency_s + 6], abs=0.05)
        assert at(fitted, name, fitted.server.start_s).latency_s > 6
        assert np.allclose(rows[~loading][[*COLUMNS, "gflops"]], truth, rtol=0.07, atol=0)
        assert rows.online.all()
    assert fitted.server.round_s == pytest.approx(0.3, abs=0.01)
    assert fitted.server.start_s == pytest.approx(0.5, abs=0.05)
    assert not fitted.notes


def test_rates_change_when_they_did(played):
    shape = Shape(lambda t: 0.6 if t < 20 else 0.2, lambda t: 0.1 if t < 10 else 0.4)
    fitted = fit_fleet(played({"a": shape}, 18))
    for time_s in (5, 15, 25):
        truth = [0.4, shape.down_mbps(time_s), shape.up_mbps(time_s)]
        assert at(fitted, "a", time_s)[COLUMNS].tolist() == pytest.approx(truth, rel=0.07)


def test_a_device_that_only_scores_shows_its_downlink(played):
    shapes = {name: Shape(lambda t: 0.1 if t < 12 else 0.5, lambda t: 1) for name in "ab"}
    run = played(shapes, 8, strategy="power-of-choice", **{"cohort-size": 1})
    run.exchanges.loc[run.exchanges.device == "b", "bytes_up"] = 0  # Its updates are not seen.
    fitted = fit_fleet(run)
    rates = [at(fitted, "b", time_s).downlink_mbps for time_s in (6, 17)]
    assert rates == pytest.approx([0.1, 0.5], rel=0.07)


def test_missed_deadlines_slow_the_link_whether_or_not_a_reply_came(played):
    def up_mbps(time_s):
        return 0.5 if time_s < 4 or time_s > 45 else 0.03 if time_s < 17 else 0.002

    run = played({"a": steady(1, 0.2), "b": Shape(lambda t: 1, up_mbps)}, 40, **{"deadline-s": 2.0})
    fitted, lost = fit_fleet(run), run.exchanges.query("outcome == 'expired'").iloc[0]
    assert at(fitted, "b", 10).link_mbps == pytest.approx(0.03, rel=0.1)
    during = at(fitted, "b", lost.sent_s + 8)
    needed_s = lost.bytes_down * 8e-6 * (1 / during.link_mbps + 1 / during.downlink_mbps)
    assert during.online and needed_s > lost.ended_s - lost.sent_s
    assert any("never answered" in note for note in fitted.notes)


def test_a_node_that_leaves_is_offline_until_it_answers_again(played):
    shapes = {"a": steady(1, 0.2), "b": steady(1, 1, away_s=(5, 40))}
    fitted = fit_fleet(played(shapes, 50, **{"deadline-s": 2.0}))
    assert [at(fitted, "b", time_s).online for time_s in (3, 30, 60)] == [1, 0, 1]
    assert at(fitted, "b", 60).link_mbps == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize(("error_after_s", "online"), [(0.4, [0, 0]), (45, [1, 0])])
def test_a_node_is_waited_for_if_its_error_was_long_in_coming(played, error_after_s, online):
    run = played({"a": steady(1, 1), "b": steady(1, 1, away_s=(0.1, 999))}, 2)
    lost = (run.exchanges.device == "b") & (run.exchanges.kind == "train")
    run.exchanges.loc[lost, ["outcome", "ended_s"]] = "error", 0.41 + error_after_s
    fitted = fit_fleet(run)
    assert [at(fitted, "b", time_s).online for time_s in (0.5, 50)] == online


def test_a_share_of_the_band_is_not_taken_for_the_links_rate(played):
    fitted = fit_fleet(played({"a": steady(1, 0.1), "b": steady(1, 0.1)}, 2, uplink="shared"))
    assert at(fitted, "a", 1).link_mbps == pytest.approx(0.2, rel=0.05)


def test_a_clock_that_jumps_leaves_one_rate_and_says_so(played):
    run = played({"a": steady(0.3, 0.1)}, 3)
    run.exchanges.loc[run.exchanges.sent_s > 3, "replied_s"] += 3600
    fitted = fit_fleet(run)
    assert at(fitted, "a", 5)[COLUMNS].tolist() == pytest.approx([0.4, 0.15, 0.15], rel=0.05)
    assert "both have one rate" in fitted.notes[0]


def test_the_records_of_the_first_release_give_the_time_outside_computing(played):
    shapes = {
        "node-0": steady(0.3, 0.1),
        "node-1": Shape(lambda t: 1, lambda t: 1 if t < 3 else 0.03),
    }
    run = played(shapes, 8, **{"deadline-s": 3.0})
    (run.folder / "exchanges.csv").unlink()
    older = run.telemetry.drop(columns=["partition_id", "num_partitions"])
    older.to_csv(run.folder / "telemetry.csv", index=False)
    fitted, megabits = fit_fleet(Run(run.folder)), run.clients.bytes_down[0] * 8e-6
    for name, truth_s in (("node-0", megabits / 0.3 + megabits / 0.1), ("node-1", megabits * 34.3)):
        row = at(fitted, name, 8)
        fitted_s = row.latency_s + megabits / row.link_mbps + megabits / row.downlink_mbps
        assert fitted_s == pytest.approx(0.4 + truth_s, rel=0.1)
    assert not any("partition" in note for note in fitted.notes)


def test_a_partition_that_no_node_held_is_never_online(tmp_path, monkeypatch):
    nodes = ShapedNodes(tmp_path, monkeypatch, {name: steady(1, 1) for name in "abc"})
    del nodes.configs["b"]
    online = fit_fleet(nodes.run(2)).table.groupby("device", sort=False).online.max()
    assert list(online.items()) == [("a", 1), ("(partition 1)", 0), ("c", 1)]


def test_a_damaged_table_is_refused_by_row_and_column(played):
    path = played({"a": steady(1, 1)}, 1).folder / "exchanges.csv"
    table = pd.read_csv(path)
    table.assign(sent_s=["0", "soon", *table.sent_s[2:]]).to_csv(path, index=False)
    with pytest.raises(InputError, match=r"exchanges\.csv, row 3, column sent_s: 'soon'"):
        fit_fleet(Run(path.parent))
    table.drop(columns="kind").to_csv(path, index=False)
    with pytest.raises(InputError, match="the column kind is missing"):
        fit_fleet(Run(path.parent))
