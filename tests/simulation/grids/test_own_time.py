"""The time that no exchange accounts for: the start, the server's work, and stragglers."""

import pytest

import dtfl_flower as dtfl

PLAIN = {"strategy": "fedavg", "uplink": "independent", "num-server-rounds": 4}


@pytest.fixture
def run(tmp_path):
    """An exchange takes `quick` 1 s and `slow` 5 s."""
    fleet = tmp_path / "fleet.csv"
    fleet.write_text(
        "device,time_s,link_mbps,gflops,latency_s\nquick,0,1e5,1e6,1\nslow,0,1e5,1e6,5\n"
    )

    def simulate(name, **keys):
        values = {**PLAIN, "fleet": str(fleet), **keys}
        return dtfl.run(values, out=tmp_path / name, quiet=True, report=False)

    return simulate


def test_the_start_is_charged_once_and_the_server_every_round(run):
    clock_s = run("a", **{"start-s": 10, "server-s": 0.5}).rounds.clock_s
    assert clock_s.tolist() == pytest.approx([15.5, 21, 26.5, 32], abs=1e-3)


def test_the_first_queries_pass_during_the_start(run):
    first = run("a", strategy="oort", **{"start-s": 10, "num-server-rounds": 1}).clients
    assert first.started_s.tolist() == [10, 10]


def test_twins_learn_the_delay_that_the_first_query_met(run, tmp_path):
    def first_deadline_s(delay_s):
        rows = f"a,0,1e5,{delay_s}\na,1,1e5,1\na,999,1e5,1\n"
        (tmp_path / "fleet.csv").write_text(f"device,time_s,link_mbps,latency_s\n{rows}")
        keys = {"start-s": 10, "num-server-rounds": 1, "predictor.rule": True}
        return run(str(delay_s), strategy="twin", **keys).rounds.deadline_s[0]

    assert first_deadline_s(1) < 8 < first_deadline_s(8)


def test_a_busy_straggler_is_left_out_until_its_work_ends_also_across_a_resume(run):
    keys = {"deadline-s": 2.5, "num-server-rounds": 2}
    assert run("free", **keys).rounds.selected.tolist() == [2, 2]
    folder = run("busy", **keys, **{"busy-stragglers": True}).folder
    longer = {"num-server-rounds": 5}
    rounds = dtfl.run(None, longer, out=folder, resume=True, quiet=True, report=False).rounds
    assert rounds.selected.tolist() == [2, 1, 1, 1, 2]
    assert rounds.clock_s.tolist() == pytest.approx([2.5, 3.5, 4.5, 5.5, 8], abs=1e-3)


def test_a_run_waits_while_all_are_straggling(run, tmp_path):
    with pytest.raises(dtfl.InputError, match="no usable update"):
        run("a", **{"deadline-s": 0.25, "busy-stragglers": True})
    assert dtfl.Run(tmp_path / "a").clients.started_s.tolist() == pytest.approx(
        [0, 0, 1, 2, 3], abs=1e-3
    )
