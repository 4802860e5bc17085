"""Aliases for the old modules that pickles of release 0.1 name. Later pickles name only `pickling.restore`."""

from __future__ import annotations

import sys
import types

from restride import problem
from restride.arrays import numpy_arrays, torch_tensors
from restride.ir.signature import Signature
from restride.notation import diagnostics
from restride.tuning import tuner

MOVED: dict[str, dict[str, object]] = {
    "arrays.numpy_kind": {"NUMPY": numpy_arrays.NUMPY},
    "arrays.torch_kind": {"kind_on": torch_tensors.torch_library},
    "notation.faults": {"TextError": diagnostics.TextError},
    "planning": {},
    "planning.problems": {
        "PaddingProblem": problem.PaddingProblem,
        "ReorderProblem": problem.ReorderProblem,
        "SoftmaxBackwardProblem": problem.SoftmaxBackwardProblem,
        "SoftmaxProblem": problem.SoftmaxProblem,
    },
    # Old problems were pickled with these objects. Unpickling a problem now discards them.
    "planning.transfer": {"Conversion": types.SimpleNamespace, "Transfer": types.SimpleNamespace},
    "problem.signature": {"Signature": Signature},
    "runtime.tuner": {"Tuning": tuner.Tuning},
}

for _module, _names in MOVED.items():
    _full_name = f"restride.{_module}"
    vars(sys.modules.setdefault(_full_name, types.ModuleType(_full_name))).update(_names)
