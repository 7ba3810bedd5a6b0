"""Making arrays: results, and stand-ins for what `src/tensor/` cannot view where it lies."""

import functools
import numbers
import operator
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import BadRowId, BadShape, BadType, BadValue


def is_torch(thing: object, kind: str = "Tensor") -> bool:
    """Whether this is an instance of `torch.<kind>`. PyTorch is never imported to find out."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, getattr(torch, kind, ()))


def dtype_name(dtype: Any) -> str:
    """The name of NumPy's or PyTorch's dtype, or of anything that NumPy takes for one."""
    if is_torch(dtype, "dtype"):
        return str(dtype).removeprefix("torch.")
    try:
        return str(np.dtype(dtype).name)
    except (TypeError, ValueError):
        return str(dtype)  # It is "bfloat16", or the engine will list the choices.


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise BadType("NumPy has no bfloat16; install ml_dtypes, or use PyTorch tensors") from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def shape_tuple(shape: Any) -> tuple[int, ...]:
    try:
        axes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise BadType(f"a shape must be made of integers, not {shape!r}") from None
    if not all(0 <= axis <= sys.maxsize for axis in axes):
        raise BadShape(f"the shape {axes} has an axis that is negative or too large")
    return axes


def empty(shape: tuple[int, ...], dtype: str, like: Any) -> Any:
    """A PyTorch tensor on the device of `like` if that is one, and otherwise a NumPy array."""
    if like is not None and is_torch(like):
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)
    return np.empty(shape, numpy_dtype(dtype))


def over(memory: Any, shape: tuple[int, ...], dtype: str, *, as_torch: bool = False) -> Any:
    """An array that views `memory`, and keeps it alive."""
    if not as_torch:
        return np.frombuffer(memory, numpy_dtype(dtype)).reshape(shape)
    torch = sys.modules["torch"]
    if 0 in shape:  # PyTorch takes no empty buffer.
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    return torch.frombuffer(memory, dtype=getattr(torch, dtype)).reshape(shape)


def from_values(values: Any, dtype: str | None) -> Any:
    """A tensor of these values. Lists and numbers take `dtype`, unless it cannot hold them."""
    array = _to_array(values)
    if dtype is None or not isinstance(values, list | tuple | range | numbers.Number):
        return array
    if isinstance(values, list | tuple) and values and getattr(values[0], "ndim", 0) > 0:
        return array  # Rows that are arrays have a dtype of their own.
    wanted = numpy_dtype(dtype)
    if wanted.kind not in "biu":
        return array.astype(wanted)
    with np.errstate(invalid="ignore"):
        cast = array.astype(wanted)
    if array.dtype.kind == "f":
        # One float made floats of all the numbers, which may have rounded large integers.
        array = np.array(values, dtype=object)
    if (changed := array[cast != array]).size:
        raise BadValue(f"{dtype} cannot hold {changed[0]}")
    return cast


def from_ids(ids: Any, rows: int | None) -> Any:
    """A tensor of these ids, of a table that has `rows` rows if that is known."""
    if isinstance(ids, slice):
        if rows is None and ids.stop is None:
            raise BadValue("the slice needs an end, since the table's size is not known yet")
        ids = range(ids.stop if rows is None else rows)[ids]
    if isinstance(ids, range):
        # Checked first, so that a wrong range takes no memory.
        _check_ids([*ids[:1], *ids[-1:]], rows)
        return np.arange(ids.start, ids.stop, ids.step, dtype=np.int64)
    try:
        return _to_array(ids)
    except BadType:  # As are integers beyond 64 bits.
        _check_ids(ids if isinstance(ids, list | tuple) else [ids], rows)
        raise


def sorted_unique(ids: Any, rows: int) -> Any:
    """Each id once, in order. They keep their dtype, so the engine judges them as they came."""
    return ids.detach().unique() if is_torch(ids) else np.unique(from_ids(ids, rows))


def as_int64(ids: Any) -> Any:
    return ids.long() if is_torch(ids) else ids.astype(np.int64, copy=False)


def _check_ids(ids: Any, rows: int | None) -> None:
    for row in ids:
        if isinstance(row, int) and not 0 <= row < (sys.maxsize if rows is None else rows):
            size = "" if rows is None else f" (the table has {rows} rows)"
            raise BadRowId(f"row id {row} is out of range{size}") from None


def _to_array(thing: Any) -> Any:
    if is_torch(thing):
        return thing.resolve_neg()
    if hasattr(thing, "__dlpack__") and not hasattr(thing, "__array__"):
        thing = np.from_dlpack(thing)
    try:
        array: NDArray[Any] = np.asarray(thing)
    except ValueError as error:
        raise BadShape(f"this {type(thing).__name__} is not rectangular: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise BadType(f"this {type(thing).__name__} is not a tensor of real numbers")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
