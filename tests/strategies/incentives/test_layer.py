import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, precision_score, recall_score

from strategies.aggregation.aggregator import Collector, Updates
from strategies.channels.orders import Reply
from strategies.incentives.agreement import agreement
from strategies.incentives.layer import Incentives
from strategies.incentives.payment import ebflim
from strategies.incentives.quality import Judge, indicators
from strategies.incentives.settings import IncentiveSettings
from strategies.planning.plan import RoundPlan, RoundState
from strategies.protocol.contract import Report
from strategies.submodels.masks import Mask

LABELS = np.arange(12) % 3
NOTHING = {"logits": np.zeros((12, 3), "f4")}
"""The toy model's one tensor is its own output on the validation examples."""


def model_with(mistakes):
    answers = np.where(np.arange(12) < mistakes, (LABELS + 1) % 3, LABELS)
    return {"logits": np.eye(3, dtype="f4")[answers]}


def layer(**settings):
    chosen = IncentiveSettings(**{"scheme": "ebflim", **settings})
    return Incentives(Judge(lambda arrays: arrays["logits"], LABELS, chosen), None)


def play(incentives, mistakes, costs, reports, order=None):
    state = RoundState(RoundPlan(np.arange(len(costs)), 60.0), 0.0)
    screening = incentives.aggregator(Collector(), NOTHING, state)
    for device in order or range(len(costs)):
        state.finished[device] = Reply(
            device, 10, Report(cost=reports[device]), elapsed_s=costs[device]
        )
        screening.add(Updates.of_one(device, model_with(mistakes[device]), 10.0))
    screening.result()
    return incentives.settle()


costs = st.floats(0.1, 100)
crowds = st.lists(st.tuples(st.integers(0, 6), costs, st.floats(0.5, 3)), min_size=0, max_size=6)
audits, schemes = (
    st.sampled_from(s) for s in (["twin", "quality"], ["ebflim", "equal", "marginal"])
)


def own_payment(others, cost, report, history=1.0, **settings):
    incentives = layer(**settings)
    mistakes, true, factors = zip((0, cost, 1.0), *others, strict=True)
    reports = [c * f for c, f in zip(true, factors, strict=True)]
    play(incentives, mistakes, true, [history * cost, *reports[1:]])
    return play(incentives, mistakes, true, [report, *reports[1:]])[0].payment


@given(crowds, costs, st.floats(0, 4), st.floats(0, 4), st.floats(1, 3), audits, schemes)
def test_payment_never_rises_with_the_report(others, cost, first, second, history, audit, scheme):
    low, high = (
        own_payment(others, cost, factor * cost, history, audit=audit, scheme=scheme)
        for factor in sorted([first, second])
    )
    assert high <= low


@given(crowds, costs, st.floats(0, 1.5), st.floats(1.5, 50), st.floats(1, 3))
def test_with_an_exact_audit_the_truth_pays_best(others, cost, small, large, history):
    truth = own_payment(others, cost, cost, history)
    assert own_payment(others, cost, small * cost, history) <= truth
    assert own_payment(others, cost, large * cost, history) < truth


@given(crowds.filter(bool), st.floats(1e-3, 1e9), audits, schemes, st.randoms())
def test_payments_fit_the_budget_in_any_order_of_replies(crowd, budget, audit, scheme, random):
    mistakes, true, factors = zip(*crowd, strict=True)
    reports = [c * f for c, f in zip(true, factors, strict=True)]
    order = random.sample(range(len(crowd)), len(crowd))
    settings = {"budget": budget, "audit": audit, "scheme": scheme}
    ledger = play(layer(**settings), mistakes, true, reports)
    assert ledger == play(layer(**settings), mistakes, true, reports, order)
    assert min(each.payment for each in ledger) >= 0
    assert sum(float(f"{each.payment:.10g}") for each in ledger) <= budget


def test_what_is_cut_from_inflaters_goes_to_the_honest():
    paid = ebflim(np.array([1, 0.5, 1]), np.array([1, 1, 0.25]), np.array([1, 1, 0], bool), 100)
    np.testing.assert_allclose(paid, [40 + 20, 20 + 10, 10])


def test_reputation_is_smoothed_over_rounds():
    incentives = layer(tolerance=0.0, smoothing=0.4)
    found = [play(incentives, [0], [1.0], [report])[0].reputation for report in (2.0, 1.0, 1.0)]
    assert found == pytest.approx([1 / 8, 9 / 16, 9 / 16 * 0.6 + 0.4])


def test_the_papers_audit_takes_cost_to_equal_quality():
    """A slow, honest device is flagged by it, and not by the clock."""
    arguments = [0, 0, 0], [2.0, 2.0, 9.0], [2.0, 2.0, 9.0]
    by_quality, by_clock = (play(layer(audit=a), *arguments) for a in ("quality", "twin"))
    assert [(each.audited_cost, each.flagged) for each in by_quality] == [(2, False)] * 2 + [
        (2, True)
    ]
    assert not any(each.flagged for each in by_clock)


def test_indicators_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels, predicted = rng.choice([0, 1, 2, 4], 60), rng.choice([0, 1, 3, 4, 5], 60)
    macro = {"average": "macro", "labels": [0, 1, 2, 4], "zero_division": 0}
    expected = [
        accuracy_score(labels, predicted),
        precision_score(labels, predicted, **macro),
        recall_score(labels, predicted, **macro),
    ]
    np.testing.assert_allclose(indicators(predicted, labels), expected)


def test_the_threshold_is_relative_and_repeat_offenders_can_be_expelled():
    incentives = layer(scheme="equal", expel_after=2)
    for expelled in (set(), {3}):
        ledger = play(incentives, [6, 6, 6, 9], [1.0] * 4, [1.0] * 4)
        assert [each.quality for each in ledger] == pytest.approx([1, 1, 1, 0.5])
        assert [each.payment for each in ledger] == pytest.approx([100 / 3] * 3 + [0])
        assert incentives.barred() == expelled


def test_marginal_shares_follow_leave_one_out():
    ledger = play(layer(scheme="marginal", threshold=0.0), [0, 0, 12], [1.0] * 3, [1.0] * 3)
    assert [each.payment for each in ledger] == pytest.approx([50, 50, 0])


def test_a_pruned_update_is_judged_merged_into_the_global_model():
    current, judge = model_with(6), layer()._judge
    rows = np.arange(12) < 3
    mask = Mask({"logits": (rows, np.ones(3, bool))})
    pruned = Updates.of_one(0, mask.slice(model_with(0)), 1, mask)
    marks = judge.examine(current, {0: pruned, 1: Updates.of_one(0, model_with(0), 1)})
    quality = judge.quality(np.array(list(marks.values())))
    assert quality == pytest.approx([0.75, 1])


def test_agreement_sees_labels_and_ignores_skew():
    """Worked by hand: raising class 0 by 1 on its own third is 2/3 over a deviation of root 2/3."""
    nothing, skew = np.zeros((12, 3)), np.array([5.0, 0, 0])
    right, wrong = (np.outer(np.equal(LABELS, each), [1, 0, 0]) for each in (0, 1))
    for offset in (0, skew):
        assert agreement(nothing, right + offset, LABELS) == pytest.approx(2**0.5)
        assert agreement(nothing, wrong + offset, LABELS) == pytest.approx(-(0.5**0.5))
    assert np.isnan(agreement(nothing, right, LABELS.clip(1))), "class 0 cannot be judged"


def accepted_beside_four_good_updates(logits):
    updates = dict.fromkeys(range(4), Updates.of_one(0, model_with(0), 1))
    judge = layer()._judge
    marks = judge.examine(NOTHING, {**updates, 4: Updates.of_one(0, {"logits": logits}, 1)})
    *good, accepted = judge.passes(np.array(list(marks.values())))
    assert all(good)
    return accepted


def test_a_poor_quality_fails_only_with_wrong_labels_or_a_wild_step():
    right, wrong, skew = model_with(0)["logits"], model_with(12)["logits"], np.float32([2, 0, 0])
    assert accepted_beside_four_good_updates(right + skew)
    assert accepted_beside_four_good_updates((right + skew) / 100)
    assert not accepted_beside_four_good_updates(wrong + skew)
    assert not accepted_beside_four_good_updates((right + skew) * 100)
    assert not accepted_beside_four_good_updates(right * 1e-6)
