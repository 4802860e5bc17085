"""`softmax`, `log_softmax` and `ascontiguous` as PyTorch operators, for autograd and for `torch.compile`.

Importing this module registers them, which happens when a tensor first needs it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from restride.arrays.torch_kind import no_memory_error, torch_type
from restride.arrays.tracing import check_recordable, eagerly, is_graphed, is_traced
from restride.dtypes import DTYPES, as_dtype
from restride.errors import DTypeError
from restride.layout import Layout
from restride.ops import softmax as rows
from restride.ops.reorder import reorder
from restride.problem import ReorderProblem, SoftmaxProblem
from restride.runtime.numbers import as_parameter, checked_scalar


def softmax(x: Tensor, log: bool, axis: Any, dtype: object, masked: str, alpha: Any = 1) -> Tensor:
    _check(x)
    axes = list(axis) if isinstance(axis, tuple) else [axis]
    if not (isinstance(alpha, (int, float)) and abs(alpha) < math.inf):
        alpha = eagerly(_plain, alpha)
    wanted = x.dtype if dtype is None else _torch_type(dtype)
    if alpha == 1 or not wanted.is_floating_point:
        return _softmax(x, axes, log, wanted, masked)
    working = torch.float64 if torch.float64 in (x.dtype, wanted) else torch.float32  # so that it is rounded once
    return (_softmax(x, axes, log, working, masked) * alpha).to(wanted)


def ascontiguous(x: Tensor, dtype: object) -> Tensor:
    _check(x)
    wanted = x.dtype if dtype is None else _torch_type(dtype)
    if wanted == x.dtype and x.is_contiguous() and (is_traced() or not is_graphed(torch)):  # only it has guards
        return x.resolve_conj().resolve_neg()
    return _contiguous(x, wanted)


def _check(x: Tensor) -> None:
    check_recordable(torch, x)
    if x.is_meta or x.layout != torch.strided:
        raise no_memory_error(x)


def _plain(alpha: Any) -> float:
    """Python's own number for one of NumPy's, or the error that an unrecorded call would give."""
    return checked_scalar(as_parameter(alpha, "alpha"), "alpha", DTYPES["f32"], DTYPES["f64"])


@torch.compiler.assume_constant_result
def _torch_type(spec: object) -> torch.dtype:
    if (dtype := as_dtype(spec)).bits < 8:
        raise DTypeError(f"torch has no {dtype} to record. Pass x.detach(), outside torch.compile.")
    return torch_type(dtype)


def _stand_in(x: Tensor, dtype: torch.dtype) -> Layout:
    """Of the rank of a tensor whose sizes may be symbols, so that bad arguments are refused while tracing."""
    return Layout((1,) * x.dim(), dtype=dtype)


@torch.library.custom_op("restride::softmax", mutates_args=())
def _softmax(x: Tensor, axis: Sequence[int], log: bool, dtype: torch.dtype, masked: str) -> Tensor:
    forward: Any = rows.log_softmax if log else rows.softmax
    return forward(x.detach(), tuple(axis), out=torch.empty_like(x, dtype=dtype), masked=masked)


@_softmax.register_fake
def _softmax_shape(x: Tensor, axis: Sequence[int], log: bool, dtype: torch.dtype, masked: Any) -> Tensor:
    SoftmaxProblem(_stand_in(x, x.dtype), _stand_in(x, dtype), tuple(axis), masked=masked)
    return torch.empty_like(x, dtype=dtype)


@torch.library.custom_op("restride::softmax_backward", mutates_args=())
def _backward(y: Tensor, dy: Tensor, axis: Sequence[int], log: bool, dtype: torch.dtype) -> Tensor:
    backward = rows.log_softmax_backward if log else rows.softmax_backward
    return backward(y.detach(), dy.detach(), tuple(axis), out=torch.empty_like(y, dtype=dtype))


@_backward.register_fake
def _backward_shape(y: Tensor, dy: Tensor, axis: Sequence[int], log: bool, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(y, dtype=dtype)


@torch.library.custom_op("restride::ascontiguous", mutates_args=())
def _contiguous(x: Tensor, dtype: torch.dtype) -> Tensor:
    return reorder(x.detach(), out=x.new_empty(x.shape, dtype=dtype))


@_contiguous.register_fake
def _contiguous_shape(x: Tensor, dtype: torch.dtype) -> Tensor:
    ReorderProblem(_stand_in(x, x.dtype), _stand_in(x, dtype))
    return x.new_empty(x.shape, dtype=dtype)


def _save_result(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.axis, ctx.log, *_ = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(output)


def _softmax_gradient(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    return _backward(*ctx.saved_tensors, dy, ctx.axis, ctx.log, ctx.dtype), None, None, None, None


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    y, dy, ctx.axis, ctx.log, _ = inputs
    ctx.save_for_backward(y, dy)


def _second_gradient(ctx: Any, ddx: Tensor) -> tuple[Any, ...]:
    y, dy = ctx.saved_tensors

    def total(terms: Tensor) -> Tensor:
        return terms.sum(ctx.axis, keepdim=True)

    if ctx.log:
        return -ddx * y.exp() * total(dy), ddx - total(ddx * y.exp()), None, None, None
    return ddx * (dy - total(y * dy)) - dy * total(ddx * y), y * (ddx - total(ddx * y)), None, None, None


def _save_type(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype = inputs[0].dtype


def _contiguous_gradient(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return (gradient if ctx.dtype.is_complex else gradient.real).to(ctx.dtype), None


_softmax.register_autograd(_softmax_gradient, setup_context=_save_result)
_backward.register_autograd(_second_gradient, setup_context=_save_inputs)
_contiguous.register_autograd(_contiguous_gradient, setup_context=_save_type)
