"""DGL's KVServer and KVClient, which are what a DistTensor calls.

A worker reads and writes its own machine's rows in shared memory, with no lock and no server. So on
shm there is one machine. On TCP a second one owns the data, and the worker's has one unused row.
"""

import math
import os
from typing import Any

import numpy as np
import torch
from dgl import distributed
from dgl.distributed.graph_partition_book import RangePartitionBook

from ..workloads import Dense, Sparse
from . import trials
from .member import Member
from .trials import Floats, Ids


def descend(tables: Any, name: str, ids: Any, gradients: Any) -> None:
    tables[name].index_add_(0, ids, gradients, alpha=-trials.LEARNING_RATE)


def assign(tables: Any, name: str, ids: Any, rows: Any) -> None:
    """For one very wide row, a copy is much faster than the default handler's indexing."""
    tables[name][ids.item()].copy_(rows[0])


def dense(client: Any, workload: Dense, first_id: int) -> list[float]:
    """Each key is one row. A push assigns, since DGL cannot sum a round."""
    names = [str(key) for key in range(len(workload.shapes))]
    ids = torch.tensor([first_id])
    pushed, pulled = {}, {}
    if workload.name != "latency":
        for name in names:
            client.register_push_handler(name, assign)

    def load(values: list[Floats]) -> None:
        for name, value in zip(names, values, strict=True):
            pushed[name] = torch.from_numpy(value).view(1, -1)

    def step() -> None:
        for name in names:
            client.push(name, ids, pushed[name])
        for name in names:
            pulled[name] = client.pull(name, ids)

    return trials.dense(workload, 1, load, step, lambda: [pulled[name].numpy() for name in names])


def sparse(client: Any, workload: Sparse, first_id: int) -> list[float]:
    """Merging repeated ids pays only where it saves sending them."""
    client.register_push_handler("table", descend)
    gradients = torch.ones(workload.batch, workload.width)
    is_remote = first_id > 0

    def pull(ids: Ids) -> Any:
        return client.pull("table", torch.from_numpy(ids + first_id if is_remote else ids))

    def step_in_place(ids: Ids) -> Any:
        rows = pull(ids)
        client.push("table", torch.from_numpy(ids), gradients)
        return rows

    def step_merged(ids: Ids) -> Any:
        distinct, places = map(torch.from_numpy, np.unique(ids + first_id, return_inverse=True))
        rows = client.pull("table", distinct).index_select(0, places)
        sums = torch.zeros(len(distinct), workload.width).index_add_(0, places, gradients)
        client.push("table", distinct, sums)
        return rows

    step = step_merged if is_remote else step_in_place
    return trials.sparse(workload, step if workload.pushes else pull)


def serve(member: Member, machines: str, book: Any) -> None:
    server = distributed.KVServer(member.rank, machines, 1, 1)
    policy = distributed.PartitionPolicy("node", book)
    server.add_part_policy(policy)
    tables = {}
    match member.job.workload:
        case Dense(shapes=shapes):
            tables = {str(key): torch.zeros(1, math.prod(s)) for key, s in enumerate(shapes)}
        case Sparse(width=width):
            tables = {"table": torch.empty(policy.get_part_size(), width)}
            for part, initial in trials.initial_parts(policy.get_part_size(), width):
                tables["table"][part] = torch.from_numpy(initial)
    while tables:
        name, table = tables.popitem()
        if member.rank == 0:
            server.init_data(name, policy.policy_str, table)
        else:  # It would name its shared memory as the first machine does.
            server.init_data(name, policy.policy_str)
            server.data_store[name] = table
        del table
    state = distributed.ServerState(server, None, book)
    distributed.start_server(member.rank, machines, 1, 1, state)


def main(member: Member) -> None:
    os.environ.update(DGL_DIST_MODE="distributed", DGL_NUM_SERVER="1")
    workload, first_id = member.job.workload, int(member.job.transport == "tcp")
    end = first_id + (workload.rows if isinstance(workload, Sparse) else 1)
    ranges = np.array([(0, first_id), (first_id, end)] if first_id else [(0, end)])
    edge = ("_N", "_E", "_N")
    book = RangePartitionBook(
        member.rank, len(ranges), {"_N": ranges}, {edge: ranges}, {"_N": 0}, {edge: 0}
    )
    machines = member.folder / f"machines-{member.role}-{member.rank}"
    machines.write_text("".join(f"127.0.0.1 {9400 + 100 * n}\n" for n in range(len(ranges))))
    if member.role == "server":
        serve(member, str(machines), book)
        return

    distributed.initialize(str(machines))
    client = distributed.kvstore.get_kvstore()
    client.map_shared_data(book)
    match workload:
        case Dense():
            member.report({"step": dense(client, workload, first_id)})
        case Sparse():
            member.report({"step": sparse(client, workload, first_id)})
    client.barrier()


if __name__ == "__main__":
    main(Member.this())
