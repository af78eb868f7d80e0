import io

import numpy as np
import pytest
from flwr.app import Array
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from strategies.protocol.contract import Instruction
from strategies.protocol.wire import decode, encode
from strategies.submodels.masks import Mask

TENSORS = arrays.arrays(
    st.sampled_from(["f2", "f4", "f8", "i8", "u1", "?"]),
    arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3),
)


@given(TENSORS)
def test_the_bytes_are_flowers_own(values):
    ours, theirs = encode(values), Array(values)
    assert (ours.dtype, ours.shape, ours.stype) == (theirs.dtype, theirs.shape, theirs.stype)
    assert ours.data == theirs.data
    np.testing.assert_array_equal(decode(theirs.data), values, strict=True)


@given(TENSORS)
def test_transposed_arrays_cross_in_both_directions(values):
    np.testing.assert_array_equal(encode(values.T).numpy(), values.T, strict=True)
    np.testing.assert_array_equal(decode(Array(values.T).data), values.T, strict=True)


def npy(descr, shape, size):
    buffer = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer, header)
    return buffer.getvalue() + bytes(size)


UNSOUND = {
    "empty": b"",
    "junk": b"junk" * 50,
    "half a header": npy("<f4", (2,), 8)[:40],
    "open bracket": npy("<f4", (2,), 8).replace(b"}", b"("),
    "too short": npy("<f4", (2,), 7),
    "too long": npy("<f4", (2,), 12),
    "negative": npy("<f4", (-1, -2), 8),
    "huge": npy("<f4", (0, 10**30), 0),
    "flag as length": npy("<f4", (True,), 4),
    "objects": npy("|O", (1,), 8),
    "text": npy("<U2", (1,), 8),
    "complex": npy("<c8", (1,), 8),
}


@pytest.mark.parametrize("fault", UNSOUND)
def test_unsound_bytes_raise_a_value_error(fault):
    with pytest.raises(ValueError):
        decode(UNSOUND[fault])


@given(
    st.lists(st.lists(st.integers(1, 5), max_size=4), min_size=1, max_size=3), st.integers(0, 99)
)
def test_a_mask_survives_packing_and_slices_axis_by_axis(shapes, seed):
    rng = np.random.default_rng(seed)
    whole = {str(name): np.asarray(rng.random(shape)) for name, shape in enumerate([[3], *shapes])}
    mask = Mask({name: tuple(rng.random(n) < 0.7 for n in a.shape) for name, a in whole.items()})
    sliced = Mask.unpack(mask.packed, {name: a.shape for name, a in whole.items()}).slice(whole)
    for name, expected in whole.items():
        for axis, kept in enumerate(mask.kept[name]):
            expected = expected.compress(kept, axis)
        np.testing.assert_array_equal(sliced[name], expected, strict=True)


def test_a_mask_for_another_model_is_refused():
    with pytest.raises(ValueError, match="another model"):
        Mask.unpack(b"\xff", {"w": (8, 8)})


def test_an_instruction_sends_what_is_set_and_ignores_keys_it_does_not_know():
    instruction = Instruction(3, local_steps=0, mask=b"\x01")
    assert instruction.to_scalars() == {"server-round": 3, "local-steps": 0, "mask": b"\x01"}
    assert Instruction.from_scalars({**instruction.to_scalars(), "colour": 0.1}) == instruction
