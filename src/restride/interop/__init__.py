"""The verbs' forms for autograd, `torch.compile` and Dask. This registers them, and imports neither library."""

from __future__ import annotations

from functools import partial
from typing import Any

from restride.arrays import is_dask
from restride.arrays.tracing import is_recorded
from restride.interop import dask_ops
from restride.interop.chunked import DaskTensor
from restride.ops.forms import FORMS
from restride.tensor import OTHER_TENSORS


def _recorded_ascontiguous(x: Any, dtype: object = None) -> Any:
    if not is_recorded(x):
        return NotImplemented
    from restride.interop import torch_ops

    return torch_ops.ascontiguous(x, dtype)


def _recorded_softmax(
    log: bool, x: Any, axis: Any = -1, *, out: Any = None, beta: Any = 0, dst_scale: Any = None, **options: Any
) -> Any:
    if not (out is None and dst_scale is None and type(beta) in (int, float) and beta == 0 and is_recorded(x)):
        return NotImplemented
    from restride.interop import torch_ops

    return torch_ops.softmax(x, axis, log, **options)


OTHER_TENSORS[DaskTensor] = is_dask
FORMS["reorder"] += [dask_ops.reorder]
FORMS["ascontiguous"] += [_recorded_ascontiguous, dask_ops.ascontiguous]
for _log, _name in ((False, "softmax"), (True, "log_softmax")):
    FORMS[_name] += [partial(_recorded_softmax, _log), partial(dask_ops.softmax, _log)]
    FORMS[f"{_name}_backward"] += [partial(dask_ops.softmax_backward, _log)]
