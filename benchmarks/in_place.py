"""Transposing and scaling a matrix of 8 to 400 MB in its own memory, beside `fastremap` and NumPy."""

import importlib.util
import math
import random

import numpy as np

import restride as rs
from measuring import aligned, copies, race

fastremap = importlib.util.find_spec("fastremap") and importlib.import_module("fastremap")


def suite(kind, seeds):
    for rng in map(random.Random, seeds):
        for dtype in ("f4", "f4", "f8", "u2", "u1") if kind != "scaling" else ("f4", "f8"):
            elements = math.exp(rng.uniform(math.log(8e6), math.log(4e8))) / np.dtype(dtype).itemsize
            rows = _extent(rng, math.sqrt(elements) * (1 if kind == "square" else 2 ** rng.uniform(-4, 4)))
            cols = rows if kind == "square" else _extent(rng, elements / rows)
            x = aligned(rows * cols * np.dtype(dtype).itemsize).view(dtype).reshape(rows, cols)
            x.reshape(-1)[:] = np.resize(np.arange(251, dtype=dtype), x.size)
            contenders = _scaling(x) if kind == "scaling" else _transposing(x)
            yield race(f"{rows}x{cols} {x.dtype}", [*contenders, *copies(2 * x.nbytes)], rounds=2)


def _extent(rng, about):
    return rng.choice([round(about), round(about), 1 << round(math.log2(about))])


def _transposing(x):
    out = x.reshape(x.shape[::-1])
    want = x.T.copy()
    if not np.array_equal(rs.reorder(x.T, out=out), want):
        raise SystemExit(f"restride is wrong on a matrix of {x.shape}")
    peers = [("fastremap", lambda: fastremap.asfortranarray(x))] if fastremap else []
    return [("restride", lambda: rs.reorder(x.T, out=out)), *peers]


def _scaling(x):
    want = -x
    if not np.array_equal(rs.reorder(x, out=x, src_scale=-1.0), want):
        raise SystemExit(f"restride is wrong on a matrix of {x.shape}")
    return [("restride", lambda: rs.reorder(x, out=x, src_scale=-1.0)), ("numpy", lambda: np.multiply(x, -1.0, out=x))]
