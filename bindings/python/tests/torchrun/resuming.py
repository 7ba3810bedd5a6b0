"""Trains once to the end, and then again with a worker killed. Each run prints its result."""

import os
import signal

import torch

import rowire
from rowire.torch import Embedding, Optimizer


def train(kv, name, fatal_step=None):
    table = kv.init(name, shape=(64, 4), fill=rowire.Normal(0, 1, seed=0), partition="range")
    module = Embedding(table)
    optimizer = Optimizer(module, rowire.Adam(0.1))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    first = 0
    if os.path.exists(f"{name}.pt"):
        first, optimizer_state, scheduler_state = torch.load(f"{name}.pt")
        kv.load(f"{name}-{first}")
        optimizer.load_state_dict(optimizer_state)
        scheduler.load_state_dict(scheduler_state)
    for step in range(first, 12):
        ids = torch.randint(64, (16,), generator=torch.Generator().manual_seed(2 * step + kv.rank))
        loss = (module(ids) - 1).square().sum()
        if (step, kv.rank) == (fatal_step, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % 5 == 4:
            kv.save(f"{name}-{step + 1}")
            if kv.rank == 0:
                torch.save((step + 1, optimizer.state_dict(), scheduler.state_dict()), f"{name}.pt")
    if kv.rank == 0:
        print(first, table[:].tobytes().hex())


if __name__ == "__main__":
    with rowire.create("dist_sync", deterministic=True) as store:
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            train(store, "whole")
            train(store, "cut", fatal_step=7)
        else:
            train(store, "cut")
