"""Arrays as users hand them over."""

import array
import ctypes
import hashlib
import sys
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rowire

SHAPE = (4, 6)
VALUES = np.arange(24, dtype=np.float32).reshape(SHAPE)


class DLPack:
    """Offers an array through DLPack alone."""

    def __init__(self, array, **options):
        self.array, self.options = array, options

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options, **self.options)


class OldDLPack(DLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


LAYOUTS = {
    "plain": lambda: np.zeros(SHAPE, np.float32),
    "column-major": lambda: np.zeros(SHAPE, np.float32, order="F"),
    "gaps": lambda: np.zeros((8, 18), np.float32)[::2, 1::3],
    "reversed": lambda: np.zeros(SHAPE, np.float32)[::-1, ::-1],
    "unaligned": lambda: np.frombuffer(bytearray(97), np.float32, offset=1).reshape(SHAPE),
    "field": lambda: np.zeros(SHAPE, [("flag", "u1"), ("value", "f4")])["value"],
}
OFFERS = [
    *((layout, offer) for layout in LAYOUTS for offer in (np.asarray, memoryview)),
    *((layout, offer) for layout in list(LAYOUTS)[:4] for offer in (DLPack, OldDLPack)),
]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(("layout", "offer"), OFFERS)
def test_any_layout_is_read_and_filled_in_place(kv, layout, offer):
    value, out = LAYOUTS[layout](), LAYOUTS[layout]()
    value[...] = VALUES
    references = sys.getrefcount(value), sys.getrefcount(out)
    kv.init(0, offer(value), update="add")
    kv.pushpull(0, offer(value), out=offer(out))
    assert_array_equal([value, out], [VALUES, 2 * VALUES])
    kv.pushpull_async(0, offer(value), out=offer(value), ids=[3, 2, 1, 0]).wait()
    assert_array_equal(value, 2 * VALUES[::-1] + VALUES)
    assert (sys.getrefcount(value), sys.getrefcount(out)) == references


@pytest.mark.parametrize(
    "value",
    [
        *(read_only(VALUES), DLPack(read_only(VALUES)), DLPack(VALUES, copy=True)),
        *(VALUES.astype(">f4"), VALUES.tolist(), np.broadcast_to(VALUES, SHAPE)),
    ],
    ids=["read-only", "read-only DLPack", "copied DLPack", "swapped", "list", "broadcast"],
)
def test_what_cannot_be_filled_is_an_input_and_never_an_output(kv, value):
    kv.init(0, shape=SHAPE)
    assert_array_equal(kv.pushpull(0, value), VALUES)
    with pytest.raises(rowire.Error, match=r"^pull from 0: .*(read-only|a copy|in place)"):
        kv.pull(0, out=value)


def test_an_output_whose_elements_share_memory_is_refused(local):
    local.init(0, VALUES)
    with pytest.raises(ValueError, match="broadcast"):
        local.pull(0, out=np.lib.stride_tricks.as_strided(VALUES.copy(), strides=(0, 4)))


def test_an_output_that_overlaps_another_tensor_is_refused(local):
    local.init([0, 1], shape=3)
    memory = np.ones(6, np.float32)
    low, middle, high = memory[:3], memory[1:4], memory[3:]
    for key, value, out in [
        (0, low, middle),
        (0, high, [low, low]),
        ([0, 1], [low, high], [high, low]),
    ]:
        with pytest.raises(ValueError, match="shares memory"):
            local.pushpull(key, value, out=out)
    local.pushpull([0, 1], [[low, low], high], out=[low, high])
    assert_array_equal(memory, [2, 2, 2, 1, 1, 1])


def test_the_standard_librarys_buffers(local):
    local.init(0, array.array("f", [1, 2]))
    assert list(local.pull(0, out=(ctypes.c_float * 2)())) == [1, 2]
    local.init(1, b"ab")
    assert local.pull(1, out=bytearray(2)) == b"ab"


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_zero_size(kv, shape):
    nothing = np.zeros(shape, np.float32)
    kv.init(0, nothing)
    assert_array_equal(kv.pushpull(0, nothing), nothing, strict=True)
    assert kv.pushpull(0, nothing[:0], ids=[]).shape == (0, *shape[1:])


def test_scalars(kv):
    table = kv.init("loss", np.float32(1), update="add")
    for value in (2, 3.0, np.float32(4), np.array(5, np.float32), [np.ones((), np.float32)] * 2):
        kv.push("loss", value)
    assert_array_equal(table[...], np.array(17, np.float32), strict=True)
    with pytest.raises(TypeError, match="cast it to float32"):
        kv.push("loss", np.float64(1))
    with pytest.raises(ValueError, match="scalar"):
        table[0]


def test_lists_take_the_tables_dtype(kv):
    assert kv.init(0, [1, 2], dtype="int8").dtype == np.int8
    assert_array_equal(kv.pushpull(0, [np.int64(3), 4]), np.array([3, 4], np.int8), strict=True)
    assert kv.init(1, [0.5]).dtype == np.float64


def test_fresh_buffers_on_every_call(kv):
    """Large enough that each is mapped anew, often where the last one was."""
    kv.init(0, shape=300_000)
    for step in range(30):
        kv.push_async(0, np.full(300_000, step, np.float32))
        assert (kv.pull(0, out=np.empty(300_000, np.float32)) == step).all()


def test_numpys_bfloat16(kv, bfloat16):
    values = VALUES.astype(bfloat16)
    table = kv.init(0, values.T, update="add")
    assert table.dtype == bfloat16
    assert_array_equal(kv.pushpull(0, values.T), 2 * VALUES.T)
    assert_array_equal(kv.pull(0, out=np.empty_like(values).T), 2 * VALUES.T)
    assert_array_equal(kv.pushpull(0, [[0.5] * 4], ids=[0]), [2 * VALUES.T[0] + 0.5])


def test_numpy_is_the_only_dependency(processes):
    processes.python("""
        import pytest
        sys.modules["ml_dtypes"] = sys.modules["torch"] = None
        table = rowire.create().init(0, shape=2, dtype="bfloat16")
        assert table.dtype == "bfloat16"
        pytest.raises(rowire.BadType, lambda: table[:]).match("ml_dtypes")
    """).finish()


def test_a_strided_output_may_not_cover_another_keys_input(local):
    for key in "ab":
        local.init(key, shape=(2, 2))
    x, y, z = (np.full((2, 2), value, np.float32) for value in (1, 7, 0))
    with pytest.raises(ValueError, match="shares memory"):
        local.pushpull(["a", "b"], [x, y], out=[y.T, z])
    both = np.zeros((2, 4), np.float32)
    local.pushpull(["a", "b"], [x, y], out=[both[:, :2], both[:, 2:]])
    assert both.tolist() == [[1, 1, 7, 7]] * 2


def test_a_list_of_arrays_without_axes_is_a_list_of_ids(local):
    table = local.init("t", np.arange(3.0))
    assert table[[np.array(2), np.array(0)]].tolist() == [2, 0]


def test_no_number_is_rounded_on_its_way_into_a_table(local):
    table = local.init("t", shape=(2, 2))
    with pytest.raises(TypeError, match="float64"):
        table[[0, 1]] = [np.ones(2), np.ones(2)]
    local.init("i", shape=2, dtype="int64")
    assert local.pushpull("i", [2**53 + 1, 1.0]).tolist() == [2**53 + 1, 1]
    with pytest.raises(ValueError, match="exact"):
        local.init("f", shape=2, dtype="int64", fill=2**53 + 1)


@pytest.mark.parametrize(
    ("values", "dtype", "stored"),
    [
        ([2**63 + 1, 2], "uint64", "uint64"),
        ([[2**64 - 1], [True]], None, "uint64"),
        ((np.uint64(2**62 + 1), -1), None, "int64"),
        ([2**62 + 1, 2.0], "int64", "int64"),
        ([2**70, -1], "float32", "float32"),
        ([2**70, 0.5], None, "float64"),
        ([1e300, float("inf")], None, "float64"),
        ([65504, float("-inf")], "float16", "float16"),
    ],
)
def test_a_list_may_mix_large_and_small_numbers(
    local: rowire.Store, values: Any, dtype: str | None, stored: str
) -> None:
    table = local.init(0, values, dtype=dtype)
    assert (table.dtype, table[:].tolist()) == (stored, list(values))
    assert local.pushpull(0, values[::-1]).tolist() == list(values[::-1])


@pytest.mark.parametrize("fill", [rowire.Uniform, rowire.Normal])
def test_a_random_fill_without_a_seed_takes_one_from_its_key(
    local: rowire.Store, fill: Any
) -> None:
    users, items = local.init(["users", "items"], shape=20, fill=fill())
    assert (users[:] != items[:]).all()
    seed = int.from_bytes(hashlib.sha256(b"str:users").digest()[:8], "little")
    assert_array_equal(local.init(0, shape=20, fill=fill(seed=seed))[:], users[:])
    first, second = local.init([1, 2], shape=20, fill=fill(seed=0))
    assert_array_equal(first[:], second[:])


@pytest.mark.parametrize("rule", [rowire.SGD, rowire.Adagrad, rowire.Adam])
def test_a_row_that_is_not_finite_can_be_skipped(local: rowire.Store, rule: Any) -> None:
    local.init(0, shape=(3, 2), update=rule(1.0, skip_nonfinite=True))
    after = local.pushpull(0, [[1, np.nan], [1, 1], [np.inf, 1]])
    np.testing.assert_allclose(after, [[0, 0], [-1, -1], [0, 0]], rtol=1e-5)
