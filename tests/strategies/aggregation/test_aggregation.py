"""Sub-models and their aggregation, through a strategy whose plan is fixed."""

from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from strategies.aggregation.aggregator import Updates
from strategies.aggregation.intake import Intake
from strategies.aggregation.mean import MaskedMean
from strategies.faces.faces import Faces
from strategies.planning.plan import Planner, RoundPlan
from strategies.protocol.codecs import Codec, Weights
from strategies.protocol.contract import (
    ARRAYS,
    CONFIG,
    METRICS,
    REPORT,
    Report,
    Update,
)
from strategies.protocol.flower_internals import allow_messages_outside_a_run
from strategies.protocol.largest_weights import KEPT_WEIGHTS
from strategies.protocol.wire import from_record, to_record
from strategies.settings import PruningSettings
from strategies.submodels.layout import ModelLayout, TensorLayout
from strategies.submodels.policy import SubModelPolicy

F4, UNITS = np.dtype("f4"), np.arange(4)
LAYOUT = ModelLayout(
    {
        "hidden": TensorLayout((4, 1), F4, True, units={0: UNITS}),
        "out": TensorLayout((1, 4), F4, True, units={1: UNITS}),
        "batches": TensorLayout((), np.dtype("i8"), False),
    },
    group_sizes=(4,),
)
FLEET = SimpleNamespace(now_s=lambda: 0.0, node_id=lambda device: device + 2)


def model(hidden, out, batches=0):
    return {
        "hidden": np.array(hidden, F4)[:, None],
        "out": np.array(out, F4)[None],
        "batches": np.array(batches),
    }


# Squared weights by unit are 2, 16, 9 and 13, so the order by magnitude is 1, 3, 2, 0.
START = model([1, 4, 0, 2], [1, 0, 3, -3], 7)


class Round(Planner):
    def __init__(self, *widths, server_round=1, **pruning):
        allow_messages_outside_a_run()
        self.widths, settings = np.array(widths, float), {"units": "magnitude", **pruning}
        policy = SubModelPolicy(LAYOUT, PruningSettings(**settings), batch_size=1, seed=0)
        self.strategy = Faces(self, policy)
        self.strategy.channel = lambda grid: FLEET
        self.sent = self.strategy.configure_train(
            server_round, to_record(START), ConfigRecord(), None
        )

    def plan(self, server_round, fleet):
        return RoundPlan(np.arange(len(self.widths)), 10.0, self.widths)

    def replies(self, contents):
        return [Message(c, reply_to=m) for c, m in zip(contents, self.sent, strict=False)]

    def close(self, *contents, order=None):
        replies = self.replies(contents)
        arrays, _ = self.strategy.aggregate_train(
            1, [replies[i] for i in order or range(len(replies))]
        )
        return arrays and from_record(arrays)


def keep_largest(arrays, names, ratio):
    return Codec(ratio).encode(arrays, arrays, Weights(dict.fromkeys(names, F4)), 0)


def content(arrays, examples=1):
    return Update(to_record(arrays), examples, Report()).to_content()


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert_allclose(found[name], values, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("units", "server_round", "hidden"),
    [("magnitude", 1, [4, 2]), ("prefix", 3, [1, 4]), ("rolling", 1, [1, 4])],
)
def test_which_units_a_sub_model_keeps(units, server_round, hidden):
    (message,) = Round(0.5, units=units, server_round=server_round).sent
    assert from_record(message.content[ARRAYS])["hidden"].ravel().tolist() == hidden


@pytest.mark.parametrize("units", ["rolling", "random"])
def test_moving_masks_reach_every_unit_and_repeat_for_a_round(units):
    def masks():
        rounds = [Round(0.25, units=units, server_round=number) for number in range(1, 25)]
        return [each.sent[0].content[CONFIG]["mask"] for each in rounds]

    assert len(set(masks())) == 4
    assert masks() == masks()


def test_structured_updates_by_hand():
    # The first device holds units 1 and 3, and the second 1, 2 and 3. Nobody holds unit 0.
    result = Round(0.5, 0.75).close(
        content(model([10, 20], [1, 1], 10), examples=1),
        content(model([2, 6, 4], [5, 6, 9], 15), examples=3),
    )
    hidden = [1, (10 + 3 * 2) / 4, 6, (20 + 3 * 4) / 4]
    out = [1, (1 + 3 * 5) / 4, 6, (1 + 3 * 9) / 4]
    assert_same(result, model(hidden, out, 14))  # (10 + 3 x 15) / 4 = 13.75 batches.


def test_updates_pruned_after_training_by_hand():
    this_round = Round(0.5, 0.5, mode="after-training")  # Each keeps 0.5 squared: 2 weights of 8.
    assert [message.content[CONFIG]["pruning-ratio"] for message in this_round.sent] == [0.75] * 2
    assert_same(from_record(this_round.sent[0].content[ARRAYS]), START)
    first = keep_largest(model([8, 1, 1, 1], [1, -6, 1, 1], 10), ["hidden", "out"], 0.75)
    second = keep_largest(model([4, 1, 9, 1], [1, 1, 1, 1], 14), ["hidden", "out"], 0.75)
    result = this_round.close(content(first, examples=1), content(second, examples=3))
    assert_same(result, model([(8 + 3 * 4) / 4, 4, 9, 2], [1, -6, 3, -3], 13))


@given(st.integers(0, 10**6), st.lists(st.integers(1, 1000), min_size=1, max_size=5))
def test_without_pruning_it_is_flowers_fedavg(seed, counts):
    rng, this_round = np.random.default_rng(seed), Round(*[1] * len(counts))
    contents = [content(model(*rng.normal(size=(2, 4)), 5), count) for count in counts]
    theirs, _ = FedAvg().aggregate_train(1, this_round.replies(contents))
    for name, values in this_round.close(*contents).items():
        assert_allclose(values, theirs[name].numpy(), atol=1e-6)


def test_the_order_of_replies_changes_no_bit():
    rng = np.random.default_rng(0)
    contents = [
        content(model(*rng.normal(size=(2, n))), rng.integers(1, 99).item()) for n in (4, 2, 4, 4)
    ]
    results = [Round(1, 0.5, 1, 1).close(*contents, order=o) for o in permutations(range(4))]
    assert len({r["hidden"].tobytes() + r["out"].tobytes() for r in results}) == 1


def test_a_device_without_examples_has_no_say():
    assert Round(1).close(content(model([9] * 4, [9] * 4), examples=0)) is None
    result = Round(1, 0.25).close(content(model([9] * 4, [9] * 4), 0), content(model([5], [6], 7)))
    assert_same(result, model([1, 5, 0, 2], [1, 6, 3, -3], 7))


GOOD = model([5, 5], [6, 6], 8)


def changed(**records):
    return RecordDict({**content(GOOD), **records})


def counting(examples):
    return changed(**{METRICS: MetricRecord({"num-examples": examples})})


BAD_REPLIES = {
    "whole model": lambda: content(START),
    "transposed": lambda: content({**GOOD, "out": GOOD["out"].T}),
    "broadcastable": lambda: content({**GOOD, "out": np.ones((1, 1), F4)}),
    "missing tensor": lambda: content({"hidden": GOOD["hidden"]}),
    "extra tensor": lambda: content({**GOOD, "more": np.ones(1)}),
    "NaN": lambda: content(model([1, 1], [1, np.nan])),
    "infinity": lambda: content(model([1, 1], [-np.inf, 1])),
    "would overflow": lambda: content(model([3e38, 1], [1, 1]), examples=100),
    "text": lambda: content({**GOOD, "out": np.array([["a", "b"]])}),
    "junk bytes": lambda: changed(
        **{
            ARRAYS: ArrayRecord(
                {name: Array("float32", (2,), "numpy.ndarray", b"junk") for name in GOOD}
            )
        }
    ),
    "no records": RecordDict,
    "arrays of the wrong type": lambda: changed(**{ARRAYS: ConfigRecord()}),
    "no count": lambda: changed(**{METRICS: MetricRecord()}),
    "negative count": lambda: counting(-1),
    "NaN count": lambda: counting(np.nan),
    "huge count": lambda: counting(10**18),
    "list as count": lambda: counting([1, 2]),
    "NaN loss": lambda: changed(**{REPORT: ConfigRecord({"loss": np.nan})}),
    "text as time": lambda: changed(**{REPORT: ConfigRecord({"compute-s": "fast"})}),
}


@pytest.mark.parametrize("fault", BAD_REPLIES)
def test_a_bad_reply_is_rejected_and_the_rest_count(fault):
    this_round = Round(0.5, 0.5)
    result = this_round.close(BAD_REPLIES[fault](), content(GOOD))
    assert_same(result, model([1, 5, 0, 5], [1, 6, 3, 6], 8))
    state = this_round.strategy.state
    assert (list(state.rejected), list(state.finished)) == ([0], [1])


PRUNED = keep_largest(START, ["hidden", "out"], 0.75)


@pytest.mark.parametrize(
    "arrays",
    [
        START,
        {**PRUNED, KEPT_WEIGHTS: np.array([255], "u1")},
        {**PRUNED, KEPT_WEIGHTS: np.zeros(2, "u1")},
        {**PRUNED, KEPT_WEIGHTS: PRUNED[KEPT_WEIGHTS].astype(F4)},
        {**PRUNED, "hidden": PRUNED["hidden"] * np.nan},
        {name: values for name, values in PRUNED.items() if name != "out"},
    ],
)
def test_a_bad_pruned_reply_leaves_the_model_alone(arrays):
    this_round = Round(0.5, mode="after-training")
    assert this_round.close(content(arrays)) is None
    assert list(this_round.strategy.state.rejected) == [0]


@given(st.integers(0, 10**6), st.integers(0, 8))
def test_pruning_keeps_the_largest_weights_across_tensors(seed, dropped):
    weights = np.random.default_rng(seed).normal(size=8).astype(F4)
    pruned = keep_largest(model(weights[:4], weights[4:]), ["hidden", "out"], dropped / 8)
    kept = np.abs(weights).argsort().argsort() >= dropped
    assert_array_equal(np.concatenate([pruned["hidden"], pruned["out"]]), weights[kept])
    assert_array_equal(np.unpackbits(pruned[KEPT_WEIGHTS]), kept)


@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(0, 6))
def test_blocks_and_merged_parts_give_the_mean_of_each_weights_holders(seed, count, split):
    rng, whole = np.random.default_rng(seed), MaskedMean(START, ["batches"])
    part, sums, totals = whole.part(), np.zeros(4), np.zeros(4)
    for number in range(count):
        mask, size = LAYOUT.mask(rng.choice([0.25, 0.75]), [rng.permutation(4)]), rng.integers(1, 4)
        arrays = {name: rng.normal(size=(size, *shape)) for name, shape in mask.shapes.items()}
        arrays["batches"], weights = np.full(size, 7), rng.uniform(1, 9, size)
        (part if number < split else whole).add(Updates(np.arange(size), arrays, weights, mask))
        sums[mask.kept["out"][1]] += weights @ arrays["out"][:, 0]
        totals[mask.kept["out"][1]] += weights.sum()
    whole.merge(part)
    mean = whole.result().arrays
    expected = np.divide(sums, totals, out=START["out"][0].astype(float), where=totals > 0)
    assert_allclose(mean["out"][0], expected, atol=1e-5)
    assert mean["batches"] is START["batches"]


def test_one_bad_device_in_a_block_is_left_out_alone():
    arrays = {name: np.stack([values] * 3) for name, values in model([1] * 4, [1] * 4).items()}
    arrays["out"][1:, 0, 0] = np.nan, 4
    intake = Intake(LAYOUT, MaskedMean(START))
    assert list(intake.take(Updates(np.arange(5, 8), arrays, np.ones(3)))) == [6]
    assert intake.aggregator.result().arrays["out"].tolist() == [[2.5, 1, 1, 1]]
