"""Rowire, through its Python package and on its default settings."""

from typing import Any

import numpy as np

import rowire

from ..workloads import Dense, Sparse
from . import trials
from .member import Member
from .trials import Floats, Ids


def settings(member: Member) -> dict[str, Any]:
    roles = member.job.roles
    return {"root": "127.0.0.1:9400", "workers": roles["worker"], "servers": roles["server"]}


def dense(store: rowire.Store, workload: Dense) -> list[float]:
    keys = list(range(len(workload.shapes)))
    pulled = [np.zeros(shape, np.float32) for shape in workload.shapes]
    pushed: list[Floats] = []
    store.init(keys, pulled)

    def load(values: list[Floats]) -> None:
        pushed[:] = values

    def step() -> None:
        store.pushpull(keys, pushed, out=pulled)

    return trials.dense(workload, store.num_workers, load, step, lambda: pulled)


def sparse(store: rowire.Store, workload: Sparse) -> list[float]:
    shape = workload.rows, workload.width
    table = store.init("table", shape=shape, update=rowire.SGD(trials.LEARNING_RATE))
    for part, initial in trials.initial_parts(*shape):
        table[part] = initial
    gradients = trials.gradients(workload)
    rows = np.empty_like(gradients)

    def step(ids: Ids) -> Floats:
        store.pull("table", ids=ids, out=rows)
        if workload.pushes:
            store.push("table", gradients, ids=ids)
        return rows

    return trials.sparse(workload, step)


def main(member: Member) -> None:
    if member.role == "server":
        rowire.serve(server_id=member.rank, **settings(member))
        return
    worker = {"rank": member.rank, "transport": member.job.transport, **settings(member)}
    match member.job.workload:
        case Dense() as workload:
            with rowire.create("dist_sync", **worker) as store:
                member.report({"step": dense(store, workload)})
        case Sparse() as workload:
            with rowire.create("dist_async", **worker) as store:
                member.report({"step": sparse(store, workload)})


if __name__ == "__main__":
    main(Member.this())
