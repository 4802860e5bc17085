import math
import random

import ml_dtypes
import numpy as np
import pytest

import restride as rs
from restride import Layout
from restride.reference import memory

from support.buffers import guarded
from support.layouts import WIDTHS, random_layout, random_shape


def test_filling_writes_all_padding_and_nothing_else_and_checking_counts_it():
    padded = 0
    for seed in range(400):
        rng = random.Random(seed)
        layout = random_layout(rng, random_shape(rng, 3000), rng.choice(WIDTHS))
        buffer, around = guarded(layout.nbytes, rng)
        tensor, before = rs.Tensor(buffer, layout), around.copy()
        slots = memory.slots(buffer, layout).copy()
        memory.write(buffer, layout, memory.read(buffer, layout))
        dirty = np.flatnonzero(memory.slots(buffer, layout) != slots)
        want, around[:] = around.copy(), before

        report = rs.check_padding(tensor)
        assert (report.count, bool(report)) == (len(dirty), not len(dirty))
        assert {offender.offset for offender in report.offenders} <= set(dirty.tolist())
        assert rs.zero_pad(tensor) is tensor
        assert np.array_equal(around, want)
        assert rs.check_padding(tensor).ok
        padded += layout.is_padded
    assert padded > 150


def test_a_check_names_the_dirty_slots_and_a_reorder_cleans_them():
    storage = np.full(32, 0xFFFF, np.uint16)
    tensor = rs.Tensor(storage.view(np.float16), Layout((1, 24, 1, 1), "nChw16c", dtype="f16"))
    report = rs.check_padding(tensor)
    assert (report.ok, report.count) == (False, 8)
    assert report.offenders == tuple(((0, c, 0, 0), c, 0xFFFF) for c in range(24, 32))
    rs.reorder(np.ones((1, 24, 1, 1), np.float16), out=tensor)
    assert storage.tolist() == [0x3C00] * 24 + [0] * 8


def test_a_check_compares_bits():
    tensor = rs.empty(Layout(3, "A4a"), fill=-0.0)
    assert (rs.check_padding(tensor).ok, rs.check_padding(tensor, 0.0).ok, rs.check_padding(tensor, -0.0).ok) == (
        False,
        False,
        True,
    )
    assert rs.check_padding(rs.fill_padding(tensor, math.nan), math.nan)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.float32, 0.1), (np.float32, 1e-45), (np.float64, -math.inf), (np.float16, 65504),
        (ml_dtypes.bfloat16, -3.3), (ml_dtypes.float8_e4m3fn, -448), (ml_dtypes.float8_e8m0fnu, 1),
        (ml_dtypes.float8_e8m0fnu, 2.0**-127),
        (np.int8, -128), (np.uint64, 2**64 - 1), (np.int32, np.float32(7)), (np.bool_, True), (np.complex128, 1 - 2j),
    ],
)  # fmt: skip
def test_fills_have_the_bits_that_numpy_gives_them(dtype, value):
    assert rs.empty(Layout(1, "A2a", dtype=dtype), fill=value).data[0, 1:].tobytes() == np.array(value, dtype).tobytes()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("u8", 256), ("u8", -1), ("s8", 1.5), ("s32", math.nan), ("f16", 1e6), ("f16", 1e-9), ("e8m0", 0), ("e8m0", 3),
     ("f8_e4m3", math.inf), ("f32", 1j), ("bool", 2), ("f32", "0")],
)  # fmt: skip
def test_a_fill_that_the_type_cannot_hold_is_refused(dtype, value):
    with pytest.raises(rs.Error, match="fill"):
        rs.empty(Layout(1, "A2a", dtype=dtype), fill=value)


@pytest.mark.parametrize("call", [rs.zero_pad, rs.check_padding, lambda x: rs.fill_padding(x, 1)])
def test_a_bare_array_is_refused(call):
    with pytest.raises(rs.DTypeError, match="Tensor"):
        call(np.zeros(4))


def test_a_padding_plan():
    layout = Layout((2, 3), "aB4b", dtype="u8")
    tensor = rs.Tensor(bytearray(range(8)), layout)
    assert rs.plan(rs.PaddingProblem(layout))(tensor, fill=9).data.ravel().tolist() == [0, 1, 2, 9, 4, 5, 6, 9]
