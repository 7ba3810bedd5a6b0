"""Checks for two ranks under torchrun. They share one job, since each start takes seconds."""

import copy
import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_wrapper
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import rowire
from rowire.torch import Embedding, HookState, Optimizer, allreduce_hook

ROWS, WIDTH = 40, 64


def seeded(*numbers):
    return torch.Generator().manual_seed(hash(numbers) % 2**32)


def ids_of(step, rank):
    return torch.randint(ROWS, (3, 5), generator=seeded(step, rank))


def hooked(kv, model, hook=allreduce_hook, **options):
    model = DDP(copy.deepcopy(model), bucket_cap_mb=0.01, **options)
    model.register_comm_hook(HookState(kv), hook)
    return model


class Layers(torch.nn.Module):
    """Several buckets' worth, of which a forward pass may skip some."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, skipped=()):
        for index, layer in enumerate(self.layers):
            x = x if index in skipped else layer(x).tanh()
        return x.square().mean()


def two_ranks_track_one_nn_embedding(kv):
    for rule, reference in [
        (rowire.SGD(0.1), torch.optim.SGD),
        (rowire.Adagrad(0.1), torch.optim.Adagrad),
        (rowire.Adam(0.1), torch.optim.SparseAdam),
    ]:
        theirs = torch.nn.Embedding(ROWS, 4, padding_idx=0, sparse=True)
        ours = Embedding(kv.init(reference.__name__, theirs.weight, partition="hash"), 0)
        for module, optimizer, ranks in [
            (ours, Optimizer(ours, rule), [kv.rank]),
            (theirs, reference(theirs.parameters(), lr=0.1), [0, 1]),
        ]:
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
            for step in range(10):
                optimizer.zero_grad()
                for rank in ranks:
                    if (step, rank) != (4, 1):
                        (module(ids_of(step, rank)) - 5).square().sum().backward()
                optimizer.step()
                scheduler.step()
        assert_close(ours(torch.arange(ROWS)), theirs.weight)


def the_hook_matches_gloo(kv):
    for options in [
        {},
        {"gradient_as_bucket_view": True},
        {"static_graph": True},
        {"find_unused_parameters": True},
    ]:
        model = Layers()
        pair = hooked(kv, model, **options), DDP(model, bucket_cap_mb=0.01, **options)
        for each in pair:
            optimizer = torch.optim.SGD(each.parameters(), 0.5)
            for step in range(4):
                x = torch.randn(2, 8, WIDTH, generator=seeded(step, kv.rank))
                skipped = (3, kv.rank) if "find_unused_parameters" in options else ()
                optimizer.zero_grad()
                if step >= 2:
                    with each.no_sync():
                        each(x[0], skipped).backward()
                each(x[1], skipped).backward()
                optimizer.step()
        assert_close(*([(p, p.grad) for p in each.parameters()] for each in pair))


def rebuilt_buckets_leave_no_tables_and_survive_a_load(kv):
    before, x = set(kv.keys()), torch.full((WIDTH,), float(kv.rank))
    model = DDP(Layers(), bucket_cap_mb=0.01)
    model.register_comm_hook(HookState(kv), allreduce_hook)
    layouts = []
    kv.save("checkpoint")
    for _ in range(2):
        model(x).backward()
        layouts.append(set(kv.keys()) - before)
    assert layouts[0] != layouts[1]
    assert sum(len(kv.table(key)) for key in layouts[1]) == 4 * (WIDTH + 1) * WIDTH
    twice = [parameter.grad.clone() for parameter in model.parameters()]
    assert kv.load("checkpoint").untouched == []
    kv.save("checkpoint")
    assert layouts[1].isdisjoint(kv.load("checkpoint").keys)
    model.zero_grad()
    model(x).backward()
    assert_close([2 * parameter.grad for parameter in model.parameters()], twice)


def a_bucket_is_averaged_while_backward_goes_on(kv):
    averaged, waits = threading.Event(), []

    def hook(state, bucket):
        future = allreduce_hook(state, bucket)
        future.add_done_callback(lambda _: averaged.set())
        return future

    model = hooked(kv, Layers(), hook)
    model(torch.ones(WIDTH)).backward()
    averaged.clear()
    model.module.layers[0].weight.register_hook(lambda _: waits.append(averaged.wait(30)))
    model(torch.ones(WIDTH)).backward()
    assert waits == [True]


def pytorchs_compression_wraps_the_hook(kv):
    model = hooked(kv, torch.nn.Linear(1, 1), fp16_compress_wrapper(allreduce_hook))
    model(torch.tensor([kv.rank + 1.0])).backward()
    assert model.module.weight.grad.item() == 1.5


def an_embedding_trains_inside_ddp(kv):
    theirs = torch.nn.Sequential(torch.nn.Embedding(ROWS, WIDTH), Layers())
    table = kv.init("inside", theirs[0].weight, reduce="mean")
    ours = hooked(kv, torch.nn.Sequential(Embedding(table), theirs[1]))
    for model, optimizers in [(ours, [Optimizer(ours, rowire.SGD(9))]), (DDP(theirs), [])]:
        optimizers.append(torch.optim.SGD(model.parameters(), 9))
        for step in range(4):
            model(ids_of(step, kv.rank)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert_close([table[torch.arange(ROWS)], *ours.parameters()], list(theirs.parameters()))


def the_hook_refuses_what_it_cannot_average(kv):
    with rowire.create("local") as local, pytest.raises(rowire.BadValue, match="has 2 ranks"):
        HookState(local)
    with pytest.raises(rowire.BadType, match="takes a store"):
        HookState(None)
    model = hooked(kv, torch.nn.Embedding(2, 2, sparse=True))
    with pytest.raises(RuntimeError, match="no sparse gradients"):
        model(torch.tensor([0])).sum().backward()


def a_lost_worker_fails_the_backward_pass(kv):
    """It ends the store, so it comes last."""
    model, x = hooked(kv, Layers()), torch.ones(WIDTH)
    for _ in range(2):
        model(x).backward()
    loss = model(x)
    if kv.rank == 0:
        model.module.layers[0].weight.register_hook(lambda _: dist.barrier())
        with pytest.raises(RuntimeError, match="PeerLost"), kv:
            loss.backward()
    else:
        dist.barrier()  # Rank 0 has buckets under way by now.
        with pytest.raises(OSError, match="gave up"), kv:
            raise OSError("gave up")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    store = rowire.create("dist_sync", timeout=60)
    for check in [
        two_ranks_track_one_nn_embedding,
        the_hook_matches_gloo,
        rebuilt_buckets_leave_no_tables_and_survive_a_load,
        a_bucket_is_averaged_while_backward_goes_on,
        pytorchs_compression_wraps_the_hook,
        an_embedding_trains_inside_ddp,
        the_hook_refuses_what_it_cannot_average,
        a_lost_worker_fails_the_backward_pass,
    ]:
        torch.manual_seed(0)
        check(store)
    dist.barrier()
    dist.destroy_process_group()
    os.write(1, b"passed\n")
