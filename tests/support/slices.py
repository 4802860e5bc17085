"""Takes and puts on drawn layouts, under forced choices, with every byte compared."""

import random

import numpy as np

import restride as rs
from restride.dtypes import DTYPES
from restride.problem import PutProblem, TakeProblem
from restride.reference import conversion, memory

from support import engine
from support.buffers import guarded
from support.layouts import WIDTHS, random_layout, random_shape


def check_random_slices(seed, target=None):
    rng = random.Random(seed)
    shape, puts = random_shape(rng, 8000) or (5,), rng.random() < 0.5
    axis = rng.randrange(len(shape))
    size, types = shape[axis], engine.random_types(rng) if rng.random() < 0.3 else [DTYPES[rng.choice(WIDTHS)]] * 2
    chosen = (
        rng.sample(range(size), rng.randint(1, size))
        if puts
        else rng.choices(range(size), k=rng.choice([1, 2, 7, 16, 33]))
    )
    if rng.random() < 0.3:  # Only a put that names every slice can stage its destination.
        chosen = rng.sample(range(size), size)
    kind = DTYPES[rng.choice(["s64", "s32", "s16", "u16", "u64"])]
    negative = rng.choice(["wrap", "skip", "skip", "refuse"])
    is_negative = np.array([kind.family == "signed" and negative != "refuse" and rng.random() < 0.3 for _ in chosen])
    is_skipped = is_negative & (negative == "skip")
    below_zero = [rng.choice([-1, -1, -(1 << kind.bits - 1)]) if negative == "skip" else k - size for k in chosen]
    given = np.where(is_negative, below_zero, chosen).astype(kind.long_name)
    shapes = [shape, (*shape[:axis], len(chosen), *shape[axis + 1 :])][:: -1 if puts else 1]
    src, dst = random_layout(rng, shapes[0], types[0], source=True), random_layout(rng, shapes[1], types[1])
    vector = rs.Layout(len(chosen), strides=[rng.choice([1, 1, 2, -1])], dtype=kind)
    problem = (PutProblem if puts else TakeProblem)(src, vector, dst, (axis,), negative)
    choices = engine.random_choices(rng)
    executable = engine.prepared(problem, choices, target)
    (x, _), (y, around), (indices, _) = (guarded(o.nbytes, rng, engine.placed(rng, target)) for o in (src, dst, vector))
    memory.write(indices, vector, given.view(f"u{kind.itemsize}"))

    before, values = around.copy(), memory.read(x, src)
    values = values if puts else np.take(values, chosen, axis)
    want = values if src.dtype is dst.dtype else conversion.convert(values, src.dtype, dst.dtype)
    old = np.take(memory.read(y, dst), chosen, axis) if puts else np.zeros_like(want)
    want = np.where(is_skipped.reshape(-1, *[1] * (len(shape) - axis - 1)), old, want)
    engine.run(executable, engine.origin(y, dst), engine.origin(x, src), engine.origin(indices, vector))

    context, after = "\n".join(map(str, [problem.key, given, choices, *executable.describe()])), around.copy()
    got = np.take(memory.read(y, dst), chosen, axis) if puts else memory.read(y, dst)
    assert np.all(got == want if src.dtype is dst.dtype else conversion.same_values(got, want, dst.dtype)), context
    around[:] = before
    if puts:
        elements = memory.read(y, dst)
        np.moveaxis(elements, axis, 0)[chosen] = np.moveaxis(got, axis, 0)
        memory.write(y, dst, elements, fill=None)
    else:
        memory.write(y, dst, got)
    assert np.array_equal(after, around), context
    return engine.schedule_of(executable)
