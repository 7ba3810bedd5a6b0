"""The answers that MXNet's KVStore gave, which the engine's tests use too."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowire
from jobs import REPOSITORY, in_thread, results

CASES = json.loads((REPOSITORY / "engine/tests/data/mxnet.json").read_text())["cases"]


def rows(flat):
    return np.array(flat, np.float32).reshape(-1, 3)


def rule_of(case):
    """The `update=` of a case, and the updaters that it needs."""
    settings = dict(case["update"])
    name = settings.pop("rule")

    def add_scaled(key, pushed, stored):
        stored += settings["scale"] * pushed

    update = name if name.islower() else getattr(rowire, name)(**settings)
    return update, {"add_scaled": add_scaled}


def replay(case, stores, update):
    tolerance = 0 if isinstance(update, str) else 2e-5
    for op in case["ops"]:
        key, kv = op["key"], stores[op.get("worker", 0)]
        match op["op"]:
            case "init":
                value = rows(op["value"]).reshape(op["shape"])
                options = {"update": update, "partition": "range"}
                results(in_thread(store.init, key, value, **options) for store in stores)
            case "push":
                kv.push(key, [rows(values) for values in op["values"]], ids=op["ids"])
                if case["kind"] == "dist_async":
                    kv.pull(key, ids=[])  # Now the push has been applied.
            case "pull":
                assert_allclose(kv.pull(key), rows(op["expect"]), rtol=0, atol=tolerance)
            case "row_sparse_pull":
                ids, pulled = kv.row_sparse_pull(key, row_ids=np.array(op["ids"], op["id_dtype"]))
                assert_array_equal(ids, op["expect_ids"])
                assert_allclose(pulled, rows(op["expect"]), rtol=0, atol=tolerance)
            case unknown:
                pytest.fail(f"unknown op {unknown}")


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["kind"] == "local"], ids=lambda case: case["name"]
)
def test_a_local_store_agrees_with_mxnet(case):
    update, updaters = rule_of(case)
    with rowire.create("local", updaters=updaters) as kv:
        replay(case, [kv], update)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("servers", [1, 3])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_job_agrees_with_mxnet(job, case, servers, transport):
    """A local case is also what one worker of a sync job must see."""
    update, updaters = rule_of(case)
    kind = case["kind"].replace("local", "dist_sync")
    started = job(kind, case["workers"], servers, updaters=updaters, transport=transport)
    replay(case, started.workers, update)
