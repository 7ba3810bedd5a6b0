"""The calls of a store and of a table."""

import gc
import mmap
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowire
from jobs import in_thread, results

DTYPES = "float32 float16 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool".split()  # noqa: SIM905
ROWS = np.arange(12, dtype=np.float32).reshape(6, 2)


def full(shape, value):
    return np.full(shape, value, np.float32)


@pytest.mark.parametrize(
    "kind",
    [
        *("local", "device", "nccl", "dist", "dist_sync", "dist_async", "dist_device_sync"),
        *("dist_sync_device", "dist_device_async", "dist_async_device"),
    ],
)
def test_every_kind_works_alone(kind):
    with rowire.create(kind) as kv:
        assert (kv.type, kv.rank, kv.num_workers, kv.num_servers) == (kind, 0, 1, 1)
        kv.init(3, full(2, 2))
        assert_array_equal(kv.pushpull(3, full(2, 8)), full(2, 8), strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_table_keeps_its_dtype(kv, dtype):
    table = kv.init("x", ROWS.astype(dtype))
    assert (table.key, table.shape, table.dtype, len(table)) == ("x", (6, 2), dtype, 6)
    assert_array_equal(kv.pull("x"), ROWS.astype(dtype), strict=True)


def test_a_list_of_tensors_is_summed_and_a_list_of_outputs_filled(kv):
    kv.init(3, full(2, 0))
    assert kv.push(3, [full(2, 1), full(2, 2)], priority=-1, stream=0) is None
    out = [full(2, 0), full(2, 0)]
    assert kv.pull(3, out=out) is out
    assert_array_equal(out, full((2, 2), 3))


def test_lists_of_keys(kv):
    tables = kv.init([3, "3"], [full(2, 0), full(1, 0)], update="add")
    assert [table.key for table in tables] == kv.keys() == [3, "3"]
    assert kv.push([3, "3"], [[full(2, 1), full(2, 1)], full(1, 5)]) is None
    out = [full(2, 0), [full(1, 0), full(1, 0)]]
    assert kv.pushpull((3, "3"), [full(2, 1), full(1, 1)], out=out) is out
    assert_array_equal(out[0], [3, 3])
    assert_array_equal(out[1], [[6], [6]])
    assert [value.tolist() for value in kv.pull([np.int64(3), "3"])] == [[3, 3], [6]]
    assert kv.pull([]) == []


def test_a_list_of_keys_has_shared_ids_or_its_own(kv):
    kv.init(["a", "b"], [ROWS, -ROWS])
    assert_array_equal(kv.pull(["a", "b"], ids=[1, 2]), [ROWS[1:3], -ROWS[1:3]])
    some, whole = kv.pull(["a", "b"], ids=[[5], None])
    assert_array_equal(some, ROWS[5:])
    assert_array_equal(whole, -ROWS)


def test_pushpull_writes_its_input_only_when_asked(kv):
    kv.init(0, full(2, 1), update="add")
    value = full(2, 1)
    assert_array_equal([kv.pushpull(0, value), value], [[2, 2], [1, 1]])
    assert kv.pushpull(0, value, out=value) is value
    assert_array_equal(value, [3, 3])


@pytest.mark.parametrize(
    "ids",
    [
        *(3, np.int8(3), [4, 0, 4], [], [[0, 1], [5, 5]], list(np.arange(3)), range(5, 0, -2)),
        *(range(0), slice(1, 4), slice(None), slice(None, None, -1), slice(-2, 99)),
        *(np.array([[2], [1]], np.uint16), np.arange(6)[::-2], np.array([1, 2], ">i4")),
    ],
    ids=repr,
)
def test_ids_take_rows_as_numpy_does(kv, ids):
    table = kv.init("x", ROWS)
    assert_array_equal(kv.pull("x", ids=ids), ROWS[ids], strict=True)
    assert_array_equal(table[ids], ROWS[ids], strict=True)
    expected = ROWS.copy()
    table[ids] = expected[ids] = -ROWS[ids]
    assert_array_equal(table[...], expected)


def test_a_push_sums_repeated_ids_across_a_list(kv):
    kv.init("x", shape=(4, 1), update="add")
    kv.push("x", [full((2, 1), 1), full((1, 1), 10)], ids=[np.array([3, 3]), [0]])
    kv.push("x", [full((1, 1), 1), full((1, 1), 1)], ids=[1])
    assert_array_equal(kv.pushpull("x", full((2, 1), 1), ids=(0, 3)), [[11], [3]])
    assert [rows.tolist() for rows in kv.pull("x", ids=[np.array([1]), range(2, 4)])] == [
        [[2]],
        [[0], [3]],
    ]


def test_a_write_skips_the_rule_and_its_last_repeat_wins(kv):
    table = kv.init("x", ROWS, update="add")
    table[[1, 1]] = [full(2, 7), full(2, 9)]
    assert_array_equal(table[1], [9, 9])


def test_row_sparse_pull_gives_sorted_unique_rows(kv):
    kv.init(["a", "b"], [ROWS, -ROWS])
    ids, rows = kv.row_sparse_pull("a", row_ids=np.array([[4, 1], [4, 1]], np.float32))
    assert_array_equal(ids, np.array([1, 4]), strict=True)
    assert_array_equal(rows, ROWS[[1, 4]])
    for row_ids in ([2, 2], [[2], range(2, 3)]):
        pairs = kv.row_sparse_pull(["a", "b"], row_ids=row_ids)
        assert [rows.tolist() for _, rows in pairs] == [[[4, 5]], [[-4, -5]]]


def test_wait_returns_what_the_blocking_call_would(kv):
    kv.init(0, full(2, 0), update="add")
    out = full(2, 0)
    calls = [
        kv.push_async(0, full(2, 1)),
        kv.pull_async(0, out),
        kv.pushpull_async([0], [full(2, 1)]),
    ]
    assert_array_equal(calls[2].wait(), [[2, 2]])
    assert calls[1].wait() is out is calls[1].wait()
    assert calls[0].wait() is None
    assert all(isinstance(call, rowire.Pending) and call.done() for call in calls)
    assert_array_equal(out, [1, 1])


def test_a_dropped_handle_keeps_its_tensors_until_the_call_ends(job):
    first, second = (pair := job("dist_sync", 2)).workers
    pair.everyone(lambda kv: kv.init(0, shape=2))
    value, out = full(2, 1), full(2, 0)
    view = out[:]
    alive = weakref.ref(view)
    first.pushpull_async(0, value, out=view)
    del value, view
    gc.collect()
    assert alive() is not None
    second.push(0, full(2, 2))
    pair.everyone(rowire.Store.close)
    assert_array_equal(out, [3, 3])
    assert alive() is None


def test_threads_may_wait_for_one_call(job):
    first, second = (pair := job("dist_sync", 2)).workers
    pair.everyone(lambda kv: kv.init(0, shape=1))
    call = first.pushpull_async(0, [1])
    waiters = [in_thread(call.wait) for _ in range(3)]
    assert not call.done()
    second.push(0, [2])
    assert_array_equal(results(waiters), [[3]] * 3)


def test_fills(kv):
    assert_array_equal(kv.init(0, shape=3, dtype=np.int8, fill=-2)[:], [-2] * 3)
    uniform = kv.init(1, shape=10_000, fill=rowire.Uniform(2, 3, seed=1), device="cpu")[:]
    normal = kv.init(2, shape=10_000, fill=rowire.Normal(5, 2, seed=1))[:]
    assert 2 <= uniform.min() < 2.01 < 2.99 < uniform.max() <= 3
    assert_allclose([normal.mean(), normal.std()], [5, 2], atol=0.1)
    assert (kv.init(3, shape=10_000, fill=rowire.Uniform(2, 3, seed=2))[:] != uniform).any()


def test_exist_ok_and_delete(kv):
    table = kv.init("x", ROWS)
    assert_array_equal(kv.init("x", -ROWS, exist_ok=True)[:], ROWS)
    with pytest.raises(rowire.KeyExists):
        kv.init("x", ROWS)
    kv.delete("x")
    assert kv.keys() == []
    kv.init("x", ROWS)
    with pytest.raises(KeyError, match="deleted"):
        table[0]


def test_set_optimizer_is_a_schedule_that_keeps_state(kv):
    kv.init("x", shape=1)
    kv.init("counts", shape=1, update="add")
    for lr in (1, 0.5):
        kv.set_optimizer(rowire.SGD(lr, momentum=0.5))
        kv.push(["x", "counts"], [[1], [1]])
    assert_array_equal(kv.pull(["x", "counts"]), [[-1.75], [2]])
    kv.set_optimizer(rowire.SGD(lr=2), keys="counts")
    assert_array_equal(kv.pushpull("counts", [1]), [0])


def test_set_optimizer_changes_no_key_if_one_refuses(kv):
    kv.init("x", shape=1)
    kv.init("whole", shape=1, dtype=int)
    with pytest.raises(TypeError, match="floating-point"):
        kv.set_optimizer(rowire.SGD(lr=1), keys=["x", "whole"])
    assert_array_equal(kv.pushpull("x", [5]), [5])


def test_rowwise_and_decoupled_reach_the_server(kv):
    kv.init("rows", shape=(1, 2), update=rowire.Adagrad(lr=5, rowwise=True))
    assert_allclose(kv.pushpull("rows", [[1, 7]]), [[-1, -7]], rtol=1e-6)
    kv.init("decay", shape=1, fill=1, update=rowire.Adam(0.5, decoupled=True, weight_decay=0.5))
    assert_allclose(kv.pushpull("decay", [0]), [0.75])


def test_empty_is_aligned_and_outlives_its_store():
    with rowire.create("dist_sync") as kv:
        kv.init(0, ROWS)
        buffer = kv.pull(0, out=kv.empty((6, 2), "float32"))
        assert kv.empty((0, 3), np.int8).shape == (0, 3)
    del kv
    assert buffer.ctypes.data % mmap.PAGESIZE == 0
    assert_array_equal(buffer, ROWS, strict=True)


def test_a_table_or_a_handle_keeps_its_store_open():
    def start():
        kv = rowire.create("dist_async")
        return kv.init(0, ROWS), kv.pull_async(0), weakref.ref(kv)

    table, call, store = start()
    assert_array_equal([table[:], call.wait()], [ROWS, ROWS])
    del table, call
    assert store() is None


def test_a_closed_store_refuses_calls(kv):
    table = kv.init(0, ROWS)
    kv.close()
    for call in (lambda: kv.pull(0), lambda: kv.push_async(0, ROWS), lambda: table[0], kv.barrier):
        with pytest.raises(rowire.Closed):
            call()
