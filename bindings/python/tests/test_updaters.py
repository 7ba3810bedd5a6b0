"""Updaters written in Python."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rowire
from jobs import in_thread, results


def add(key, pushed, stored):
    stored += pushed


def test_an_updater_gets_the_named_rows_and_their_ids(local):
    calls = []

    def updater(key, pushed, stored, *, ids):
        calls.append((key, pushed.tolist(), stored.tolist(), ids.tolist()))
        stored *= pushed

    local.init("x", [[1], [2], [3]])
    local._set_updater(updater)
    local.push("x", [[1], [5], [2]], ids=[2, 0, 2])
    assert_array_equal(local.pull("x"), [[5], [2], [9]])
    assert calls == [("x", [[5], [3]], [[1], [3]], [0, 2])]


def test_an_updater_may_keep_its_arrays(local):
    kept = []
    local.set_updater(lambda key, pushed, stored: kept.append((pushed, stored)))
    local.init(0, shape=100_000, fill=7)
    for step in range(3):
        local.pushpull(0, np.full(100_000, step, np.float32))
    kept[-1][1][:] = -1
    assert (local.pull(0) == 7).all()
    local.close()
    assert [(pushed.max(), stored.max()) for pushed, stored in kept] == [(0, 7), (1, 7), (2, -1)]


@pytest.mark.parametrize("kind", ["local", "dist_sync"])
def test_an_updater_that_raises_changes_nothing_and_is_reported(kind):
    def broken(key, pushed, stored):
        stored += pushed
        raise RuntimeError("no gradient today")

    with rowire.create(kind, updaters={"broken": broken}) as store:
        store.init(0, [1.0], update="broken")
        with pytest.raises(rowire.ServerError, match=r"(?s)RuntimeError: no gradient.*in broken"):
            store.pushpull(0, [1.0])
        assert store.pull(0) == 1


def test_an_updater_must_keep_the_shape(local):
    local.init(0, shape=(2, 3))
    local.set_updater(lambda key, pushed, stored: setattr(stored, "shape", (6,)))
    with pytest.raises(rowire.ServerError, match="keep their shape"):
        local.pushpull(0, np.ones((2, 3), np.float32))


def test_an_updater_cannot_call_its_own_store(local):
    local.init(0, shape=1)
    local.set_updater(lambda key, pushed, stored: local.pull(key))
    with pytest.raises(rowire.ServerError, match="cannot call the store"):
        local.pushpull(0, [1])


def test_only_a_local_store_takes_set_updater():
    with rowire.create("dist_sync") as kv, pytest.raises(ValueError, match="by name"):
        kv.set_updater(add)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_servers_run_their_updaters_with_global_ids(job, transport):
    def add_ids(key, pushed, stored, ids):
        stored += pushed * ids

    pair = job("dist_sync", 2, 3, updaters={"add_ids": add_ids}, transport=transport)
    pair.everyone(lambda kv: kv.init(0, shape=9, update="add_ids", partition="hash"))
    pulled = pair.everyone(lambda kv: kv.pushpull(0, np.ones(9, np.float32)))
    assert_array_equal(pulled, [2 * np.arange(9)] * 2)


@pytest.mark.parametrize("kind", ["local", "dist_async"])
def test_threads_and_an_updater_share_the_gil(kind):
    def work(name):
        for step in range(100):
            kv.push(0, [1])
            kv.push_async(0, [1])
            kv.pushpull_async(0, [1]).wait()
            kv.init(f"{name} {step}", shape=1)
            kv.delete(f"{name} {step}")

    with rowire.create(kind, updaters={"add_in_python": add}) as kv:
        kv.init(0, shape=1, update="add_in_python")
        results(in_thread(work, name) for name in "abcd")
        assert kv.pull(0) == 1200
