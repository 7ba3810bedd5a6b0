"""Update rules that users write."""

import inspect
from collections.abc import Callable, Container
from typing import Any, TypeAlias

import numpy as np

from . import _arrays
from ._errors import BadType

Updater: TypeAlias = Callable[..., object]


def adapt(updater: Updater, torch_keys: Container[int | str] = ()) -> Callable[..., Any]:
    """Wrap `updater` for `src/updater.rs`, which passes bytes and takes back the stored rows.

    It gets PyTorch tensors for the tables that are in `torch_keys` at the time, and else NumPy's.
    """
    if not callable(updater):
        raise BadType(f"an updater must be a function of (key, pushed, stored), not {updater!r}")
    wants_ids = _has_parameter(updater, "ids")

    def adapter(
        key: int | str,
        shape: tuple[int, ...],
        dtype: str,
        pushed: bytearray,
        stored: bytearray,
        ids: bytearray,
    ) -> Any:
        as_torch = key in torch_keys
        arrays = [_arrays.over(rows, shape, dtype, as_torch=as_torch) for rows in (pushed, stored)]
        if wants_ids:
            count = len(ids) // np.int64().itemsize
            updater(key, *arrays, ids=_arrays.over(ids, (count,), "int64", as_torch=as_torch))
        else:
            updater(key, *arrays)
        return arrays[-1]

    return adapter


def _has_parameter(function: Updater, name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # Native functions may have no signature.
        return False
