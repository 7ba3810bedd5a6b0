"""What NumPy and PyTorch do to rows of an array of their own, in each form that may be fastest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..workloads import Array
from .trials import LEARNING_RATE, Floats, Ids


@dataclass(frozen=True)
class Form:
    name: str
    step: Callable[[Any], Any]
    prepare: Callable[[Ids], Any] = lambda ids: ids
    """Turns a step's ids into its input. It is not timed."""
    threads: int = 1


def forms(workload: Array, table: Floats, gradients: Floats) -> list[Form]:
    """All of them work on `table` itself."""
    shape = "(n,)" if table.ndim == 1 else f"(n, {workload.width})"
    if workload.operation == "pull":
        out = np.empty_like(gradients)
        return [
            Form(f"NumPy take: {shape}", lambda ids: table.take(ids, 0)),
            Form(f"NumPy take: {shape}, out=", lambda ids: table.take(ids, 0, out)),
            # It checks no ids, and so it need not go through a buffer.
            Form(f"NumPy take: {shape}, out=, clip", lambda ids: table.take(ids, 0, out, "clip")),
        ]
    tensors = torch.from_numpy(table), torch.from_numpy(gradients)
    form = _index_add(*tensors) if workload.operation == "push" else _optimize(workload, *tensors)
    return [Form(f"{form.name}: {shape}, threads={n}", form.step, form.prepare, n) for n in (1, 2)]


def _index_add(table: Any, gradients: Any) -> Form:
    return Form("index_add_", lambda ids: table.index_add_(0, ids, gradients), torch.from_numpy)


def _optimize(workload: Array, table: Any, gradients: Any) -> Form:
    """The gradient is as `Embedding(sparse=True)` leaves it: unsorted, and with its repeats."""
    torch.sparse.check_sparse_tensor_invariants.disable()
    weights = torch.nn.Parameter(table)
    kind = torch.optim.Adagrad if workload.operation == "adagrad" else torch.optim.SparseAdam
    optimizer = kind([weights], lr=LEARNING_RATE)

    def prepare(ids: Ids) -> Any:
        return torch.sparse_coo_tensor(torch.from_numpy(ids)[None], gradients, table.shape)

    def step(gradient: Any) -> None:
        weights.grad = gradient
        optimizer.step()

    return Form(f"torch {kind.__name__}", step, prepare)
