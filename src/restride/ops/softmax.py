"""Softmax, log-softmax and their gradients, computed on tensors in their own layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from restride.arrays.tracing import is_recorded, untraced
from restride.dtypes import as_dtype
from restride.errors import DTypeError
from restride.layout.checks import integers
from restride.problem import Masked, RowProblem, SoftmaxBackwardProblem, SoftmaxProblem
from restride.problem.masks import Causal, checked_causal
from restride.runtime.allocators import ArrayAllocator
from restride.runtime.calls import Request
from restride.runtime.operands import Arguments
from restride.runtime.operation import Operation
from restride.runtime.prepared import Prepared
from restride.runtime.scalars import number
from restride.runtime.values import PLAIN
from restride.tensor import Tensor

Axis = int | Sequence[int]
_axes = untraced(integers)


def softmax(
    x: Any,
    axis: Axis = -1,
    *,
    scale: float = 1,
    mask: Any = None,
    causal: Causal = False,
    out: Any = None,
    dtype: object = None,
    alpha: float = 1,
    beta: float = 0,
    dst_scale: float | None = None,
    masked: Masked = "nan",
) -> Any:
    """Compute `alpha * exp(x) / sum(exp(x)) + beta * out` over one axis or several, for an array or a `Tensor`.

    `scale` multiplies `x` first. `mask` broadcasts against `x`: bools keep a logit where they are true, and floats are
    added after the scale. `causal` hides the logits above the diagonal of the last two dimensions. It is True for
    square matrices, and otherwise "top_left" or "bottom_right". A hidden logit counts as -inf, whatever it holds.

    `x` may have any layout. The result is an array if `x` is an array and a `Tensor` otherwise, packed, with the order
    of dimensions and the blocks of `x`. With `out`, which may be `x` itself, the result is written there instead.

    Padding takes no part in the sums, and comes out zero. An integer result needs `dst_scale`, by which it is divided.
    A row that is all -inf gives NaN, or zeros with `masked="zero"`.

    >>> import numpy as np
    >>> softmax(np.log(np.float32([[1, 3], [2, 2]]))).round(2).tolist()
    [[0.25, 0.75], [0.5, 0.5]]
    >>> softmax(np.zeros((2, 2), np.float32), causal=True).tolist()
    [[1.0, 0.0], [0.5, 0.5]]
    """
    return _OVER_ROWS.call(False, x, None, axis, out, dtype, alpha, beta, dst_scale, masked, scale, mask, causal)


def log_softmax(
    x: Any,
    axis: Axis = -1,
    *,
    scale: float = 1,
    mask: Any = None,
    causal: Causal = False,
    out: Any = None,
    dtype: object = None,
    alpha: float = 1,
    beta: float = 0,
    dst_scale: float | None = None,
    masked: Masked = "nan",
) -> Any:
    """Compute `x - log(sum(exp(x)))`, with the options of `softmax`. With `masked="zero"` a row of -inf stays -inf."""
    return _OVER_ROWS.call(True, x, None, axis, out, dtype, alpha, beta, dst_scale, masked, scale, mask, causal)


def softmax_backward(
    y: Any,
    dy: Any,
    axis: Axis = -1,
    *,
    scale: float = 1,
    mask: Any = None,
    causal: Causal = False,
    out: Any = None,
    dtype: object = None,
    alpha: float = 1,
    beta: float = 0,
) -> Any:
    """Compute the gradient `scale * y * (dy - sum(y * dy))`, from the result `y` of `softmax`.

    Give it the `scale`, `mask` and `causal` that made `y`. The gradient is laid out like `y`, and is 0 for a hidden
    logit.
    """
    return _OVER_ROWS.call(False, y, (dy,), axis, out, dtype, alpha, beta, None, "nan", scale, mask, causal)


def log_softmax_backward(
    y: Any,
    dy: Any,
    axis: Axis = -1,
    *,
    scale: float = 1,
    mask: Any = None,
    causal: Causal = False,
    out: Any = None,
    dtype: object = None,
    alpha: float = 1,
    beta: float = 0,
) -> Any:
    """Compute the gradient `scale * (dy - exp(y) * sum(dy))`, from the result `y` of `log_softmax`.

    The options are as in `softmax_backward`.
    """
    return _OVER_ROWS.call(True, y, (dy,), axis, out, dtype, alpha, beta, None, "nan", scale, mask, causal)


def _request(
    log: bool, x: Any, gradient: tuple[Any] | None, axis: Axis, out: Any, dtype: Any, alpha: Any, beta: Any,
    dst_scale: Any, masked: Masked, scale: Any, mask: Any, causal: Any,
) -> Request:  # fmt: skip
    """Describe any of the four operations. A gradient is the second input, and a mask is the last."""
    inputs = (x, *gradient) if gradient else (x,)
    values: dict[str, Any] = {} if dst_scale is None else {"dst_scale": dst_scale}
    if type(alpha) is not int or alpha != 1:
        values["alpha"] = alpha if type(alpha) in PLAIN else number(alpha, "alpha")
    if type(scale) is not int or scale != 1:
        values["scale"] = scale if type(scale) in PLAIN else _scale(scale)
    if mask is not None and isinstance(mask, (list, tuple, int, float)):
        raise DTypeError(
            f"mask= takes an array or a Tensor, not a {type(mask).__name__}. Make one with np.array(mask)."
        )
    accumulates = beta if type(beta) is int else number(beta, "beta")
    if accumulates:
        values["beta"] = beta
    if isinstance(axis, (tuple, list)) and set(map(type, axis)) == {int}:
        axis = tuple(axis)
    elif type(axis) is not int:
        axis = _axes(axis, "axis")
    if causal is not False:
        causal = checked_causal(causal)
    is_backward = len(inputs) > 1
    options = log, axis, dtype, str(masked), causal, is_backward
    if mask is not None:
        inputs = (*inputs, mask)
    return Request(prepare, options, inputs, () if out is None else (out,), values)


_OVER_ROWS = Operation(_request, has_handlers=True)


def _scale(value: Any) -> complex:
    if getattr(value, "requires_grad", False) and is_recorded(value):
        raise DTypeError("scale= is a plain number, and gets no gradient. For a learnt one, pass x * scale instead.")
    return number(value, "scale")


def prepare(
    given: Arguments, log: bool, axis: Any, dtype: object, masked: object, causal: Causal, is_backward: bool
) -> Prepared:
    first = given.inputs[0]
    layouts = [source.layout for source in given.inputs]
    dst = given.outputs[0].layout if given.outputs else first.layout.packed(dtype)
    if dtype is not None and as_dtype(dtype) is not dst.dtype:
        raise DTypeError(f"dtype= is {dtype}, but out= holds {dst.dtype}. Leave dtype= out.")
    has_mask = len(layouts) > (2 if is_backward else 1)
    mask = layouts.pop() if has_mask else None
    options: dict[str, Any] = {"log": log, "accumulate": given.accumulates, "mask": mask, "causal": causal}
    problem: RowProblem
    if is_backward:
        problem = SoftmaxBackwardProblem(first.layout, layouts[1], dst, axis, **options)
    else:
        options |= {"dst_scale": given.shapes.get("dst_scale"), "masked": masked}
        problem = SoftmaxProblem(first.layout, dst, axis, **options)
    if given.outputs or first.is_tensor:
        return Prepared(problem, given, None if given.outputs else Tensor._allocator(dst, first.library))
    return Prepared(problem, given, ArrayAllocator(first.library, dst, dst.dtype))
