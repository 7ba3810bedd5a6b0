"""PyTorch's sparse COO tensors, as the ids and rows of a push."""

import sys
from typing import Any

from . import _gpu
from ._arrays import is_torch
from ._errors import BadShape, BadType


def split(value: Any, shape: tuple[int, ...], stream: Any) -> tuple[Any, Any] | None:
    """The ids and rows of a sparse tensor for a table of this shape, or None for any other value.

    They are views if only the first axis is sparse, as in an embedding's gradient.
    """
    if not is_torch(value) or not str(value.layout).startswith("torch.sparse"):
        return None
    if not value.is_sparse:
        raise BadType(f"the tensor's layout is {value.layout}; convert it with to_sparse_coo()")
    if value.shape != shape:
        raise BadShape(
            f"the tensor has shape {tuple(value.shape)}, but the table has shape {shape}"
        )
    if value.sparse_dim() == 0:
        raise BadShape("the tensor has no sparse axis; convert it with to_dense()")
    value = value.detach()
    indices, values = value._indices(), value._values()
    if value.sparse_dim() == 1:
        return indices[0], values
    _gpu.follow(value, stream)
    ids, places = indices[0].unique(return_inverse=True)
    rows = sys.modules["torch"].zeros((len(ids), *shape[1:]), dtype=value.dtype, device=ids.device)
    return ids, rows.index_put_((places, *indices[1:]), values, accumulate=True)
