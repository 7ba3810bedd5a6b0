"""A module whose weights are a table."""

import copy
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from .._errors import BadRowId, BadShape, BadType
from .._table import Table
from ._prefetch import Prefetches

# Gradients with fewer rows than this are not worth coalescing.
_FEW_ROWS = 1 << 14


class Embedding(torch.nn.Module):
    """Like `torch.nn.Embedding(sparse=True)`, with its rows in a table.

    The module has no parameters, so `state_dict`, `to` and `DistributedDataParallel` pass it by.
    Copies of it share the table.

    Args:
        table: A floating-point table. Its update rule is what `step` applies.
        padding_idx: A row that is read as stored and gets no gradient. It may count from the end.
    """

    def __init__(self, table: Table, padding_idx: int | None = None) -> None:
        super().__init__()
        self._dtype = _check_table(table)
        self.table = table
        self.padding_idx = _check_padding(padding_idx, len(table))
        # Autograd's stand-in for the table. It stores one element, and its `grad` is sparse.
        self._leaf = self._stand_in("cpu").requires_grad_()
        self._is_placed = False
        self._coalesce_at = _FEW_ROWS
        self._prefetches = Prefetches()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Return a row for each of `ids`, on their device and in the table's dtype."""
        pull = functools.partial(self._pull, _check_ids(ids))
        if not (torch.is_grad_enabled() and self._leaf.requires_grad):
            return pull()
        if not self._is_placed:  # Only once, since a graph expects its leaves to stay put.
            self._leaf.data, self._is_placed = self._stand_in(ids.device), True
        self._bound_gradient()
        return _Lookup.apply(self._leaf, ids, self.padding_idx, pull)

    def prefetch(self, ids: torch.Tensor) -> None:
        """Start pulling the rows for a later `forward` of equal ids.

        Called before `step`, it does not wait for that round, and the rows will be one step old.
        A prefetch that is still unused at the second `step` after it is dropped.
        """
        self._prefetches.start(self.table, _check_ids(ids))

    def step(self) -> None:
        """Push the gradients of all lookups since the last step as one round, and drop them.

        Without any, the round is empty. In a sync job every worker calls it equally often.
        """
        push_round([self])

    @property
    def grad(self) -> torch.Tensor | None:
        """What `step` would push, as a sparse COO tensor. It is float32 for a 16-bit table."""
        return self._leaf.grad

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that have not been pushed."""
        self._leaf.grad = None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze the module, or thaw it. Lookups of a frozen one keep nothing."""
        self._leaf.requires_grad_(requires_grad)
        return self

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table!r}{padding}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A copy of the handle would be a guest's, which may not push.
        memo[id(self.table)] = self.table
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.zero_grad()
        return twin

    def _stand_in(self, device: torch.device | str) -> torch.Tensor:
        dtype = torch.promote_types(self._dtype, torch.float32)
        return torch.zeros((), dtype=dtype, device=device).expand(self.table.shape).detach()

    def _pull(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self._prefetches.take(ids)
        return self.table[ids] if rows is None else rows

    def _bound_gradient(self) -> None:
        """Autograd appends rows without end. Sum the repeats whenever their number has doubled."""
        if self.grad is None:
            self._coalesce_at = _FEW_ROWS
        elif self.grad._nnz() > self._coalesce_at:
            self._leaf.grad = self.grad.coalesce()
            self._coalesce_at = max(_FEW_ROWS, 2 * self._leaf.grad._nnz())


def push_round(modules: Sequence[Embedding]) -> None:
    """Push the gradients of modules that share a table as one round, and drop them."""
    table, dtype = modules[0].table, modules[0]._leaf.dtype
    grads = [module.grad for module in modules if module.grad is not None]
    ids = [grad._indices()[0] for grad in grads]
    rows = [grad._values() for grad in grads]
    if not grads:
        ids = [torch.empty(0, dtype=torch.int64, device="cpu")]
        rows = [torch.empty((0, *table.shape[1:]), dtype=dtype, device="cpu")]
    # A push that raises may still count, and must not be repeated.
    for module in modules:
        module.zero_grad()
        module._prefetches.age()
    table._connected().push(table.key, rows, ids=ids)


class _Lookup(torch.autograd.Function):
    """The rows come from a call, since PyTorch forbids changing an input that is passed through."""

    @staticmethod
    def forward(
        ctx: Any,
        leaf: torch.Tensor,
        ids: torch.Tensor,
        padding_idx: int | None,
        pull: Callable[[], torch.Tensor],
    ) -> torch.Tensor:
        rows = pull()
        # A copy, so that the caller may refill its ids before the backward pass.
        ctx.save_for_backward(ids.to(torch.int64, copy=True).reshape(-1))
        ctx.leaf, ctx.padding_idx = leaf, padding_idx
        return rows

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        (ids,), leaf = ctx.saved_tensors, ctx.leaf
        rows = grad.detach().reshape(len(ids), *leaf.shape[1:])
        if ctx.padding_idx is not None:
            kept = ids != ctx.padding_idx
            ids, rows = ids[kept], rows[kept]
        # Other nodes may be given the same `grad`, and a GradScaler changes ours in place.
        is_shared = ctx.padding_idx is None
        rows = rows.to(leaf, copy=is_shared, memory_format=torch.contiguous_format)
        indices = ids.to(leaf.device)[None]
        sparse = torch.sparse_coo_tensor(indices, rows, leaf.shape, check_invariants=False)
        return sparse, None, None, None


def _check_table(table: Table) -> torch.dtype:
    if not isinstance(table, Table):
        raise BadType(f"an Embedding takes a table from kv.init or kv.table, not {table!r}")
    if not table.shape:
        raise BadShape(f"an Embedding needs a table with rows, but {table!r} is a scalar")
    dtype = getattr(torch, str(table.dtype))
    if not dtype.is_floating_point:
        raise BadType(f"an Embedding needs floating-point rows; index {table!r} directly instead")
    return dtype


def _check_padding(padding_idx: object, rows: int) -> int | None:
    if padding_idx is None:
        return None
    if not isinstance(padding_idx, numbers.Integral):
        raise BadType(f"padding_idx must be an int or None, not {padding_idx!r}")
    if not -rows <= int(padding_idx) < rows:
        raise BadRowId(f"padding_idx {padding_idx} is out of range (the table has {rows} rows)")
    return int(padding_idx) % rows


def _check_ids(ids: torch.Tensor) -> torch.Tensor:
    if not isinstance(ids, torch.Tensor):
        raise BadType(f"ids must be a tensor, not {type(ids).__name__}; use torch.as_tensor")
    return ids.detach()
