"""PyTorch's all_reduce on gloo: in place, in buckets of 25 MiB, as DistributedDataParallel does."""

import math
import os

import torch
from torch import distributed

from ..workloads import Dense
from . import trials
from .member import Member
from .trials import Floats

_BUCKET = (25 << 20) // 4


def dense(workload: Dense, workers: int) -> list[float]:
    sizes = [math.prod(shape) for shape in workload.shapes]
    flat = torch.zeros(sum(sizes))
    buckets, tensors = flat.split(_BUCKET), [part.numpy() for part in flat.split(sizes)]

    def load(values: list[Floats]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            tensor[:] = value.ravel()

    def step() -> None:
        for call in [distributed.all_reduce(bucket, async_op=True) for bucket in buckets]:
            call.wait()

    return trials.dense(workload, workers, load, step, lambda: tensors, in_place=True)


def main(member: Member) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    workload, workers = member.job.workload, member.job.roles["worker"]
    assert isinstance(workload, Dense)
    root = "tcp://127.0.0.1:9400"
    distributed.init_process_group("gloo", root, rank=member.rank, world_size=workers)
    member.report({"step": dense(workload, workers)})
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Member.this())
