"""`softmax`, `log_softmax`, `ascontiguous` and `rearrange` as PyTorch operators, for autograd and for `torch.compile`.

Importing this module registers them. That happens as soon as both torch and restride are imported, so that
`torch.export.load` can resolve them. This module must therefore be quick to import, and must not load TorchDynamo.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import einops
import torch
from torch import Tensor

from restride.arrays import read
from restride.dtypes import as_dtype
from restride.layout import Layout
from restride.ops import softmax as rows
from restride.ops.exactness import checked_exact, may_be_inexact
from restride.ops.rearrange import Recipe, rearranging
from restride.ops.reorder import reorder
from restride.problem import ReorderProblem, SoftmaxProblem
from restride.runtime.operands import operand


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


def _stand_in(x: Tensor, dtype: torch.dtype) -> Layout:
    """Of the rank of a tensor whose sizes may be symbols, so that bad arguments are refused while tracing."""
    return Layout((1,) * x.dim(), dtype=dtype)


@torch.library.custom_op("restride::softmax", mutates_args=())
def softmax(
    x: Tensor, axis: Sequence[int], log: bool, dtype: torch.dtype, masked: str,
    scale: Tensor | None = None, mask: Tensor | None = None, causal: str = "False",
) -> Tensor:  # fmt: skip
    forward: Any = rows.log_softmax if log else rows.softmax
    options = _options(scale, mask, causal)
    return forward(x.detach(), tuple(axis), out=torch.empty_like(x, dtype=dtype), masked=masked, **options)


@softmax.register_fake
def _softmax_shape(x: Tensor, axis: Sequence[int], log: bool, dtype: torch.dtype, masked: Any, *_: Any) -> Tensor:
    SoftmaxProblem(_stand_in(x, x.dtype), _stand_in(x, dtype), tuple(axis), masked=masked)
    return torch.empty_like(x, dtype=dtype)


@torch.library.custom_op("restride::softmax_backward", mutates_args=())
def softmax_backward(
    y: Tensor, dy: Tensor, axis: Sequence[int], log: bool, dtype: torch.dtype,
    scale: Tensor | None = None, mask: Tensor | None = None, causal: str = "False",
) -> Tensor:  # fmt: skip
    backward: Any = rows.log_softmax_backward if log else rows.softmax_backward
    options = _options(scale, mask, causal)
    return backward(y.detach(), dy.detach(), tuple(axis), out=torch.empty_like(y, dtype=dtype), **options)


@softmax_backward.register_fake
def _backward_shape(y: Tensor, dy: Tensor, axis: Sequence[int], log: bool, dtype: torch.dtype, *_: Any) -> Tensor:
    return torch.empty_like(y, dtype=dtype)


@torch.library.custom_op("restride::ascontiguous", mutates_args=())
def ascontiguous(x: Tensor, dtype: torch.dtype) -> Tensor:
    x = x.detach()
    if may_be_inexact(source := operand(x), wanted := as_dtype(dtype)):
        checked_exact(source, wanted, read(x))
    return reorder(x, out=x.new_empty(x.shape, dtype=dtype))


@ascontiguous.register_fake
def _contiguous_shape(x: Tensor, dtype: torch.dtype) -> Tensor:
    ReorderProblem(_stand_in(x, x.dtype), _stand_in(x, dtype))
    return x.new_empty(x.shape, dtype=dtype)


@torch.library.custom_op("restride::rearrange", mutates_args=())
def rearrange(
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


@rearrange.register_fake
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
    gradient = gradient if ctx.dtype.is_complex else gradient.real
    return rearrange(gradient, *ctx.pattern, ctx.dtype, ctx.undone), *[None] * 5


def _save_result(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Of a mask of floats, the gradients need only the shape and the type."""
    x, ctx.axis, ctx.log, _, _, scale, mask, ctx.causal = inputs
    ctx.dtype, ctx.added = x.dtype, (mask.shape, mask.dtype) if mask is not None and mask.requires_grad else None
    ctx.save_for_backward(output, scale, mask if mask is not None and mask.dtype == torch.bool else None)


def _softmax_gradient(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    y, scale, mask = ctx.saved_tensors
    if ctx.added is None:
        return softmax_backward(y, dy, ctx.axis, ctx.log, ctx.dtype, scale, mask, ctx.causal), *[None] * 7
    shape, dtype = ctx.added
    working = torch.float64 if torch.float64 in (ctx.dtype, dtype, y.dtype) else torch.float32
    of_logits = softmax_backward(y, dy, ctx.axis, ctx.log, working, None, None, ctx.causal)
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


softmax.register_autograd(_softmax_gradient, setup_context=_save_result)
softmax_backward.register_autograd(_second_gradient, setup_context=_save_inputs)
rearrange.register_autograd(_rearranged_gradient, setup_context=_save_pattern)
ascontiguous.register_autograd(_contiguous_gradient, setup_context=_save_type)
