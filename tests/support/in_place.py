"""Reorders whose source starts where their destination does, on drawn layouts and with small cache blocks."""

import random

import numpy as np

import restride as rs
from restride.cpu.executable import InPlaceExecutable
from restride.cpu.plan.choices import Choices
from restride.dtypes import DTYPES
from restride.lowering import lower
from restride.reference import conversion, memory

from support import engine
from support.buffers import guarded
from support.layouts import WIDTHS, random_layout, random_shape

_WHOLE_BYTES = [name for name in WIDTHS if DTYPES[name].bits >= 8]


def _coinciding(rng):
    shape = random_shape(rng, 6000) or (3,)
    src_type, dst_type = rng.choice([("f32", "f32"), ("f32", "s32"), ("bf16", "f16"), ("u8", "s8"), ("u4", "s4")])
    src = random_layout(rng, shape, src_type)
    dst = rs.Layout(shape, blocks=src.written_blocks, offset=src.offset, dtype=dst_type)
    options, values = engine.random_options(rng, shape, src.dtype, dst.dtype)
    return src, dst, options, values or {"src_scale": 0.5}


def _matrices(rng):
    """A batch of matrices whose entries may be runs. Square ones may have a pitch, and a loop between their two."""
    dtype = rng.choice(_WHOLE_BYTES)
    batch, cell = rng.choice([1, 1, 3]), rng.choice([1, 1, 1, 2, 3, 40])
    rows, cols = (rng.choice([rng.randint(2, 9), rng.randint(2, 90), 32]) for _ in range(2))
    if rng.random() < 0.6:
        shape = (batch, rows, cols, cell)
        return rs.Layout(shape, dtype=dtype), rs.Layout(shape, "acbd", dtype=dtype), {}, {}
    between = rng.choice([1, 1, 2])
    step = cell + rng.choice([0, 0, 1])
    middle = rows * step + rng.choice([0, 5])
    pitch = middle * between
    shape = (batch, rows, between, rows, cell)
    strides = [(rows * pitch, a, middle, b, 1) for a, b in ((pitch, step), (step, pitch))]
    return *[rs.Layout(shape, strides=each, dtype=dtype) for each in strides], {}, {}


def check_random_in_place(seed):
    """Check every byte of one buffer that is both operands, and return the schedule."""
    rng = random.Random(seed)
    src, dst, options, values = rng.choice([_coinciding, _matrices, _matrices])(rng)
    shapes = {name: np.shape(value) for name, value in values.items() if name != "beta"}
    problem = rs.ReorderProblem(src, dst, accumulate="beta" in values, **shapes, **options)
    choices = Choices(block=rng.choice([None, 64, 512, 4096]), dst_run=rng.choice([None, 1, 16, 16]))
    (planned,) = lower(problem)
    executable = InPlaceExecutable.of(planned, 1, choices)
    if not src.size:
        return None
    assert executable, problem.key

    buffer, around = guarded(src.nbytes, rng)
    before = around.copy()
    terms = {name: conversion.expand_groups(value, src.shape, problem.group_shape) for name, value in values.items()}
    terms |= {"old": memory.read(buffer, dst), "saturate": problem.saturate, "rounding": problem.rounding}
    want = conversion.convert(memory.read(buffer, src), src.dtype, dst.dtype, **terms)
    parameters = [np.array(values[name], problem.working_type.long_name) for name in problem.varying_numbers]
    fill = rng.getrandbits(dst.dtype.bits)
    engine.run(executable, *[engine.origin(buffer, dst)] * 2, *parameters, values=values, fill=fill)

    context = "\n".join(map(str, [problem.key, choices, *executable.describe()]))
    got, after = memory.read(buffer, dst), around.copy()
    assert np.all(conversion.same_values(got, want, dst.dtype) if problem.converts else got == want), context
    around[:] = before
    memory.write(buffer, dst, got, fill)
    assert np.array_equal(after, around), context
    return executable.schedule
