"""Exported functions beside the Python call of the same problem, and beside the plain C loops of exporting.c."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import restride as rs
from measuring import copy_library, race

_HEAD = (1, 85, 80, 80)
_IMAGE = (1, 3, 640, 640)
_FEATURES = (8, 64, 56, 56)

# For each function, its problem and the values of its scales and zero points.
CASES = {
    "decode": (
        rs.ReorderProblem(
            rs.Layout(_HEAD, "rknn:NC1HWC2,block=16", dtype="s8"), rs.Layout(_HEAD), src_scale=(), src_zero_point=()
        ),
        {"src_scale": 0.25, "src_zero_point": -3},
    ),
    "planes": (
        rs.ReorderProblem(rs.Layout(_IMAGE, "nhwc", dtype="u8"), rs.Layout(_IMAGE), src_scale=()),
        {"src_scale": 1 / 255},
    ),
    "block": (rs.ReorderProblem(rs.Layout(_FEATURES), rs.Layout(_FEATURES, "nChw16c")), {}),
    "transpose": (rs.ReorderProblem(rs.Layout((2000, 3000)), rs.Layout((2000, 3000), "ba")), {}),
    "softmax": (rs.SoftmaxProblem(rs.Layout((256, 1000)), rs.Layout((256, 1000)), 1), {}),
    "quantize": (rs.QuantizeProblem(rs.Layout((256, 4096)), "int8,scale=f32", group_shape=(1, -1)), {}),
}


class _Context(ctypes.Structure):
    _fields_ = (("threads", ctypes.c_int), *[(name, ctypes.c_void_p) for name in ("parallel_for", "pool", "scratch")])


@functools.cache
def _library(cpu, dynamic):
    """Return a shared library with every case's export and its loop."""
    with tempfile.TemporaryDirectory() as folder:
        objects = [rs.export(CASES[name][0], f"{folder}/{name}", cpu=cpu, dynamic=dynamic)[1] for name in CASES]
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", *flags, source, *objects, "-lm", "-o", f"{folder}/cases.so"], check=True)
        return ctypes.CDLL(f"{folder}/cases.so")


def suite(_, *, peer, cpu="native", dynamic=False):
    """`peer` is "python" or "C loop". A dynamic export is called with its own extent."""
    if copy_library() is None:  # There is no C compiler with OpenMP.
        return
    for name in CASES:
        yield _race(name, peer, _library(cpu, dynamic), dynamic)


def _race(name, peer, library, dynamic):
    problem, numbers = CASES[name]
    src = rs.reorder(np.random.default_rng(0).normal(0, 20, problem.src.shape), out=rs.empty(problem.src))
    if isinstance(problem, rs.QuantizeProblem):
        result = rs.quantize(src, problem.scheme, group_shape=problem.group_shape)
        outputs = [result.values, result.scale]
    else:
        result = rs.empty(problem.dst)
        outputs = [result]

    context = _Context(rs.get_threads(), ctypes.cast(library.parallel_for, ctypes.c_void_p))
    arguments = [ctypes.byref(context), *[ctypes.c_void_p(x.data.ctypes.data) for x in (*outputs, src)]]
    arguments += [ctypes.byref(ctypes.c_float(value)) for value in numbers.values()]
    extent = [ctypes.c_int64(problem.src.shape[0])] if dynamic else []
    runs = {
        "python": functools.partial(rs.plan(problem), src, result, **numbers),
        "C loop": functools.partial(library[f"{name}_loop"], *arguments),
        "restride": functools.partial(library[name], *arguments, *extent),
    }

    runs["python"]()
    expected = [output.unpack().copy() for output in outputs]
    for who in ("restride", peer):
        for output in outputs:
            output.data[...] = 0x55
        runs[who]()
        if not all(np.allclose(x.unpack(), want, 1e-4, 1e-9) for x, want in zip(outputs, expected, strict=True)):
            raise SystemExit(f"{who} is wrong on {problem.key}")
    return race(f"{name} {problem.src}", [(who, runs[who]) for who in ("restride", peer)])
