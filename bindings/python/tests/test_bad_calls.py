"""A bad call raises what a Python user expects, names its cause, and changes nothing."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rowire

ONES = np.ones((4, 2), np.float32)

CALLS = [
    (lambda kv: kv.pull("y"), KeyError, '^there is no table "y"'),
    (lambda kv: kv.push(["x", "y"], [ONES, ONES]), KeyError, '"y"'),
    (lambda kv: kv.delete("y"), KeyError, '"y"'),
    (lambda kv: kv.pull(1.5), TypeError, "an int or a str, not float"),
    (lambda kv: kv.pull(True), TypeError, "not bool"),
    (lambda kv: kv.pull(2**64), ValueError, "64 bits"),
    (lambda kv: kv.push("x", np.ones((4, 2))), TypeError, '"x".*float64.*cast it to float32'),
    (lambda kv: kv.push("x", ONES.T), ValueError, r'"x".*\(2, 4\).*\(4, 2\)'),
    (lambda kv: kv.push("x", ONES.ravel()), ValueError, r"\(8,\)"),
    (lambda kv: kv.push("x", None), TypeError, '^push to "x": this NoneType is not a tensor'),
    (lambda kv: kv.push("x", "text"), TypeError, "str is not a tensor"),
    (lambda kv: kv.push("x", []), ValueError, r"\(0,\)"),
    (lambda kv: kv.push("x", [[1, 2], [3]]), ValueError, "not rectangular"),
    (lambda kv: kv.push("x", ONES.astype(complex)), TypeError, "complex128"),
    (lambda kv: kv.push("x", ONES.astype(object)), TypeError, "object"),
    (lambda kv: kv.push("x", np.zeros(4, "M8[s]")), TypeError, "does not lend"),
    (lambda kv: kv.push(["x"], ONES), TypeError, "a list as value"),
    (lambda kv: kv.push(["x"], [ONES, ONES]), ValueError, "1 keys, but value has 2"),
    (lambda kv: kv.push("x", [ONES, ONES], ids=[range(4)]), ValueError, "1 arrays of ids for 2"),
    (lambda kv: kv.push_async("x", ONES[:1], ids=[4]), IndexError, "row id 4 .* 4 rows"),
    (lambda kv: kv.pull("x", ids=-1), IndexError, "row id -1"),
    (lambda kv: kv.pull("x", ids=[2**70]), IndexError, str(2**70)),
    (lambda kv: kv.pull("x", ids=[[1], [2**63 + 1]]), IndexError, str(2**63 + 1)),
    (lambda kv: kv.pull("x", ids=range(10**15)), IndexError, "9" * 15),
    (lambda kv: kv.pull("x", ids=[0.5]), IndexError, "not a whole number"),
    (lambda kv: kv.pull("x", ids=[True, False]), TypeError, "mask"),
    (lambda kv: kv.pull("x", ids={1}), TypeError, "set"),
    (lambda kv: kv.row_sparse_pull("x", row_ids=[0.5]), IndexError, "not a whole number"),
    (lambda kv: kv.table("x")[1, 1], TypeError, "no tuple"),
    (lambda kv: kv.table("x").__setitem__([0], ONES), ValueError, '^write to "x"'),
    (lambda kv: kv.init("x", ONES), ValueError, '"x"'),
    (lambda kv: kv.init("y"), ValueError, "a value or a shape"),
    (lambda kv: kv.init("y", ONES, fill=1), ValueError, "not both"),
    (lambda kv: kv.init("y", ONES, dtype="int8"), TypeError, "float32, but dtype is int8"),
    (lambda kv: kv.init("y", ONES, shape=(2, 4)), ValueError, r"\(2, 4\)"),
    (lambda kv: kv.init("y", [300], dtype="uint8"), ValueError, "uint8 cannot hold 300"),
    (lambda kv: kv.init("y", [0.5], dtype="int32"), ValueError, "int32 cannot hold 0.5"),
    (lambda kv: kv.init("y", [2**64, 1], dtype="uint64"), ValueError, f"cannot hold {2**64}"),
    (lambda kv: kv.init("y", [2**63, -1], dtype="uint64"), ValueError, "uint64 cannot hold -1"),
    (lambda kv: kv.init("y", [2**63, -1]), ValueError, f"int64 cannot hold {2**63}"),
    (lambda kv: kv.init("y", [2**60, np.nan], dtype="int64"), ValueError, "cannot hold nan"),
    (lambda kv: kv.init("y", [1, 1e9], dtype="float16"), ValueError, "float16 cannot hold"),
    (lambda kv: kv.init("y", [10**400], dtype="float64"), ValueError, "float64 cannot hold"),
    (lambda kv: kv.init("y", [2**70, None]), TypeError, "not a tensor"),
    (lambda kv: kv.init("y", shape=1, dtype="float16", fill=-1e9), ValueError, "float16 cannot"),
    (lambda kv: kv.init("y", shape=1, fill=rowire.Normal(0, 1e38)), ValueError, "float32 cannot"),
    (lambda kv: kv.init("y", shape=1, fill=10**400), ValueError, "no dtype can hold"),
    (lambda kv: kv.init("y", shape=-1), ValueError, '^init of "y".*negative'),
    (lambda kv: kv.init("y", shape=(1e8, 2)), TypeError, "integers"),
    (lambda kv: kv.init("y", shape=(2**40, 2**40)), ValueError, "too large"),
    (lambda kv: kv.init("y", shape=1, dtype="flaot"), TypeError, "choose from float32"),
    (lambda kv: kv.init("y", shape=1, fill="ones"), TypeError, "fill"),
    (lambda kv: kv.init("y", shape=1, fill=rowire.Normal(seed=-1)), ValueError, "seed"),
    (lambda kv: kv.init("y", shape=1, update=print), TypeError, "updaters="),
    (lambda kv: kv.init("y", shape=1, update="sgd"), ValueError, 'no updater named "sgd"'),
    (lambda kv: kv.init("y", shape=1, update=rowire.SGD(-1)), ValueError, "lr"),
    (lambda kv: kv.init("y", shape=1, reduce="max"), ValueError, "max"),
    (lambda kv: kv.init("y", shape=1, partition="ring"), ValueError, "ring"),
    (lambda kv: kv.init("y", shape=2, partition=[0, 1]), ValueError, "server"),
    (lambda kv: kv.init("y", shape=1, device="gpu:0"), ValueError, "gpu:0"),
    (lambda kv: kv.init("y", shape=1, device="cuda:99"), rowire.GpuError, "(?i)cuda"),
    (lambda kv: kv.set_optimizer(rowire.SGD), TypeError, "rowire.SGD"),
    (lambda kv: kv.set_optimizer(rowire.SGD("1e-3")), TypeError, "lr must be a number"),
    (lambda kv: kv.set_optimizer(rowire.Adam(1, betas=0.9)), TypeError, "betas"),
    (lambda kv: kv.set_optimizer(rowire.SGD(1, skip_nonfinite=1)), TypeError, "True or False"),
    (lambda kv: kv.set_updater(3), TypeError, "function"),
    (lambda kv: kv.shutdown(), ValueError, "pool"),
    (pickle.dumps, TypeError, "pickle its tables"),
]


@pytest.mark.parametrize(("call", "builtin", "message"), CALLS)
def test_a_bad_call_changes_nothing(local, call, builtin, message):
    local.init("x", shape=(4, 2), update="add")
    with pytest.raises(builtin, match=message) as raised:
        call(local)
    assert isinstance(raised.value, rowire.Error)
    assert local.keys() == ["x"]
    assert_array_equal(local.pushpull("x", ONES), ONES)


@pytest.mark.parametrize(
    "call",
    [
        lambda kv, key: kv.init(key, shape=-1),
        lambda kv, key: kv.init([key], shape=-1),
        lambda kv, key: kv.init(key + "\ud800", shape=-1),
        lambda kv, key: kv.init(key, shape=1, dtype="flaot"),
        lambda kv, key: kv.init(key, shape=1),
        lambda kv, key: kv.pull(key + "?"),
        lambda kv, key: kv.push(key, None),
        lambda kv, key: kv.push(key, [1, 2]),
        lambda kv, key: kv.table(key)[0, 0],
        lambda kv, key: kv.set_optimizer(rowire.SGD(-1), keys=key),
    ],
)
def test_an_error_escapes_its_key(local, call):
    key = "a\nERROR \x1b[2J\u2028"
    local.init(key, shape=1)
    with pytest.raises(rowire.Error) as raised:
        call(local, key)
    assert str(raised.value).isprintable()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "dist_snyc"}, "dist_snyc.*choose from"),
        ({"trasnport": "tcp"}, "trasnport.*choose from"),
        ({"transport": "udp"}, "transport.*udp"),
        ({"rank": -1}, "rank.*-1"),
        ({"updaters": {"add": print}}, "add"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(rowire.BadSetting, match=message):
        rowire.create(**settings)


def test_a_keyword_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("ROWIRE_TRANSPORT", "tcp")
    for keyword, used in [(None, "tcp"), ("shm", "shm")]:
        with rowire.create("dist_sync", transport=keyword, deterministic=True) as kv:
            assert [link.transport for link in kv.links()] == [used]
    monkeypatch.setenv("ROWIRE_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="ROWIRE_TIMEOUT"):
        rowire.create()
