"""`opkiln.ops` on arrays as users have them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.core_operators import random_array

import opkiln
from opkiln import ops
from opkiln.ops import direct


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def misaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def placed(index):
    def layout(x):
        view = np.zeros([2 * size for size in x.shape], x.dtype)[index]
        view = view[tuple(map(slice, x.shape))]
        view[...] = x
        return view

    return layout


def padded_rows(x):
    return np.concatenate([x, x], -1)[..., : x.shape[-1]]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "big_endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "misaligned": misaligned,
    "padded_rows": padded_rows,
    "cropped": placed(np.s_[...]),
    "reversed": placed(np.s_[::-1, ..., ::-1]),
    "every_other": placed(np.s_[..., ::2]),
}
CALLS = {
    "clamp": ("float32", lambda x, **out: ops.clamp(x, -1, 2, **out)),
    "hardswish": ("float32", ops.hardswish),
    "pool": ("float32", ops.global_average_pool),
    "split": ("float32", lambda x, out=None: ops.split(x, -1, 2, out=None if out is None else [None, out])[1]),
    "add": ("uint8", lambda x, **out: ops.add(x, x, a_scale=1, b_scale=2, output_scale=4, **out)),
    "quantized_add": ("uint8", lambda x, **out: ops.quantized_add(x, x, 0, 1, -1, 2, **out)[0]),
}


@pytest.mark.parametrize("name", CALLS)
def test_any_layout_gives_the_dense_arrays_result(rng, name):
    dtype, call = CALLS[name]
    x = random_array(rng, (2, 3, 4, 22), dtype)
    expected = call(x)
    for label, layout in {**LAYOUTS, "read_only": read_only}.items():
        np.testing.assert_array_equal(call(layout(x)), expected, label, strict=True)
    for label, layout in LAYOUTS.items():
        out = layout(np.zeros_like(expected))
        assert call(x, out=out) is out
        np.testing.assert_array_equal(out, expected, label)
    repeated = np.broadcast_to(x[:1, :1, :1], x.shape)
    np.testing.assert_array_equal(call(repeated), call(repeated.copy()))


@pytest.mark.parametrize("name", ["clamp", "hardswish", "add"])
def test_out_may_overlap_the_input(rng, name):
    dtype, call = CALLS[name]
    for shift in (0, 1):
        memory = random_array(rng, 102, dtype)
        expected = call(memory[:101])
        np.testing.assert_array_equal(call(memory[:101], out=memory[shift : shift + 101]), expected)


@pytest.mark.parametrize("name", ["clamp", "hardswish", "add", "quantized_add"])
@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (2, 0, 3)])
def test_empty_arrays_and_scalars_keep_their_shapes(name, shape):
    dtype, call = CALLS[name]
    assert call(np.ones(shape, dtype)).shape == shape


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_input_or_out_is_named(name):
    dtype, call = CALLS[name]
    x = np.zeros((1, 2, 2, 4), dtype)
    result = call(x)
    for out, message in [(result.astype(float), "not float64"), (read_only(result), "read-only"), ([0], "not list")]:
        with pytest.raises(opkiln.Error, match=message):
            call(x, out=out)
    with pytest.raises(opkiln.Error, match=r"out has the shape \(7, 1\)"):
        call(x, out=np.zeros((7, 1), result.dtype))
    for wrong, message in [(x.astype(float), "dtype must be"), (x.astype(object), "dtype"), ([[1], []], "no array")]:
        with pytest.raises(opkiln.Error, match=message):
            call(wrong)


def test_keywords_may_be_numpy_numbers():
    y = ops.clamp(np.int8([-9, 9]), np.int8(-2), np.array(3), channels=np.int64(1), output_stride=np.uint8(200))
    assert y.tolist() == [[-2], [3]]


def test_threads_do_not_share_a_workspace(rng):
    x = random_array(rng, 20_000, "uint8")
    expected = [ops.quantized_add(x, x, 0, 1, 0, high)[0] for high in range(1, 200)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda high: ops.quantized_add(x, x, 0, 1, 0, high)[0], range(1, 200)))
    np.testing.assert_array_equal(found, expected)


def test_a_small_view_of_a_vast_array_is_copied():
    row = np.uint8([[1, 9]])
    assert direct.row_stride(np.lib.stride_tricks.as_strided(row, (2, 2), (2**29, 1))) == 2**29
    assert direct.row_stride(np.lib.stride_tricks.as_strided(row, (2, 2), (2**30, 1))) is None
