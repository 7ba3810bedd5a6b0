"""Update rules that users write."""

import inspect
from collections.abc import Callable, Container
from typing import Any, TypeAlias

import numpy as np

from . import _arrays, _gpu
from ._errors import BadShape, BadType

Updater: TypeAlias = Callable[..., object]


class Adapter:
    """An updater, as `src/updater.rs` calls it.

    It gets PyTorch tensors for tables on a GPU and those that are in `torch_keys` at the time, and
    else NumPy's arrays.
    """

    def __init__(self, updater: Updater, torch_keys: Container[int | str] = ()) -> None:
        if not callable(updater):
            raise BadType(
                f"an updater must be a function of (key, pushed, stored), not {updater!r}"
            )
        self._updater, self._torch_keys = updater, torch_keys
        self._wants_ids = _has_parameter(updater, "ids")

    def on_host(
        self,
        key: int | str,
        shape: tuple[int, ...],
        dtype: str,
        pushed: bytearray,
        stored: bytearray,
        ids: bytearray,
    ) -> Any:
        """Update copies of the rows, and return the stored ones."""
        as_torch = key in self._torch_keys
        arrays = [_arrays.over(rows, shape, dtype, as_torch=as_torch) for rows in (pushed, stored)]
        keywords = {"ids": _id_array(ids, as_torch=as_torch)} if self._wants_ids else {}
        self._updater(key, *arrays, **keywords)
        return arrays[-1]

    def on_gpu(
        self,
        key: int | str,
        shape: tuple[int, ...],
        dtype: str,
        pushed: int,
        stored: int,
        ids: bytearray,
        device: int,
    ) -> None:
        """Update the rows at the address `stored`. Both addresses are lent for this call only."""
        with _gpu.updating(device):
            copies = [_gpu.over(rows, shape, dtype).clone() for rows in (pushed, stored)]
            keywords = {"ids": _id_array(ids, as_torch=True).cuda()} if self._wants_ids else {}
            self._updater(key, *copies, **keywords)
            new, old = copies[-1].detach(), _gpu.over(stored, shape, dtype)
            if (new.shape, new.dtype, new.device) != (old.shape, old.dtype, old.device):
                raise BadShape("the stored rows must keep their shape, dtype and device")
            old.copy_(new)


def _id_array(ids: bytearray, *, as_torch: bool) -> Any:
    return _arrays.over(ids, (len(ids) // np.int64().itemsize,), "int64", as_torch=as_torch)


def _has_parameter(function: Updater, name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # Native functions may have no signature.
        return False
