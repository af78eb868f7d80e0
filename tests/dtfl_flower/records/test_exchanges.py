"""A real run times every message, also those that no round waited for."""

import pytest
from nodes import InProcessNodes


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    nodes = InProcessNodes(tmp_path, monkeypatch)
    for name, part in (("=quick", 1), ("slow", 0)):
        nodes.add(name, **{"partition-id": part, "num-partitions": 2})
    nodes.delays_s = {"=quick": 1, "slow": 1}
    return nodes


def test_late_and_lost_replies_are_timed(nodes):
    nodes.script = {
        1: lambda: nodes.delays_s.update(slow=7),
        5: lambda: nodes.delays_s.update(slow=99),
    }
    run = nodes.run(20, **{"deadline-s": 3.0})
    slow = run.exchanges.query("device == 'slow' and kind == 'train'")
    assert set(run.clients.query("device == 'slow'").outcome) == {"late"}
    assert list(slow.outcome.unique()) == ["answered", "expired"]
    took_s = (slow.ended_s - slow.sent_s).tolist()
    assert (took_s[0], took_s[-1]) == pytest.approx((7, 18), abs=0.4)
    assert slow.bytes_up.iloc[0] == slow.bytes_down.iloc[0] == run.clients.bytes_down.iloc[0]
    assert slow.gflop.iloc[0] > 0
    held = run.telemetry.groupby("device").partition_id.first()
    assert held.to_dict() == {"=quick": 1, "slow": 0}


def test_rehearsals_follow_the_last_round_and_carry_next_to_nothing(nodes):
    run = nodes.run(2)
    rehearsals = run.exchanges.query("kind == 'rehearsal' and outcome == 'answered'")
    assert rehearsals.device.value_counts().to_dict() == {"=quick": 3, "slow": 3}
    assert rehearsals.sent_s.min() >= run.summary["clock_s"] - 1e-6
    assert rehearsals.bytes_up.between(1, 1000).all()
