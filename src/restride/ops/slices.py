"""Moving slices by index along one dimension, as a paged cache does."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from restride.arrays.tracing import untraced
from restride.dtypes import check_same_in_numpy
from restride.errors import DTypeError, LayoutError
from restride.ir.passes import Negative
from restride.layout import Layout
from restride.layout.checks import checked_axis
from restride.ops.results import Result
from restride.problem import PutProblem, TakeProblem
from restride.problem.indexing import check_indices, with_size
from restride.runtime.calls import Request
from restride.runtime.operands import Arguments
from restride.runtime.operation import Operation
from restride.runtime.prepared import Prepared


def take(
    x: Any,
    indices: Any,
    axis: int = 0,
    *,
    negative: Literal["wrap", "skip"] | None = "wrap",
    to: str | Layout | None = None,
    dtype: object = None,
    out: Any = None,
) -> Any:
    """Gather the slices of `x` at `indices` along one dimension: `result[..., k, ...] = x[..., indices[k], ...]`.

    `indices` is a vector of integers or a list. New indices need no new plan. A negative index counts from the end with
    `negative="wrap"`, gives a slice of zeros with `"skip"`, and is out of range with None. On the CPU, an index that
    is out of range is refused before anything is written. On a GPU it fails an assertion on the device.

    The result is a row-major array from the array library of `x`, or a `Tensor` if `x` is a `Tensor` or `to` is given.
    `to`, `dtype` and `out` are as in `reorder`.

    >>> take(np.int8([[1, 2], [3, 4], [5, 6]]), [2, -3], dtype="f32").tolist()
    [[5.0, 6.0], [1.0, 2.0]]
    >>> take(np.int8([[1, 2], [3, 4], [5, 6]]), [1, -1], negative="skip").tolist()
    [[3, 4], [0, 0]]
    """
    return _take.call(x, _as_array(indices) if type(indices) is list else indices, axis, negative, to, dtype, out)


def put(dst: Any, indices: Any, src: Any, axis: int = 0, *, negative: Literal["wrap", "skip"] | None = None) -> Any:
    """Scatter the slices of `src` to `indices` in `dst`: `dst[..., indices[k], ...] = src[..., k, ...]`.

    Values are converted to the type of `dst`, which is returned. Its padding is left as it is.

    A negative index is refused unless `negative` says what it means: `"wrap"` counts from the end, and `"skip"` marks
    padding, for which nothing is written. Otherwise the indices are as in `take`. On the CPU a repeated index is
    refused too. On a GPU each element of its slice may come from either source slice.

    >>> put(np.zeros((3, 2), np.int8), [2, 0], np.float32([[1, 2], [3, 4]])).tolist()
    [[3, 4], [0, 0], [1, 2]]
    """
    return _put.call(dst, _as_array(indices) if type(indices) is list else indices, src, axis, negative)


@Operation
def _take(x: Any, indices: Any, axis: object, negative: object, to: object, dtype: object, out: Any) -> Request:
    options = _checked_negative(negative), axis, to, dtype
    return Request(_prepare_take, options, (x, _as_array(indices)), () if out is None else (out,))


@Operation
def _put(dst: Any, indices: Any, src: Any, axis: object, negative: object) -> Request:
    return Request(_prepare_put, (_checked_negative(negative), axis), (src, _as_array(indices)), (dst,))


def _checked_negative(negative: object) -> str:
    if negative is None:
        return "refuse"
    if isinstance(negative, str) and negative in ("wrap", "skip"):
        return negative
    raise LayoutError(f"negative= is 'wrap' (count from the end), 'skip' (padding) or None (refuse), not {negative!r}.")


@untraced
def _as_array(indices: Any) -> Any:
    if not isinstance(indices, (list, tuple, range, int)):
        return indices
    try:
        return np.array(indices, None if np.size(indices) else np.int64)
    except ValueError:
        raise DTypeError("The indices are a list of lists. Give one flat list of integers.") from None


def _prepare_take(given: Arguments, negative: Negative, axis: object, to: object, dtype: object) -> Prepared:
    check_same_in_numpy(dtype)
    x, indices = given.inputs
    check_indices(indices.layout)
    dim = checked_axis(axis, x.layout.shape)
    shape = with_size(x.layout.shape, dim, indices.layout.size)
    result = Result.of(given, Layout._strided(shape, x.layout.dtype), to, dtype, is_array=not x.is_tensor)
    return result.prepared(TakeProblem(x.layout, indices.layout, result.layout, (dim,), negative), given)


def _prepare_put(given: Arguments, negative: Negative, axis: object) -> Prepared:
    (dst,) = given.outputs
    src, indices = given.inputs
    dim = checked_axis(axis, dst.layout.shape)
    return Prepared(PutProblem(src.layout, indices.layout, dst.layout, (dim,), negative), given)
