"""Softmax, log-softmax and their gradients, on tensors as they lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from restride.arrays.tracing import untraced
from restride.dtypes import as_dtype
from restride.errors import DTypeError
from restride.layout.checks import integers
from restride.problem import Masked, RowProblem, SoftmaxBackwardProblem, SoftmaxProblem
from restride.runtime.calls import call
from restride.runtime.numbers import number
from restride.runtime.operands import Given
from restride.runtime.prepared import Prepared
from restride.runtime.values import PLAIN
from restride.tensor import Tensor

Axis = int | Sequence[int]
_axes = untraced(integers)


def softmax(
    x: Any,
    axis: Axis = -1,
    *,
    out: Any = None,
    dtype: object = None,
    alpha: float = 1,
    beta: float = 0,
    dst_scale: float | None = None,
    masked: Masked = "nan",
) -> Any:
    """`alpha * exp(x) / sum(exp(x)) + beta * out` over one axis or several, for an array or a `Tensor` in any layout.

    The result is of the kind of `x`, packed, in its order of dims and blocks; or it is `out`, which may be `x` itself.
    Padding is no logit, and comes out zero. An integer result needs `dst_scale`, by which it is divided. A row that is
    all -inf gives NaN, or zeros with `masked="zero"`.

    >>> import numpy as np
    >>> softmax(np.log(np.float32([[1, 3], [2, 2]]))).round(2).tolist()
    [[0.25, 0.75], [0.5, 0.5]]
    """
    return over_rows(False, (x,), axis, out, dtype, alpha, beta, dst_scale, masked)


def log_softmax(
    x: Any,
    axis: Axis = -1,
    *,
    out: Any = None,
    dtype: object = None,
    alpha: float = 1,
    beta: float = 0,
    dst_scale: float | None = None,
    masked: Masked = "nan",
) -> Any:
    """`x - log(sum(exp(x)))`, with the options of `softmax`. With `masked="zero"` a row of -inf stays -inf."""
    return over_rows(True, (x,), axis, out, dtype, alpha, beta, dst_scale, masked)


def softmax_backward(
    y: Any, dy: Any, axis: Axis = -1, *, out: Any = None, dtype: object = None, alpha: float = 1, beta: float = 0
) -> Any:
    """The gradient `y * (dy - sum(y * dy))`, from the result `y` of `softmax`. It is laid out like `y`."""
    return over_rows(False, (y, dy), axis, out, dtype, alpha, beta, None, "nan")


def log_softmax_backward(
    y: Any, dy: Any, axis: Axis = -1, *, out: Any = None, dtype: object = None, alpha: float = 1, beta: float = 0
) -> Any:
    """The gradient `dy - exp(y) * sum(dy)`, from the result `y` of `log_softmax`. It is laid out like `y`."""
    return over_rows(True, (y, dy), axis, out, dtype, alpha, beta, None, "nan")


def over_rows(
    log: bool, inputs: Any, axis: Axis, out: Any, dtype: Any, alpha: Any, beta: Any, dst_scale: Any, masked: Masked
) -> Any:
    """All four verbs. A gradient has two inputs."""
    values: dict[str, Any] = {} if dst_scale is None else {"dst_scale": dst_scale}
    if type(alpha) is not int or alpha != 1:
        values["alpha"] = alpha if type(alpha) in PLAIN else number(alpha, "alpha")
    if beta if type(beta) is int else number(beta, "beta"):
        values["beta"] = beta
    if type(axis) is not int:
        axis = tuple(axis) if isinstance(axis, (tuple, list)) and set(map(type, axis)) == {int} else _axes(axis, "axis")
    return call(prepare, (log, axis, dtype, str(masked)), inputs, () if out is None else (out,), values)


def prepare(given: Given, log: bool, axis: Any, dtype: object, masked: object) -> Prepared:
    first, *others = given.inputs
    dst = given.outputs[0].layout if given.outputs else first.layout.packed(dtype)
    if dtype is not None and as_dtype(dtype) is not dst.dtype:
        raise DTypeError(f"dtype= is {dtype}, but out= holds {dst.dtype}. Leave dtype= out.")
    options: dict[str, Any] = {"log": log, "accumulate": given.accumulates}
    problem: RowProblem
    if others:
        problem = SoftmaxBackwardProblem(first.layout, others[0].layout, dst, axis, **options)
    else:
        options |= {"dst_scale": given.shapes.get("dst_scale"), "masked": masked}
        problem = SoftmaxProblem(first.layout, dst, axis, **options)
    if given.outputs or first.is_tensor:
        return Prepared(problem, given, None if given.outputs else Tensor._allocator(dst, first.kind))
    return Prepared(problem, given, first.kind.allocator(dst.shape, dst.strides or (), dst.dtype))
