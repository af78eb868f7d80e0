"""Nodes that cannot shrink, limit their steps or stop early: the twins, the clock and the nodes."""

from dataclasses import replace

import numpy as np
import pytest
from bench import UNCOMPRESSED, Bench, flat
from flwr.app import ConfigRecord, Context, Message, RecordDict
from toys import telemetry_of

import dtfl_flower as dtfl
from dtfl_flower.client_app import app
from strategies.channels.directory import NodeDirectory
from strategies.channels.orders import Reply
from strategies.planning.plan import RoundPlan, RoundState
from strategies.protocol.contract import Introduction, Report, UnusableReplyError
from strategies.protocol.wire import to_record
from strategies.submodels.padding import Outline, Padding
from twins.base.snapshot import capture, restore
from twins.forecast import outlook_of
from twins.store import TwinStore

# The 64-64-10 network and its half: 6 FLOPs for each multiply-add, and 4 bytes for each weight.
WHOLE_FLOPS, HALF_FLOPS, HALF_BYTES = 6 * 64 * 74, 6 * 32 * 74, 4 * 2410
LACKS = ("cannot-shrink", "cannot-limit-steps", "cannot-stop-early")


def estimator_of(*abilities, samples=100.0, bits=UNCOMPRESSED):
    experiment = dtfl.Experiment(
        dtfl.load_config({"local-epochs": 2, "fleet": "real", "start-width": 1.0, **bits})
    )
    estimator = experiment.estimator(experiment.policy(dtfl.PruningSettings()))
    for device, able in enumerate(abilities):
        telemetry = telemetry_of(device, [5.0], samples, link_mbps=8.0)
        estimator.twins.observe(replace(telemetry, abilities=np.array([able], bool)))
    return estimator, outlook_of(estimator.twins, np.arange(len(abilities)), 5.0)


def test_a_forecast_is_of_what_each_node_would_really_do():
    estimator, outlook = estimator_of([1, 1, 1], [0, 1, 1], [1, 0, 1], [1, 1, 0])
    work = estimator.forecast(outlook, 0, 3, 1.0, 9.0, stop_in_time=True).work[:, 0]
    flops = [HALF_FLOPS, WHOLE_FLOPS, HALF_FLOPS, HALF_FLOPS]
    assert work.flops_per_sample.tolist() == flops
    assert work.memory_bytes[1] > 3 * 4 * 4810 > 3 * HALF_BYTES
    assert work.memory_bytes[1] > work.memory_bytes[0]
    assert work.upload_bytes.tolist() == [HALF_BYTES] * 4
    assert work.steps.tolist() == [3, 3, 2 * 4, 3]
    assert work.budget_s.tolist() == [9, 9, 9, np.inf]


def test_a_forecast_prices_compression_and_its_work():
    estimator, outlook = estimator_of([1, 1, 1], bits={})
    forecast = estimator.forecast(outlook, -1, 3, 1.0, 9.0)
    assert forecast.download_s.item() == pytest.approx((4 + 19 * (4 + 192)) / 1e6)
    assert forecast.upload_s.item() == pytest.approx((4 + 19 * (4 + 64)) / 1e6)
    assert forecast.work.flops(3).item() == 3 * 32 * WHOLE_FLOPS + 2 * 200 * 4810


def test_speed_is_learnt_from_the_examples_that_a_node_turns_out_to_hold():
    estimator, outlook = estimator_of([0, 0, 0], samples=np.nan)
    compute_s = 2 * 20_000 * WHOLE_FLOPS / 0.5e9  # Just the speed that its twin assumes.
    state = RoundState(RoundPlan(np.array([0]), 60.0), 0.0)
    state.finished[0] = Reply(0, 20_000, Report(compute_s=compute_s), elapsed_s=compute_s + 0.02)
    estimator.calibrate(estimator.forecast(outlook, 0, 3, 1.0, 60.0), state)
    outlook = outlook_of(estimator.twins, np.array([0]), 9.0)
    assert estimator.forecast(outlook, 0, 3, 1.0, 60.0).compute_s.item() == pytest.approx(compute_s)


def test_twins_saved_without_abilities_have_them_all():
    arrays, restored = {}, TwinStore(8)
    saved = capture(estimator_of([0, 1, 0])[0].twins, arrays)
    restore(restored, saved, arrays)
    assert list(restored[0].abilities.values()) == [False, True, False]
    columns = saved["object"]["columns"]["dict"]
    columns[:] = [pair for pair in columns if pair[0] != "abilities"]
    restore(restored, saved, arrays)
    assert all(restored[0].abilities.values())


def test_a_declaration_is_checked_and_lasts_until_another_comes():
    directory = NodeDirectory()
    for said, shrinks in (
        ({"can-shrink": False}, False),
        ({}, False),
        ({"can-shrink": True}, True),
    ):
        directory.hear(7, said)
        assert directory.poll(np.array([0]), 1).abilities.tolist() == [[shrinks, True, True]]
    with pytest.raises(UnusableReplyError, match="not true or false"):
        Introduction.from_scalars({"can-shrink": "no"})


SMALL = {"strategy": "fedavg", "num-clients": 4, "samples-per-client": 96, "fleet": "ideal"}


def half_model(bench, **config):
    mask = bench.experiment.policy(dtfl.PruningSettings()).layout.mask(0.5)
    arrays = to_record(mask.slice(bench.start))
    config = ConfigRecord({"mask": mask.packed, "local-steps": 2, **config})
    return Message(RecordDict({"arrays": arrays, "config": config}), 2, "train")


def simulated_reply(lack=None, **config):
    bench = Bench(SMALL | ({f"participants.{lack}": 1.0} if lack else {}))
    (reply,) = bench.grid.send_and_receive([half_model(bench, **config)])
    return reply.content, bench.channel.take_settlements()[0]


def test_a_simulated_device_that_cannot_shrink_learns_the_same_at_the_whole_cost():
    (able, _), (unable, settled) = simulated_reply(), simulated_reply("cannot-shrink")
    np.testing.assert_allclose(flat(unable["arrays"]), flat(able["arrays"]), atol=1e-6)
    ratio = unable["report"]["compute-s"] / able["report"]["compute-s"]
    assert ratio == pytest.approx(WHOLE_FLOPS / HALF_FLOPS, rel=1e-3)
    assert settled.bytes_up == HALF_BYTES


@pytest.mark.parametrize(
    ("lack", "budget_s", "steps"),
    [(None, 1e-9, 1), ("cannot-stop-early", 1e-9, 2), ("cannot-limit-steps", 1e3, 3)],
)
def test_simulated_and_real_nodes_take_the_steps_that_they_can(lack, budget_s, steps):
    content, settled = simulated_reply(lack, **{"time-budget-s": budget_s})
    assert (content["report"]["local-steps"], settled.local_steps) == (steps, steps)

    node = {"partition-id": 0, "num-partitions": 4, "can-shrink": False}
    node |= {lack.replace("cannot", "can"): False} if lack else {}
    message = half_model(Bench(SMALL), **{"time-budget-s": budget_s})
    real = app(message, Context(1, 2, node, RecordDict(), SMALL)).content
    assert (real["report"]["local-steps"], real["report"]["can-shrink"]) == (steps, False)
    np.testing.assert_allclose(flat(real["arrays"]), flat(content["arrays"]), atol=1e-6)


def test_the_twin_planner_asks_each_device_for_what_it_then_does():
    bench = Bench({"num-clients": 12} | {f"participants.{lack}": 0.5 for lack in LACKS})
    events, sizes = bench.run(4), bench.experiment.clients.partition.sizes
    unable = np.flatnonzero(~bench.channel.participants.abilities.any(1))
    assert len(unable) == 6
    steps = [
        (asked, event.state.finished[device].report.local_steps, -(-sizes[device] // 32))
        for event in events
        for device, asked in zip(event.state.plan.devices, event.state.plan.steps, strict=True)
        if device in unable and device in event.state.finished
    ]
    assert steps
    assert all(asked == done == epoch for asked, done, epoch in steps)


def test_padding_leaves_extra_arrays_alone():
    layout = Bench({}).strategy.layout
    padding = Padding(Outline.of(layout), mask := layout.mask(0.5), 0.0)
    shapes = mask.shapes | {"extra": (3,)}
    sent = {name: np.full(shape, n + 1.0) for n, (name, shape) in enumerate(shapes.items())}
    whole = padding.expand(sent)
    assert (flat(whole).size, flat(whole).sum()) == (4810 + 3, flat(sent).sum())
    assert (flat(padding.cut(whole)) == flat(sent)).all()
