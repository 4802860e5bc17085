"""Translate calls on tensors that torch records into calls of the operators in `torch_ops`.

Importing this module loads TorchDynamo, which takes seconds, so it is imported by the first recorded call.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from restride.arrays.torch_tensors import no_memory_error, torch_type
from restride.arrays.tracing import check_recordable, eagerly, is_graphed, is_traced
from restride.dtypes import DTYPES, as_dtype, check_same_in_numpy
from restride.errors import DTypeError
from restride.interop import torch_ops
from restride.ops.rearrange import Recipe
from restride.problem.masks import Causal
from restride.runtime.scalars import as_parameter, checked_scalar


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
        return torch_ops.softmax(x, axes, log, wanted, masked, *options)
    working = torch.float64 if torch.float64 in (x.dtype, wanted) else torch.float32  # so that it is rounded once
    result, largest = torch_ops.softmax(x, axes, log, working, masked, *options) * alpha, torch.finfo(wanted).max
    return (result.clamp(-largest, largest) if wanted.itemsize == 1 else result).to(wanted)


def ascontiguous(x: Tensor, dtype: object) -> Tensor:
    _check(x)
    wanted = x.dtype if dtype is None else _torch_type(dtype)
    if wanted == x.dtype and x.is_contiguous() and (is_traced() or not is_graphed(torch)):  # only it has guards
        return x.resolve_conj().resolve_neg()
    return torch_ops.ascontiguous(x, wanted)


def rearrange(x: Tensor, pattern: str, sizes: Sequence[tuple[str, Any]], dtype: object) -> Tensor:
    _check(x)
    if not (isinstance(pattern, str) and all(isinstance(size, (int, torch.SymInt)) for _, size in sizes)):
        eagerly(Recipe.of, pattern, x.shape, sizes)  # which refuses them, unless they are NumPy's integers
        sizes = [(name, int(size)) for name, size in sizes]
    wanted = x.dtype if dtype is None else _torch_type(dtype)
    return torch_ops.rearrange(
        x, pattern, " ".join([name for name, _ in sizes]), [size for _, size in sizes], wanted, None
    )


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


@torch.compiler.assume_constant_result
def _torch_type(spec: object) -> torch.dtype:
    check_same_in_numpy(spec)
    if (dtype := as_dtype(spec)).bits < 8:
        raise DTypeError(f"torch has no {dtype} to record. Pass x.detach(), outside torch.compile.")
    return torch_type(dtype)
