"""Few bits, and what it composes with, from single vectors up to the server's intake."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from strategies.aggregation.aggregator import Collector, Updates
from strategies.aggregation.intake import Intake
from strategies.aggregation.mean import MaskedMean
from strategies.channels.orders import Orders
from strategies.protocol.codecs import CODED_CHANGE, CODED_WEIGHTS, leaving_out
from strategies.protocol.few_bits import Coding
from strategies.protocol.wire import from_record
from strategies.settings import CompressionSettings, PruningSettings
from strategies.submodels.layout import ModelLayout, TensorLayout
from strategies.submodels.masks import Mask
from strategies.submodels.policy import SubModelPolicy
from twins.base.errors import InputError

F4, UNITS = np.dtype("f4"), np.arange(20)
LAYOUT = ModelLayout(
    {
        "hidden": TensorLayout((20, 50), F4, True, units={0: UNITS}),
        "bias": TensorLayout((20,), np.dtype("f2"), True, units={0: UNITS}),
        "variance": TensorLayout((20,), F4, False, units={0: UNITS}),
        "batches": TensorLayout((), np.dtype("i8"), False),
        "out": TensorLayout((7, 20), np.dtype("f8"), True, units={1: UNITS}),
        "again": TensorLayout((20, 50), F4, False, units={0: UNITS}, tied_to="hidden"),
        "gain": TensorLayout((), F4, True),
        "frozen": TensorLayout((500, 50), F4, False, frozen=True, sent=False),
    },
    group_sizes=(20,),
)
SEEDS, BITS = st.integers(0, 2**31 - 1), st.integers(1, 8)
VALUES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "heavy tails": lambda rng, n: rng.standard_cauchy(n),
    "constant": lambda rng, n: np.ones(n),
    "two spikes": lambda rng, n: np.bincount(rng.integers(n, size=2), [1, 0.3], n),
}


def filled(coding, values, count=1):
    vectors = coding.blank(count)
    vectors[:, : coding.length] = values
    return vectors


@settings(max_examples=3)
@pytest.mark.parametrize("kind", VALUES)
@given(SEEDS, st.sampled_from([1, 2, 6]), st.integers(200, 256))
def test_the_mean_of_many_decodings_is_the_vector(kind, seed, bits, length):
    """A bias would stay as the noise falls, here to a thirtieth of one decoding's."""
    values, errors = VALUES[kind](np.random.default_rng(seed), length), []
    for own in range(60):
        coding = Coding(length, bits, (seed + own) % 2**31)
        errors += [coding.round_trip(filled(coding, values, 16), range(16))[:, :length] - values]
    errors = np.concatenate(errors)
    noise = np.sqrt(np.square(errors).sum(1).mean() / len(errors))
    assert np.linalg.norm(errors.mean(0)) < 2.5 * noise


@pytest.mark.parametrize(
    ("bits", "share"), [(1, np.pi / 2 - 1), (2, 0.135), (4, 0.0117), (6, 1e-3)]
)
def test_the_error_is_what_theory_gives_for_normal_values(bits, share):
    """For one bit that is DRIVE's figure; for more, d / (1 - d) of the grid's distortion d."""
    coding, values = Coding(25_600, bits), np.random.default_rng(0).laplace(size=25_600)
    error = coding.round_trip(filled(coding, values), [0])[0] - values
    assert error @ error / (values @ values) == pytest.approx(share, rel=0.1)


@given(SEEDS, BITS, st.integers(0, 3000), st.integers(0, 2**32 - 1))
def test_bytes_decode_to_what_the_short_cut_gives(seed, bits, length, key):
    coding = Coding(length, bits, seed)
    vectors = filled(coding, np.random.default_rng(seed).normal(size=(3, length)), 3)
    payload = coding.encode(vectors[1:2], key)
    assert len(payload) == coding.size_bytes <= 4 + -(-length // 256) * (4 + 32 * bits)
    assert_array_equal(coding.decode(payload)[0], coding.round_trip(vectors, [5, key, 6])[1])


@given(st.integers(2200, 10**9))
def test_two_bits_are_14_to_16_times_fewer_and_six_nearly_five(length):
    assert 13.4 < 4 * length / Coding(length, 2).size_bytes < 16
    assert 4 * length / Coding(length, 6).size_bytes > 4.8
    assert length < 4000 or 4 * length / Coding(length, 2).size_bytes > 14


def model(seed, around=None, spread=1.0):
    rng = np.random.default_rng(seed)
    arrays = {
        name: np.asarray(spread * rng.normal(size=np.shape(own)) + own, LAYOUT.tensors[name].dtype)
        for name, own in (around or {n: np.zeros(t.shape) for n, t in LAYOUT.sent.items()}).items()
    }
    return LAYOUT.retied(arrays)


def cut(up=2, down=6, width=1.0, mode="structured", left_out=None, server_round=1):
    bits = CompressionSettings(up_bits=up, down_bits=down)
    policy = SubModelPolicy(LAYOUT, PruningSettings(mode=mode), 1, 0, compression=bits)
    models = policy.cut(server_round, model(0), np.arange(1), np.array([width]))
    return Orders.of(np.arange(1), models, 1.0, left_out=left_out).models[0]


def taken(sent, sub, aggregator=None):
    intake = Intake(LAYOUT, aggregator or Collector())
    faults = intake.take_upload(Updates.of_one(0, sent, 1, sub.mask), sub, False)
    return faults, intake.aggregator


def size_bytes(arrays):
    return sum(values.nbytes for values in arrays.values())


ANY_BITS = st.sampled_from([1, 2, 6, 8, 32])
CHOICES = (
    ANY_BITS,
    ANY_BITS,
    st.sampled_from([0.3, 1.0]),
    st.sampled_from(["structured", "after-training"]),
    st.none() | st.text("01", min_size=4, max_size=4),
)


@given(*CHOICES)
def test_the_price_is_the_bytes_that_are_sent(up, down, width, mode, left_out):
    sub = cut(up, down, width, mode, left_out)
    download, mask = from_record(sub.record), Orders.of(np.arange(1), sub, 1.0).instruction(0).mask
    assert sub.cost.download_bytes == size_bytes(download) + len(mask or "")
    assert not {"frozen", "again" if down < 32 else ""} & download.keys()
    sent = sub.upload(model(1, sub.received, 0.1), 0)
    if not (sub.codec.prunes and up == down == 32):  # It prices mixed types by their mean size.
        assert sub.cost.upload_bytes == size_bytes(sent)
    assert not taken(sent, sub)[0]


@given(*CHOICES)
def test_an_unchanged_model_comes_back_as_the_servers_own(up, down, width, mode, left_out):
    sub = cut(up, down, width, mode, left_out)
    shapes = {name: values.shape for name, values in sub.arrays.items()}
    received = sub.codec.decode_download(from_record(sub.record), shapes, LAYOUT.coded)
    for name, values in sub.received.items():
        assert_array_equal(received[name], values, strict=True)
    assert (received["hidden"] == sub.arrays["hidden"]).all() == (down == 32)
    _, mean = taken(sub.upload(received, 0), sub, MaskedMean(model(0)))
    for name, values in mean.result().arrays.items():
        assert_array_equal(values, model(0)[name], strict=True)


@given(*CHOICES[:3], CHOICES[4])
def test_a_simulation_decodes_what_a_server_would(up, down, width, left_out):
    sub = cut(up, down, width, left_out=left_out)
    trained = [model(seed, sub.received, 0.1) for seed in (1, 2)]
    stacked = {name: np.stack([each[name] for each in trained]) for name in sub.arrays}
    arrays, held = sub.codec.as_decoded(stacked, sub.received, sub.arrays, sub.weights, [4, 9])
    block = taken(sub.upload(trained[1], 9), sub)[1].updates[0]
    for found, expected in ((arrays, block.arrays), (held, block.held)):
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            assert_array_equal(found[name][1:], values, strict=True)
    for name in ("variance", "batches"):
        assert_array_equal(block.first[name], trained[1][name], strict=True)


@given(SEEDS, st.booleans())
def test_a_compressed_downloads_mask_lists_only_the_axes_that_are_cut(seed, compressed):
    mask = LAYOUT.mask(0.5, [np.random.default_rng(seed).permutation(20)])
    sent = mask.to_bytes(compressed)
    assert len(sent) == -(-(10 + 5 * 20 if compressed else 5 * 20 + 2 * 50 + 7 + 550) // 8)
    assert Mask.unpack(sent, LAYOUT.shapes).packed == mask.packed
    with pytest.raises(ValueError, match="another model"):
        Mask.unpack(sent[:-1], LAYOUT.shapes)


def test_each_round_and_device_has_a_rotation_of_its_own():
    first, second = (from_record(cut(server_round=n).record)[CODED_WEIGHTS] for n in (1, 2))
    assert (first != second).mean() > 0.9
    sub, mean = cut(down=32), MaskedMean(model(0))
    trained = model(1, sub.received, 0.1)
    for device in range(64):
        taken(sub.upload(trained, device), sub, mean)
    error = mean.result().arrays["hidden"] - trained["hidden"]
    assert error.std() == pytest.approx(0.1 * np.sqrt(0.135 / 64), rel=0.3)


@pytest.mark.parametrize("up", [32, 8])
def test_a_tensor_that_is_left_out_is_the_mean_of_the_others(up):
    mean = MaskedMean(start := model(0))
    for step, left_out in zip((1, 3), leaving_out([[1, 0, 0, 1], [0, 0, 0, 1]]), strict=True):
        sub = cut(up, 32, left_out=left_out)
        taken(sub.upload({name: values + step for name, values in start.items()}, step), sub, mean)
    result = mean.result().arrays
    for name, moved in {"hidden": 3, "again": 3, "out": 2, "gain": 0}.items():
        assert_allclose(result[name] - start[name], moved, atol=0.15 if moved else 0)


@pytest.mark.parametrize("told", [{"left_out": "01"}, {"left_out": "01x0"}, {"up_bits": 4}])
def test_a_plan_that_cannot_be_followed_is_refused(told):
    with pytest.raises(InputError, match=next(iter(told))):
        Orders.of(np.arange(1), cut(), 1.0, **told)


def with_scale(scale):
    def spoil(sent):
        sent[CODED_CHANGE][4:8] = np.array([scale], "<f4").view(np.uint8)

    return spoil


def with_payload(change):
    return lambda sent: sent.update({CODED_CHANGE: change(sent[CODED_CHANGE])})


SPOILT = {
    "short": with_payload(lambda payload: payload[:-1]),
    "long": with_payload(lambda payload: np.tile(payload, 2)),
    "signed": with_payload(lambda payload: payload.view(np.int8)),
    "floats": with_payload(lambda payload: payload.astype(F4)),
    "a matrix": with_payload(lambda payload: payload[None]),
    "a scalar": with_payload(lambda payload: payload[0, ...]),
    **{f"scale {scale}": with_scale(scale) for scale in (np.nan, np.inf, -1.0, 1e9, 3e38)},
    "no payload": lambda sent: sent.pop(CODED_CHANGE),
    "no buffer": lambda sent: sent.pop("variance"),
    "NaN in a buffer": lambda sent: sent.update(variance=np.full(20, np.nan)),
    "weights as well": lambda sent: sent.update(hidden=model(0)["hidden"]),
    "no codec": lambda sent: (sent.clear(), sent.update(model(1))),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["structured", "after-training"])
@pytest.mark.parametrize("fault", SPOILT)
def test_a_malformed_upload_is_rejected(fault, mode):
    sub = cut(width=1.0 if mode == "structured" else 0.5, mode=mode)
    SPOILT[fault](sent := sub.upload(model(1, sub.received, 0.1), 0))
    faults, kept = taken(sent, sub)
    assert (list(faults), kept.updates) == ([0], {})


@pytest.mark.filterwarnings("error")
@given(SEEDS, ANY_BITS)
def test_random_bytes_are_rejected_or_give_bounded_weights(seed, up):
    sub = cut(up)
    sent = sub.upload(sub.received, 0)
    sent[CODED_CHANGE] = np.random.default_rng(seed).integers(
        256, size=len(sent[CODED_CHANGE]), dtype="u1"
    )
    faults, kept = taken(sent, sub)
    assert faults or np.abs(kept.updates[0].first["hidden"]).max() < 1e6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_training_that_diverges_is_rejected_with_or_without_bytes(value):
    sub = cut()
    trained = model(1, sub.received, 0.1)
    trained["hidden"][3, 3] = value
    block = Updates.of_one(0, trained, 1)
    arrays, _ = sub.codec.as_decoded(block.arrays, sub.received, sub.arrays, sub.weights, [0])
    short_cut = Intake(LAYOUT, Collector()).take(Updates(block.devices, arrays, block.weights))
    for faults in (short_cut, taken(sub.upload(trained, 0), sub)[0]):
        assert "lower learning-rate" in faults[0]
