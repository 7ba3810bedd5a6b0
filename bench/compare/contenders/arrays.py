"""Rowire and a rival's array in one process. They take turns on the same ids, and must agree."""

import math
import mmap
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch

import rowire

from .. import Failure
from ..workloads import Array, Shape
from . import rivals, trials
from .member import Member, timed
from .rowire import settings
from .trials import LEARNING_RATE, Floats, Ids

# OpenMP's threads spin for 0.2 s after their work, on the core that the server needs.
_SETTLE_SECONDS = 0.25
_RULES: dict[str, rowire.Optimizer | str] = {
    "pull": "assign",
    "push": "add",
    "adagrad": rowire.Adagrad(LEARNING_RATE),
    "adam": rowire.Adam(LEARNING_RATE),
}


def contest(
    workload: Array, row: Shape, stores: Mapping[str, rowire.Store]
) -> Iterator[tuple[str, list[float]]]:
    """Yield who took each turn and the seconds of its steps, with rows of this shape."""
    random = np.random.default_rng(1)
    array = trials.initial_table(workload.rows, workload.width).reshape(-1, *row)
    array /= 4096  # Below 1, where a lost update is far larger than any rounding.
    gradients = random.integers(1, 9, (workload.batch, *row)).astype(np.float32) / np.float32(8)
    steps = {}
    for name, store in stores.items():
        store.init("table", array, update=_RULES[workload.operation])
        steps[name] = _step(workload, store, gradients)

    forms = rivals.forms(workload, array, gradients)
    for ids in _every_page(workload):
        forms[0].step(forms[0].prepare(ids))
        for step in steps.values():
            step(ids)

    for form in forms * workload.turns:
        size = (workload.warmup + workload.steps, workload.batch)
        batches = random.integers(workload.rows, size=size)
        torch.set_num_threads(form.threads)
        yield form.name, timed(form.step, map(form.prepare, batches), workload.warmup)
        if form.threads > 1:
            time.sleep(_SETTLE_SECONDS)
        for name, step in steps.items():
            yield name, timed(step, batches, workload.warmup)

    ids = batches[-1]
    is_pull = workload.operation == "pull"
    tolerance = 0 if is_pull or workload.operation == "push" else LEARNING_RATE / 1000
    for name, store in stores.items():
        found = steps[name](ids) if is_pull else store.pull("table", ids=ids)
        if not np.abs(found - array[ids]).max() <= tolerance:
            raise Failure(f"wrong answer: {name} and the array differ")
        store.delete("table")


def _every_page(workload: Array) -> list[Ids]:
    """Batches that touch all of an optimizer's state, unless one of random ids nearly would."""
    ids = np.arange(0, workload.rows, mmap.PAGESIZE // (4 * workload.width))
    if len(ids) <= workload.batch:
        return []
    return list(np.resize(ids, (math.ceil(len(ids) / workload.batch), workload.batch)))


def _step(workload: Array, store: rowire.Store, gradients: Floats) -> Callable[[Ids], Floats]:
    out = np.empty_like(gradients)

    def pull(ids: Ids) -> Floats:
        store.pull("table", ids=ids, out=out)
        return out

    def push(ids: Ids) -> Floats:
        """A pull waits until the pushes before it are applied."""
        store.push("table", gradients, ids=ids)
        store.pull("table", ids=ids[-1:], out=out[:1])
        return out

    return pull if workload.operation == "pull" else push


def main(member: Member) -> None:
    if member.role == "server":
        rowire.serve(**settings(member))
        return
    workload = member.job.workload
    assert isinstance(workload, Array)
    seconds = defaultdict[str, list[float]](list)
    with (
        rowire.create("local") as local,
        rowire.create("dist_async", transport="shm", **settings(member)) as remote,
    ):
        stores = {"array-local": local, "array-shm": remote}
        for row in [(), (1,)] if workload.width == 1 else [(workload.width,)]:
            for name, turn in contest(workload, row, stores):
                seconds[name] += turn
    member.report(seconds)


if __name__ == "__main__":
    main(Member.this())
