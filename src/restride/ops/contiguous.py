"""`ascontiguous`, for our own element types and for every other that NumPy has."""

from __future__ import annotations

import contextlib
import math
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from restride.arrays import Array, is_dask, numpy_type
from restride.arrays.torch_kind import is_tensor
from restride.arrays.tracing import untraced
from restride.dtypes import as_dtype
from restride.errors import DTypeError, LayoutError
from restride.quantized import Quantized
from restride.runtime.calls import call
from restride.runtime.prepared import row_major
from restride.tensor import Tensor

_NUMPYS_OWN = re.compile(r"[<>|=MmSUV]|datetime|timedelta|str|bytes")  # names that are no slip for ours, as "f4" may be


def ascontiguous(x: Any, dtype: object = None) -> Any:
    """`x` as a row-major array of the caller's kind, converted to `dtype`: `numpy.ascontiguousarray`, but fast.

    An array that is already so is returned as it is, and keeps its rank even if that is 0. Values are rounded and
    clamped as in `reorder`.

    It also takes lists, anything with `__array__`, and arrays of dates, strings, records or either byte order, but none
    of Python objects. To or from a type that restride lacks, NumPy converts.

    >>> ascontiguous(np.array([[0.5, 1.5], [-9, 300]]).T, "u8").tolist()
    [[0, 0], [2, 255]]
    >>> ascontiguous(np.array([["a", "bb"], ["c", "d"]]).T).tolist()
    [['a', 'c'], ['bb', 'd']]
    """
    try:
        return call(row_major, (dtype, type(dtype)), (x,))
    except (DTypeError, LayoutError):
        masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())
        if isinstance(x, (Tensor, Quantized, masked)) or is_tensor(x) or is_dask(x):
            raise
        if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
            raise
    return _of_any_array(x, dtype)


@untraced
def _of_any_array(x: Any, dtype: Any) -> Any:
    wanted = None if dtype is None else _numpy_type(dtype)
    with _refusing(x):
        array = np.asarray(x, None if wanted is None or _is_ours(wanted) else wanted)
        if isinstance(x, list | tuple) and wanted == np.uint64:  # large and small together would pass through f64
            with contextlib.suppress(OverflowError):
                array = np.asarray(x, wanted) if (np.asarray(x, wanted) == array).all() else array
        if array.dtype.hasobject:
            raise TypeError("it is made of Python objects, or would be")
        moved = _moved(array)
    if wanted is None or wanted == array.dtype:
        return moved
    if not _is_ours(array.dtype):
        if isinstance(dtype, str) and dtype.strip().lower() in ("i4", "u4", "i8", "u8"):
            raise DTypeError(f"{dtype!r} counts bits here, and bytes in NumPy. Write it out, as in 'int64' or 'int8'.")
        with _refusing(x):
            return moved.astype(wanted)
    native = moved if moved.dtype.isnative else moved.astype(moved.dtype.newbyteorder("="))
    ours = dtype if wanted.isnative and not (isinstance(dtype, str) and dtype[0] in "<|=") else wanted.newbyteorder("=")
    return call(row_major, (ours, type(ours)), (native,)).astype(wanted, copy=False)


@contextlib.contextmanager
def _refusing(x: Any) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise DTypeError(
            f"The {type(x).__name__} cannot be made such an array: {error}. Give numbers, dates, strings or records."
        ) from None


def _numpy_type(spec: Any) -> np.dtype[Any]:
    """A name of ours means what it always does."""
    try:
        return numpy_type(as_dtype(spec))
    except DTypeError as error:
        if isinstance(spec, str) and not _NUMPYS_OWN.match(spec):
            raise
        try:
            with warnings.catch_warnings(action="error"):  # of a class such as np.floating, which is no one type
                found: np.dtype[Any] = np.dtype(spec)
        except (TypeError, ValueError, DeprecationWarning):
            raise error from None
        return found


def _is_ours(dtype: np.dtype[Any]) -> bool:
    try:
        return bool(as_dtype(dtype if dtype.isnative else dtype.newbyteorder("=")))
    except DTypeError:
        return False


def _moved(array: Array) -> Array:
    """Each item is seen as a last dim of the widest words that its size and the strides allow."""
    if array.flags.c_contiguous or not array.itemsize:
        return array
    strides = [stride for size, stride in zip(array.shape, array.strides, strict=True) if size > 1]
    words = array[..., None].view(f"u{math.gcd(8, array.itemsize, *strides)}")
    moved: Array = call(row_major, (None, type(None)), (words,))
    return moved.view(array.dtype).reshape(array.shape)
