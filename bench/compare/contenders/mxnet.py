"""MXNet's distributed KVStore, which runs on ps-lite."""

import importlib
import os
from typing import Any

import numpy as np

from ..workloads import Dense, Sparse
from . import trials
from .member import Member
from .trials import Floats, Ids


def dense(mx: Any, workload: Dense) -> list[float]:
    """`pushpull` is the faster call. It leaves the sum in its input, whatever `out` says."""
    store = mx.kv.create("dist_sync")
    keys = list(range(len(workload.shapes)))
    arrays = [mx.nd.zeros(shape) for shape in workload.shapes]
    store.init(keys, arrays)

    def load(values: list[Floats]) -> None:
        for array, value in zip(arrays, values, strict=True):
            array[:] = value

    def step() -> None:
        store.pushpull(keys, arrays)
        mx.nd.waitall()

    def pulled() -> list[Floats]:
        return [array.asnumpy() for array in arrays]

    return trials.dense(workload, store.num_workers, load, step, pulled, in_place=True)


def sparse(mx: Any, workload: Sparse) -> list[float]:
    """The store takes only sorted, distinct ids, so merging and spreading are part of a step."""
    nd, shape = mx.nd, (workload.rows, workload.width)
    store = mx.kv.create("dist_async")
    store.set_optimizer(mx.optimizer.SGD(learning_rate=trials.LEARNING_RATE, lazy_update=True))
    initial = trials.initial_table(*shape), np.arange(workload.rows)
    store.init(0, nd.sparse.row_sparse_array(initial, shape))
    del initial
    fetched = nd.sparse.zeros("row_sparse", shape)
    gradients, ones = nd.array(trials.gradients(workload)), nd.ones(workload.batch)
    rows = nd.empty(gradients.shape)

    def step(ids: Ids) -> Any:
        distinct, places, counts = np.unique(ids, return_inverse=True, return_counts=True)
        row_ids = nd.array(distinct, dtype="int64")
        store.row_sparse_pull(0, out=fetched, row_ids=row_ids)
        nd.take(fetched.data, nd.array(places, dtype="int64"), out=rows)
        if workload.pushes:
            rows.wait_to_read()  # Gradients would be computed from them.
            # Its fastest way to sum repeats is a sparse product. NumPy sorts 16 bits by radix.
            order = np.argsort(places.astype(np.min_scalar_type(len(ids))), kind="stable")
            starts = np.append(0, np.cumsum(counts))
            merge = nd.sparse.csr_matrix((ones, order, starts), (len(distinct), len(ids)))
            sums = nd.sparse.dot(merge, gradients)
            store.push(0, nd.sparse.row_sparse_array((sums, row_ids), shape))
        nd.waitall()
        return rows

    return trials.sparse(workload, step, nd.NDArray.asnumpy)


def main(member: Member) -> None:
    os.environ.update(
        DMLC_ROLE=member.role,
        DMLC_NUM_WORKER=str(member.job.roles["worker"]),
        DMLC_NUM_SERVER=str(member.job.roles["server"]),
        DMLC_PS_ROOT_URI="127.0.0.1",
        DMLC_PS_ROOT_PORT="9400",
        DMLC_NODE_HOST="127.0.0.1",
        DMLC_INTERFACE="lo",
    )
    # In a server or a scheduler, this serves until the job ends, and then exits.
    mx = importlib.import_module("mxnet")
    match member.job.workload:
        case Dense() as workload:
            member.report({"step": dense(mx, workload)})
        case Sparse() as workload:
            member.report({"step": sparse(mx, workload)})


if __name__ == "__main__":
    main(Member.this())
