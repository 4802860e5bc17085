"""Where the things that a released pickle may name are now. A pickle names a class or a function by its module."""

from __future__ import annotations

import sys
import types

from restride import problem
from restride.interop import chunked, dask_ops
from restride.ops.contiguous import ascontiguous
from restride.tuning import tuner

MOVED: dict[str, dict[str, object]] = {
    "planning": {},
    "planning.problems": {
        "PaddingProblem": problem.PaddingProblem,
        "ReorderProblem": problem.ReorderProblem,
        "SoftmaxBackwardProblem": problem.SoftmaxBackwardProblem,
        "SoftmaxProblem": problem.SoftmaxProblem,
    },
    # A problem carried these along, and now drops them as it is opened.
    "planning.transfer": {"Conversion": types.SimpleNamespace, "Transfer": types.SimpleNamespace},
    "runtime.tuner": {"Tuning": tuner.Tuning, "tune": tuner.tune},
    # The rest are tasks in Dask's graphs.
    "chunked": {"DaskTensor": chunked.DaskTensor, "Storage": chunked.Storage, "_unpacked": chunked._unpacked},
    "ops.dask_ops": {"_reordered": dask_ops._reordered},
    "ops.reorder": {"_ascontiguous": ascontiguous, "ascontiguous": ascontiguous},
    "ops.softmax": {"_of_chunks": dask_ops._of_chunks},
}

for _module, _names in MOVED.items():
    vars(sys.modules.setdefault(f"restride.{_module}", types.ModuleType(f"restride.{_module}"))).update(_names)
