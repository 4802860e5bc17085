"""`softmax`, `log_softmax`, `ascontiguous` and `rearrange` as PyTorch operators, for autograd and for `torch.compile`.

Importing this module registers them, which happens when a tensor first needs it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import einops
import torch
from torch import Tensor

from restride.arrays.torch_kind import no_memory_error, torch_type
from restride.arrays.tracing import check_recordable, eagerly, is_graphed, is_traced
from restride.dtypes import DTYPES, as_dtype
from restride.errors import DTypeError
from restride.layout import Layout
from restride.ops import softmax as rows
from restride.ops.rearrange import Recipe, rearranging
from restride.ops.reorder import reorder
from restride.problem import ReorderProblem, SoftmaxProblem
from restride.problem.masks import Causal
from restride.runtime.numbers import as_parameter, checked_scalar


def softmax(
    x: Any, mask: Any, log: bool, axis: Any, dtype: object, masked: str, causal: Causal, alpha: Any = 1, scale: Any = 1
) -> Tensor:
    if not isinstance(x, Tensor) or not (mask is None or isinstance(mask, Tensor)):
        raise DTypeError(
            f"A softmax that torch records takes torch tensors, but x is a {type(x).__name__} and the mask a "
            f"{type(mask).__name__}. Convert with torch.as_tensor(), or detach them."
        )
    for each in (x,) if mask is None else (x, mask):
        _check(each)
    axes = list(axis) if isinstance(axis, tuple) else [axis]
    alpha, options = _plain(alpha, "alpha"), (_as_tensor(_plain(scale, "scale")), mask, str(causal))
    wanted = x.dtype if dtype is None else _torch_type(dtype)
    if (alpha == 1 and wanted.itemsize > 1) or not wanted.is_floating_point:  # torch cannot add gradients of 8 bits
        return _softmax(x, axes, log, wanted, masked, *options)
    working = torch.float64 if torch.float64 in (x.dtype, wanted) else torch.float32  # so that it is rounded once
    result, largest = _softmax(x, axes, log, working, masked, *options) * alpha, torch.finfo(wanted).max
    return (result.clamp(-largest, largest) if wanted.itemsize == 1 else result).to(wanted)


def ascontiguous(x: Tensor, dtype: object) -> Tensor:
    _check(x)
    wanted = x.dtype if dtype is None else _torch_type(dtype)
    if wanted == x.dtype and x.is_contiguous() and (is_traced() or not is_graphed(torch)):  # only it has guards
        return x.resolve_conj().resolve_neg()
    return _contiguous(x, wanted)


def rearrange(x: Tensor, pattern: str, sizes: Sequence[tuple[str, Any]], dtype: object) -> Tensor:
    _check(x)
    if not (isinstance(pattern, str) and all(isinstance(size, (int, torch.SymInt)) for _, size in sizes)):
        eagerly(Recipe.of, pattern, x.shape, sizes)  # which refuses them, unless they are NumPy's integers
        sizes = [(name, int(size)) for name, size in sizes]
    wanted = x.dtype if dtype is None else _torch_type(dtype)
    return _rearranged(x, pattern, " ".join([name for name, _ in sizes]), [size for _, size in sizes], wanted, None)


def _check(x: Tensor) -> None:
    check_recordable(torch, x)
    if x.is_meta or x.layout != torch.strided:
        raise no_memory_error(x)


def _plain(number: Any, name: str) -> Any:
    """Python's own number for one of NumPy's, or the error that an unrecorded call would give."""
    if isinstance(number, (int, float)) and abs(number) < math.inf:
        return number
    return eagerly(lambda: checked_scalar(as_parameter(number, name), name, DTYPES["f32"], DTYPES["f64"]))


def _as_tensor(scale: Any) -> Tensor | None:
    """`torch.compile` would compile anew for each value of an operator's float."""
    return None if type(scale) is int and scale == 1 else torch.ones((), dtype=torch.float64, device="cpu") * scale


def _options(scale: Tensor | None, mask: Tensor | None, causal: str) -> dict[str, Any]:
    """As the verbs take them."""
    return {
        "scale": 1 if scale is None else scale.item(),
        "mask": None if mask is None else mask.detach(),
        "causal": _causal(causal),
    }


def _causal(text: str) -> Any:
    """An operator's argument has one type, so there it is text."""
    return {"False": False, "True": True}.get(text, text)


@torch.compiler.assume_constant_result
def _torch_type(spec: object) -> torch.dtype:
    if (dtype := as_dtype(spec)).bits < 8:
        raise DTypeError(f"torch has no {dtype} to record. Pass x.detach(), outside torch.compile.")
    return torch_type(dtype)


def _stand_in(x: Tensor, dtype: torch.dtype) -> Layout:
    """Of the rank of a tensor whose sizes may be symbols, so that bad arguments are refused while tracing."""
    return Layout((1,) * x.dim(), dtype=dtype)


@torch.library.custom_op("restride::softmax", mutates_args=())
def _softmax(
    x: Tensor, axis: Sequence[int], log: bool, dtype: torch.dtype, masked: str,
    scale: Tensor | None = None, mask: Tensor | None = None, causal: str = "False",
) -> Tensor:  # fmt: skip
    forward: Any = rows.log_softmax if log else rows.softmax
    options = _options(scale, mask, causal)
    return forward(x.detach(), tuple(axis), out=torch.empty_like(x, dtype=dtype), masked=masked, **options)


@_softmax.register_fake
def _softmax_shape(x: Tensor, axis: Sequence[int], log: bool, dtype: torch.dtype, masked: Any, *_: Any) -> Tensor:
    SoftmaxProblem(_stand_in(x, x.dtype), _stand_in(x, dtype), tuple(axis), masked=masked)
    return torch.empty_like(x, dtype=dtype)


@torch.library.custom_op("restride::softmax_backward", mutates_args=())
def _backward(
    y: Tensor, dy: Tensor, axis: Sequence[int], log: bool, dtype: torch.dtype,
    scale: Tensor | None = None, mask: Tensor | None = None, causal: str = "False",
) -> Tensor:  # fmt: skip
    backward: Any = rows.log_softmax_backward if log else rows.softmax_backward
    options = _options(scale, mask, causal)
    return backward(y.detach(), dy.detach(), tuple(axis), out=torch.empty_like(y, dtype=dtype), **options)


@_backward.register_fake
def _backward_shape(y: Tensor, dy: Tensor, axis: Sequence[int], log: bool, dtype: torch.dtype, *_: Any) -> Tensor:
    return torch.empty_like(y, dtype=dtype)


@torch.library.custom_op("restride::ascontiguous", mutates_args=())
def _contiguous(x: Tensor, dtype: torch.dtype) -> Tensor:
    return reorder(x.detach(), out=x.new_empty(x.shape, dtype=dtype))


@_contiguous.register_fake
def _contiguous_shape(x: Tensor, dtype: torch.dtype) -> Tensor:
    ReorderProblem(_stand_in(x, x.dtype), _stand_in(x, dtype))
    return x.new_empty(x.shape, dtype=dtype)


@torch.library.custom_op("restride::rearrange", mutates_args=())
def _rearranged(
    x: Tensor, pattern: str, names: str, sizes: Sequence[int], dtype: torch.dtype, undone: Sequence[int] | None
) -> Tensor:
    """With `undone`, it goes backward, to a tensor of that shape. Each way is the other's gradient."""
    known = dict(zip(names.split(), sizes, strict=True))
    if undone is None:
        result = x.new_empty(Recipe.of(pattern, x.shape, known.items()).shape, dtype=dtype)
        return rearranging(x.detach(), pattern, known, None, result)
    recipe, result = Recipe.of(pattern, undone, known.items()), x.new_empty(undone, dtype=dtype)
    parts = result.view(recipe.parts).permute(recipe.order)
    reorder(x.detach().view(parts.shape), out=parts)  # which only splits dims, and so never needs a copy
    return result


@_rearranged.register_fake
def _rearranged_shape(x: Tensor, pattern: str, names: str, sizes: Any, dtype: torch.dtype, undone: Any) -> Tensor:
    ReorderProblem(_stand_in(x, x.dtype), _stand_in(x, dtype))
    shape = (
        einops.rearrange(x, pattern, **dict(zip(names.split(), sizes, strict=True))).shape if undone is None else undone
    )
    return x.new_empty(shape, dtype=dtype)


def _save_pattern(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, *ctx.pattern, _, undone = inputs
    ctx.dtype, ctx.undone = x.dtype, list(x.shape) if undone is None else None


def _rearranged_gradient(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return _rearranged(gradient if ctx.dtype.is_complex else gradient.real, *ctx.pattern, ctx.dtype, ctx.undone), *[
        None
    ] * 5


def _save_result(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Of a mask of floats, the gradients need only the shape and the type."""
    x, ctx.axis, ctx.log, _, _, scale, mask, ctx.causal = inputs
    ctx.dtype, ctx.added = x.dtype, (mask.shape, mask.dtype) if mask is not None and mask.requires_grad else None
    ctx.save_for_backward(output, scale, mask if mask is not None and mask.dtype == torch.bool else None)


def _softmax_gradient(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    y, scale, mask = ctx.saved_tensors
    if ctx.added is None:
        return _backward(y, dy, ctx.axis, ctx.log, ctx.dtype, scale, mask, ctx.causal), *[None] * 7
    shape, dtype = ctx.added
    working = torch.float64 if torch.float64 in (ctx.dtype, dtype, y.dtype) else torch.float32
    of_logits = _backward(y, dy, ctx.axis, ctx.log, working, None, None, ctx.causal)
    dx = (of_logits if scale is None else of_logits * scale).to(ctx.dtype) if ctx.needs_input_grad[0] else None
    return dx, *[None] * 5, of_logits.sum_to_size(shape).to(dtype), None


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    y, dy, ctx.axis, ctx.log, _, scale, mask, ctx.causal = inputs
    ctx.save_for_backward(y, dy, scale, mask)


def _second_gradient(ctx: Any, ddx: Tensor) -> tuple[Any, ...]:
    y, dy, scale, mask = ctx.saved_tensors

    def total(terms: Tensor) -> Tensor:
        return terms.sum(ctx.axis, keepdim=True)

    def shown(terms: Tensor) -> Tensor:
        terms = terms if mask is None else terms.where(mask, 0)
        return (
            terms.tril(y.shape[-1] - y.shape[-2] if ctx.causal == "bottom_right" else 0)
            if _causal(ctx.causal)
            else terms
        )

    ddx = shown(ddx if scale is None else ddx * scale)
    if ctx.log:
        weights = shown(y).exp()
        return -ddx * weights * total(dy), ddx - total(ddx * weights), *[None] * 6
    y, dy = shown(y), shown(dy)
    return ddx * (dy - total(y * dy)) - dy * total(ddx * y), y * (ddx - total(ddx * y)), *[None] * 6


def _save_type(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype = inputs[0].dtype


def _contiguous_gradient(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return (gradient if ctx.dtype.is_complex else gradient.real).to(ctx.dtype), None


_softmax.register_autograd(_softmax_gradient, setup_context=_save_result)
_backward.register_autograd(_second_gradient, setup_context=_save_inputs)
_rearranged.register_autograd(_rearranged_gradient, setup_context=_save_pattern)
_contiguous.register_autograd(_contiguous_gradient, setup_context=_save_type)
