"""The verbs' forms for autograd, `torch.compile` and Dask. This registers them, and imports neither library."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from restride.arrays import is_dask
from restride.arrays.torch_tensors import holds_pairs
from restride.arrays.tracing import is_recorded, is_traced
from restride.interop import dask_groups, dask_ops
from restride.interop.chunked import DaskTensor
from restride.interop.import_hook import when_imported
from restride.ops import contiguous, quantize, rearrange, reorder, softmax
from restride.runtime.calls import FORMS
from restride.support.forks import unforked
from restride.tensor import OTHER_TENSORS


def _register_torch_operators(torch: ModuleType) -> None:
    """A saved graph names the operators, so they must exist before any call has been made.

    This runs under torch's import lock, where waiting for `unforked` could deadlock.
    """
    has_custom_ops = hasattr(getattr(torch, "library", None), "custom_op")  # from torch 2.4 on
    if has_custom_ops:
        importlib.import_module("restride.interop.torch_ops")


def _torch_calls() -> Any:
    if not is_traced():  # torch.compile cannot follow a lock
        with unforked:
            import restride.interop.torch_calls  # noqa: F401
    from restride.interop import torch_calls

    return torch_calls


def _recorded_ascontiguous(options: Any, inputs: Any, outputs: Any, values: Any) -> Any:
    if not is_recorded(inputs[0]) or holds_pairs(inputs[0].dtype):  # the operator keeps a tensor's shape
        return NotImplemented
    return _torch_calls().ascontiguous(*inputs, options[0])


def _recorded_rearrange(options: Any, inputs: Any, outputs: Any, values: Any) -> Any:
    if outputs or not is_recorded(inputs[0]) or holds_pairs(inputs[0].dtype):
        return NotImplemented
    return _torch_calls().rearrange(*inputs, *options[:3])


def _recorded_softmax(options: Any, inputs: Any, outputs: Any, values: Any) -> Any:
    *forward, is_backward = options
    if is_backward or outputs or "beta" in values or "dst_scale" in values or not any(map(is_recorded, inputs)):
        return NotImplemented
    return _torch_calls().softmax(inputs[0], inputs[1] if inputs[1:] else None, *forward, **values)


OTHER_TENSORS[DaskTensor] = is_dask
FORMS[reorder.prepare] = [dask_ops.reorder]
FORMS[quantize.prepare_quantize] = [dask_groups.quantize]
FORMS[quantize.prepare_dequantize] = [dask_groups.dequantize]
FORMS[rearrange.prepare] = [_recorded_rearrange]
FORMS[contiguous.prepare] = [_recorded_ascontiguous, dask_ops.ascontiguous]
FORMS[softmax.prepare] = [_recorded_softmax, dask_ops.softmax]
when_imported("torch", _register_torch_operators)
