"""PyTorch's tensors."""

import weakref

import numpy as np
import pytest

import rowire


@pytest.fixture(params=["exchange API", "capsule"])
def torch(request, torch, monkeypatch):
    """Also as older releases are, with no C entry."""
    if request.param == "capsule":
        monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
    return torch


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64", "uint8", "bool"])
def test_a_result_is_a_tensor_when_the_ids_are(kv, torch, dtype):
    values = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype)).T
    table = kv.init(0, values, device=torch.device("cpu"))
    ids = torch.tensor([[3], [0]], dtype=torch.int32)
    torch.testing.assert_close(table[ids], values[ids])
    unique, rows = kv.row_sparse_pull(0, row_ids=ids)
    torch.testing.assert_close((unique, rows), (torch.tensor([0, 3]), values[[0, 3]]))
    assert table[ids[:0]].shape == (0, 1, 3)


def test_any_other_result_is_numpys(local, torch):
    local.init(0, torch.ones(2))
    assert isinstance(local.pushpull(0, torch.ones(2)), np.ndarray)


def test_a_parameter_is_read_and_filled_in_place(kv, torch):
    weight = torch.nn.Parameter(torch.ones(3))
    kv.init(0, weight, update=rowire.SGD(lr=0.25))
    (weight * weight).sum().backward()
    assert kv.pushpull(0, weight.grad, out=weight) is weight
    assert weight.tolist() == [0.5] * 3
    assert weight.requires_grad


def test_a_tensor_is_released_after_the_call(local, torch):
    value = torch.ones(2)
    alive = weakref.ref(value)
    local.init(0, value)
    local.push_async(0, value).wait()
    del value
    assert alive() is None


def test_a_lazily_negated_view_has_its_own_values(local, torch):
    view = torch.tensor([1 + 2j]).conj().imag
    assert local.init(0, view)[:].tolist() == [-2]
    with pytest.raises(TypeError, match="in place"):
        local.pull(0, out=view)


def test_tensors_without_plain_memory_are_refused(local, torch):
    local.init(0, shape=2)
    ones = torch.ones(2)
    for value in (ones.to("meta"), ones.to(torch.complex64), ones.double()):
        with pytest.raises(rowire.BadType, match=r"^push to 0"):
            local.push(0, value)
    with pytest.raises(ValueError, match="broadcast"):
        local.pull(0, out=torch.ones(1).expand(2))


def test_empty_follows_its_dtypes_library(local, torch):
    local.init(0, shape=(2, 2), dtype=torch.bfloat16, fill=3)
    out = local.pull(0, out=local.empty((2, 2), torch.bfloat16))
    torch.testing.assert_close(out, torch.full((2, 2), 3, dtype=torch.bfloat16))


def test_an_updater_gets_arrays_of_the_initial_values_library(local, torch):
    seen = {}

    def updater(key, pushed, stored, ids):
        seen[key] = {type(pushed), type(stored), type(ids)}
        if key == "torch":
            stored.data = stored + pushed

    local.set_updater(updater)
    local.init(["torch", "numpy"], [torch.ones(1), np.ones(1, np.float32)])
    assert local.pushpull(["torch", "numpy"], [np.ones(1, np.float32), torch.ones(1)])[0] == 2
    assert seen == {"torch": {torch.Tensor}, "numpy": {np.ndarray}}


def test_an_async_call_keeps_memory_that_its_tensor_lets_go_of(kv, torch):
    kv.init("w", torch.zeros(4))
    memory = np.ones(4, np.float32)
    alive, parameter = weakref.ref(memory), torch.nn.Parameter(torch.from_numpy(memory))
    del memory
    handle = kv.pushpull_async("w", parameter, out=parameter)
    parameter.data = torch.zeros(4)
    assert alive() is not None
    handle.wait()
    assert kv.pull("w").tolist() == [1] * 4


def test_a_sparse_gradient_is_a_push_of_its_rows(kv, torch):
    module = torch.nn.Embedding(4, 2, sparse=True)
    module(torch.tensor([3, 1, 3])).sum().backward()
    grad, empty = module.weight.grad, torch.zeros(4, 2).to_sparse(1)
    elements = torch.sparse_coo_tensor(
        [[3, 1, 3, 3], [0, 1, 0, 1]], [1.0, 5, 2, 4], (4, 2), check_invariants=True
    )
    assert not grad.is_coalesced()
    table = kv.init(0, shape=(4, 2))
    for value, rows in [
        (grad, [[1, 1], [2, 2]]),
        (grad.coalesce().requires_grad_(), [[1, 1], [2, 2]]),
        (elements, [[0, 5], [3, 4]]),
        ([grad, empty, elements], [[1, 6], [5, 6]]),
        (empty, [[9, 9], [9, 9]]),
        (torch.zeros(4, 2).to_sparse(), [[9, 9], [9, 9]]),
    ]:
        for pushpull in (kv.pushpull, lambda key, it: kv.pushpull_async([key], [it]).wait()[0]):
            table[:] = torch.full((4, 2), 9.0)
            assert pushpull(0, value).tolist() == [[9, 9], rows[0], [9, 9], rows[1]]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_tensor_that_does_not_fit_is_refused(local, torch):
    table, dense = local.init(0, shape=(2, 2)), torch.ones(2, 2)
    sparse = dense.to_sparse(1)
    stray = torch.sparse_coo_tensor([[2]], dense[:1], (2, 2), check_invariants=False)
    for error, text, value, ids in [
        (rowire.BadShape, r"shape \(1, 2\)", dense[:1].to_sparse(1), None),
        (rowire.BadType, "float64", sparse.double(), None),
        (rowire.BadRowId, "id 2", stray, None),
        (rowire.BadValue, "leave out ids", sparse, [0, 1]),
        (rowire.BadValue, "sparse and dense", [dense, sparse], None),
        (rowire.BadType, "to_sparse_coo", dense.to_sparse_csr(), None),
    ]:
        with pytest.raises(error, match=f"^push to 0: .*{text}"):
            local.push(0, value, ids=ids)
    with pytest.raises(rowire.BadType, match=r"^write to 0"):
        table[:] = sparse
    with pytest.raises(rowire.BadType, match=r"^pull from 0"):
        local.pull(0, out=sparse)
    assert not table[:].any()
