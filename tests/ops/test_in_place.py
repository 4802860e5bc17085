"""Reorders whose source starts where their destination does, which need no copy of the source."""

import tracemalloc

import numpy as np
import pytest

import restride as rs

from support.in_place import check_random_in_place
from support.marks import slow_but


@pytest.mark.parametrize("batch", slow_but(range(3), 0))
def test_drawn_layouts(batch, set_threads):
    set_threads(3)
    schedules = filter(None, map(check_random_in_place, range(60 * batch, 60 * batch + 60)))
    assert {"cycles", "repitch", "transpose"} <= {step.strategy for each in schedules for step in each.all_steps}


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def peak_of(call):
    """Return the most memory that Python and NumPy hold during a call, which is where a copy would be."""
    for _ in range(3):  # The first calls compile.
        call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1500, 1500), (1, 0)),
        ((2053, 1031), (1, 0)),
        ((1031, 2053), (1, 0)),
        ((900, 800, 3), (1, 0, 2)),
        ((50, 3, 120, 120), (0, 2, 3, 1)),
        ((2, 3, 600, 601), (0, 2, 3, 1)),
    ],
)
def test_a_large_transposition_copies_no_source(shape, axes, set_threads):
    set_threads(2)
    x = numbered(*shape)
    want = x.transpose(axes).copy()
    out = x.reshape(want.shape)
    rs.reorder(x.transpose(axes), out=out)
    assert np.array_equal(out, want)
    assert peak_of(lambda: rs.reorder(x.transpose(axes), out=out)) < x.nbytes // 8


def test_scaling_a_large_array_copies_no_source():
    x = numbered(1501, 1403)
    scale = np.float32(2.0 ** (np.arange(1403) % 3)).reshape(1, -1)
    want = x * scale + x / 2
    rs.reorder(x, out=x, src_scale=scale, beta=0.5)
    assert np.array_equal(x, want)
    assert peak_of(lambda: rs.reorder(x, out=x, src_scale=scale, beta=0.5)) < x.nbytes // 8


@pytest.mark.parametrize(
    "view",
    [lambda x: x[::-1], lambda x: x.T[::-1], lambda x: np.broadcast_to(x[0], x.shape)],
    ids=["flip", "rotation", "broadcast"],
)
def test_other_large_overlaps_give_what_a_copy_gives(view):
    x = numbered(700, 700)
    want = view(x).copy()
    assert np.array_equal(rs.reorder(view(x), out=x), want)


def test_scales_that_lie_in_the_destination_are_read_before_it_is_written():
    x = numbered(700, 700) % 5
    want = x * x[:1]
    assert np.array_equal(rs.reorder(x, out=x, src_scale=x[:1]), want)


def test_a_square_of_huge_entries_needs_no_whole_entry_as_scratch():
    x = numbered(2, 2, 1_000_003)
    assert np.array_equal(rs.reorder(x.transpose(1, 0, 2), out=x), numbered(2, 2, 1_000_003).transpose(1, 0, 2))
    assert peak_of(lambda: rs.reorder(x.transpose(1, 0, 2), out=x)) < 1e6
