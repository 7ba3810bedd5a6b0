"""The least parameter server that PyTorch's RPC allows. It keeps a dense push, and sums nothing."""

import os
from typing import Any

import numpy as np
import torch
from torch.distributed import rpc

from ..workloads import Dense, Sparse
from . import trials
from .member import Member
from .trials import Floats, Ids

# The server's. A remote call can reach only what is global.
_tables: dict[int | str, Any] = {}


def swap(key: int, value: Any) -> Any:
    _tables[key] = value
    return value


def gather(ids: Any) -> Any:
    return _tables["table"].index_select(0, ids)


def descend(ids: Any, gradients: Any) -> None:
    _tables["table"].index_add_(0, ids, gradients, alpha=-trials.LEARNING_RATE)


def dense(workload: Dense) -> list[float]:
    pushed: list[Any] = []
    pulled: list[Any] = []

    def load(values: list[Floats]) -> None:
        pushed[:] = map(torch.from_numpy, values)

    def step() -> None:
        calls = [rpc.rpc_async("server", swap, entry) for entry in enumerate(pushed)]
        pulled[:] = [call.wait() for call in calls]

    return trials.dense(workload, 1, load, step, lambda: [tensor.numpy() for tensor in pulled])


def sparse(workload: Sparse) -> list[float]:
    gradients = torch.ones(workload.batch, workload.width)

    def pull(ids: Ids) -> Any:
        return rpc.rpc_sync("server", gather, (torch.from_numpy(ids),))

    def step(ids: Ids) -> Any:
        """It waits for its push, since calls are not ordered."""
        distinct, places = map(torch.from_numpy, np.unique(ids, return_inverse=True))
        rows = rpc.rpc_sync("server", gather, (distinct,)).index_select(0, places)
        sums = torch.zeros(len(distinct), workload.width).index_add_(0, places, gradients)
        rpc.rpc_sync("server", descend, (distinct, sums))
        return rows

    return trials.sparse(workload, step if workload.pushes else pull)


def main(member: Member) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    workload, is_worker = member.job.workload, member.role == "worker"
    if isinstance(workload, Sparse) and not is_worker:
        _tables["table"] = torch.from_numpy(trials.initial_table(workload.rows, workload.width))
    on_tcp = member.job.transport == "tcp"
    options = rpc.TensorPipeRpcBackendOptions(
        init_method="tcp://127.0.0.1:9400",
        num_worker_threads=4,
        _transports=["uv"] if on_tcp else ["shm", "uv"],
        _channels=["basic"] if on_tcp else ["cma", "basic"],
    )
    rpc.init_rpc(member.role, rank=int(is_worker), world_size=2, rpc_backend_options=options)
    match workload:
        case Dense() if is_worker:
            member.report({"step": dense(workload)})
        case Sparse() if is_worker:
            member.report({"step": sparse(workload)})
    rpc.shutdown()


if __name__ == "__main__":
    main(Member.this())
