"""The CPU engine's property tests, on the GPU's kernels."""

import itertools
import math
import random
from unittest import mock

import numpy as np
import pytest

import restride as rs
from restride import Layout
from restride.arithmetic.constants import NO_CONSTANTS
from restride.arrays import read
from restride.cpu.plan.reorder.strategies import STRATEGIES
from restride.dtypes import DTYPES
from restride.gpu.launch import is_interpreted
from restride.reference import numbers, softmax
from restride.runtime.backends import executable_on

from support.engine import check_random_conversion, check_random_reorder, check_reorder, prepared, run
from support.layouts import strategy_example
from support.rows import assert_close, cancellation, check_random_softmax
from support.targets import GPU

REAL = [dtype for dtype in DTYPES.values() if dtype.bits >= 8 and dtype.family != "complex"]


def strategies_of(check, seeds):
    return {grid.strategy for seed in seeds for grid in check(seed, GPU).steps}


@pytest.mark.parametrize("check", [check_random_reorder, check_random_conversion])
def test_random_layouts_types_and_scales(check):
    assert strategies_of(check, range(250)) == {"runs", "transpose", "gather", "fill"}


def test_random_softmaxes():
    assert strategies_of(check_random_softmax, range(250)) == {"along rows", "across rows", "fill"}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_problems_of_each_cpu_strategy(strategy):
    rng = random.Random(strategy)
    for dtype in ("u8", "f16", "f32", "c128"):
        assert check_reorder(*strategy_example(strategy, rng, dtype, dtype), rng, target=GPU).steps


def test_buffers_that_are_copied_to_the_device(monkeypatch):
    """This is how every other test here reaches a real GPU."""
    from support.gpu import Mirrored

    monkeypatch.setattr(Mirrored, "run", Mirrored.run_on_copies)
    for check in (check_random_conversion, check_random_softmax):
        assert strategies_of(check, range(25))


def patterns(dtype):
    """Every one of a narrow type. Of a wide one, those around every short run of leading bits, where the ties are."""
    if dtype.bits <= 16:
        return np.arange(2**dtype.bits).astype(f"u{dtype.itemsize}")
    rng, unsigned = np.random.default_rng(0), np.dtype(f"u{dtype.itemsize}")
    if dtype.family == "float":
        seeds = (rng.integers(-4096, 4096, 5000) * 2.0 ** rng.integers(-150, 60, 5000)).astype(dtype.long_name)
        seeds = np.concatenate([seeds, np.arange(-600, 600) / 2, [math.inf, -math.inf, math.nan]]).astype(seeds.dtype)
    else:
        seeds = rng.integers(0, 4096, 6000).astype(unsigned) << rng.integers(0, dtype.bits, 6000).astype(unsigned)
    bits = np.concatenate([seeds.view(unsigned), np.frombuffer(rng.bytes(16000), unsigned)])
    return np.concatenate([bits - 1, bits, bits + 1])


@pytest.mark.parametrize("src", REAL, ids=str)
def test_every_type_to_every_type(src):
    bits = patterns(src)
    for dst in REAL:
        variants = (
            [{"rounding": "away"}, {"rounding": "trunc"}]
            if dst == "s16"
            else [{"saturate": False}] * ("f8" in str(dst))
        )
        for options in [{}, *variants]:
            got = np.empty(bits.shape, f"u{dst.itemsize}")
            problem = rs.ReorderProblem(Layout(bits.shape, dtype=src), Layout(bits.shape, dtype=dst), **options)
            run(prepared(problem, None, GPU), got, bits)
            right = numbers.same(got, numbers.convert(bits, src, dst, **options), dst)
            assert right.all(), f"to {dst} {options}: {bits[~right][0]:#x} gave {got[~right][0]:#x}"


@pytest.mark.parametrize(("shape", "axis"), [((2, 40_001), 1), ((3000, 40), 0)])
def test_rows_too_long_for_one_tile(shape, axis):
    x = np.random.default_rng(0).normal(0, 5, shape).astype(np.float32)
    layout, y = Layout(shape), np.empty_like(x)
    for log, backward in itertools.product([False, True], repeat=2):
        want = softmax.forward(x.astype(float), (axis,), log=log)
        problem, inputs, absolute = rs.SoftmaxProblem(layout, layout, axis, log=log), [x], 2e-6 * log
        if backward:
            absolute = cancellation(want, x, (axis,), log, 2e-6)
            problem, inputs = rs.SoftmaxBackwardProblem(layout, layout, layout, axis, log=log), [want.astype("f4"), x]
            want = softmax.backward(inputs[0].astype(float), x.astype(float), (axis,), log=log)
        executable = prepared(problem, None, GPU)
        run(executable, y, *inputs)
        assert executable.steps[0].tile[0] < shape[axis]
        assert_close(y, want, "f32", absolute=absolute)


def test_offsets_past_32_bits():
    """Only three pages of the source are ever touched."""
    x, y = np.zeros(2**32 + 64, np.uint8), np.zeros((3, 2), np.uint8)
    x[[0, 1, 2**31, 2**31 + 1, 2**32, 2**32 + 1]] = range(1, 7)
    problem = rs.ReorderProblem(Layout((3, 2), strides=(2**31, 1), dtype="u8"), Layout.of(y))
    run(prepared(problem, None, GPU), y, x)
    assert y.tolist() == [[1, 2], [3, 4], [5, 6]]


def test_a_count_just_under_2_to_the_31():
    """The interpreter runs only the last program, which an overflow in the count of tiles would send astray."""
    x, y = np.full(1 << 16, 7, np.uint8), np.zeros(2**31 - 1, np.uint8)
    problem = rs.ReorderProblem(Layout(y.shape, strides=(0,), dtype="u8"), Layout.of(y))
    if not is_interpreted():
        run(prepared(problem, None, GPU), y, x)
        assert y.min() == 7
        return
    (launch,) = executable_on(problem, GPU).launches(NO_CONSTANTS, [read(y), read(x)])
    program = launch.kernel.fn.__globals__["program"]
    with mock.patch.dict(launch.kernel.fn.__globals__, program=lambda wide: program(wide) + (launch.programs - 1)):
        launch._replace(programs=1)()
    assert y[-2047:].min() == 7
