"""The old modules that pickles of release 0.1 name. Later pickles name only `pickling.restore`."""

from __future__ import annotations

import sys
import types

from restride import problem
from restride.arrays import numpy_arrays, torch_tensors
from restride.tuning import tuner

MOVED: dict[str, dict[str, object]] = {
    "arrays.numpy_kind": {"NUMPY": numpy_arrays.NUMPY},
    "arrays.torch_kind": {"kind_on": torch_tensors.torch_library},
    "planning": {},
    "planning.problems": {
        "PaddingProblem": problem.PaddingProblem,
        "ReorderProblem": problem.ReorderProblem,
        "SoftmaxBackwardProblem": problem.SoftmaxBackwardProblem,
        "SoftmaxProblem": problem.SoftmaxProblem,
    },
    # A problem carried these along, and now drops them as it is opened.
    "planning.transfer": {"Conversion": types.SimpleNamespace, "Transfer": types.SimpleNamespace},
    "runtime.tuner": {"Tuning": tuner.Tuning},
}

for _module, _names in MOVED.items():
    vars(sys.modules.setdefault(f"restride.{_module}", types.ModuleType(f"restride.{_module}"))).update(_names)
