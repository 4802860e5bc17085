"""A view of a layout must reach the offsets that the same view of a NumPy array of its offsets holds."""

import itertools
import math
import random

import numpy as np
import pytest

import restride as rs
from restride import Layout
from restride.reference.memory import offsets

from support.layouts import random_layout, random_shape


def padding_of(layout):
    return set(offsets(layout, padded=True).ravel().tolist()) - set(offsets(layout).ravel().tolist())


def check_view(view, parent, want):
    assert view.shape == want.shape
    assert np.array_equal(offsets(view), want)
    assert padding_of(view) <= padding_of(parent)


def is_expressible(sequence):
    """By trying every way to write its length as a product."""
    if len(sequence) <= 2:
        return True
    for size in (size for size in range(2, len(sequence) + 1) if len(sequence) % size == 0):
        rows = sequence.reshape(-1, size)
        if np.all(np.diff(rows) == rows[0, 1] - rows[0, 0]) and is_expressible(rows[:, 0]):
            return True
    return False


@pytest.mark.parametrize("blocks", [[(4, 1), (6, 100)], [(2, 7), (3, 1), (4, 50)], [(3, -1), (9, 10)]])
def test_a_slice_is_refused_only_if_no_blocks_express_it(blocks):
    parent = Layout(22, blocks=[blocks])
    for start, stop, step in itertools.product(range(22), [None, *range(23)], [1, 2, 3, 4, 5, -1, -2]):
        want = offsets(parent)[start:stop:step]
        try:
            view = parent[start:stop:step]
        except rs.LayoutError:
            assert not is_expressible(want)
        else:
            check_view(view, parent, want)
            assert not view.is_padded or (step == 1 and stop in (None, 22))


def test_random_indexing_transposing_and_reshaping():
    accepted = 0
    for seed in range(1500):
        rng = random.Random(seed)
        parent = random_layout(rng, random_shape(rng, 600), "f32")
        want, order = offsets(parent), rng.sample(range(parent.ndim), parent.ndim)
        check_view(parent.transpose(order), parent, want.transpose(order))
        key = [
            rng.choice([slice(None), rng.randrange(-n, n), slice(rng.randrange(n), None), slice(None, None, -1)])
            for n in parent.shape
        ]
        key.insert(rng.randrange(len(key) + 1), rng.choice([None, ...]))
        first = rng.choice([n for n in range(1, parent.size + 1) if parent.size % n == 0])
        shape = rng.choice([(first, -1), (1, first, -1, 1), (*parent.shape[:1], -1), (-1, *parent.shape[-1:])])
        for view in (lambda x: x[tuple(key)], lambda x: x.reshape(shape)):  # noqa: B023
            try:
                check_view(view(parent), parent, np.asarray(view(want)))
                accepted += 1
            except rs.LayoutError:
                assert not parent.is_contiguous
    assert accepted > 2000


def test_a_view_never_gains_padding():
    parent = Layout((2, 40, 3, 3), "nChw16c")
    with pytest.raises(rs.LayoutError, match="cut across its blocks"):
        parent[:, :20]
    assert (parent[:, :5].is_padded, parent[:, :32].is_padded) == (False, False)
    assert parent[:, 16:].padded_shape == (2, 32, 3, 3)
    assert parent[1:].storage_shape == (1, 3, 3, 3, 16)


def test_reshape_keeps_padding_and_refuses_to_move_data():
    blocked = Layout((2, 17, 4, 5), "nChw16c")
    assert blocked.reshape(2, 17, 20) == Layout((2, 17, 20), "nCw16c")
    for layout, shape in [(blocked, (34, 20)), (Layout((2, 3), strides=(7, 2)), (3, 2)), (Layout((2, 3)), (4, -1))]:
        with pytest.raises(rs.LayoutError):
            layout.reshape(shape)
    assert math.prod(Layout((0, 3)).reshape(3, 0, 5).storage_shape) == 0


@pytest.mark.parametrize("key", [2, -3, (0, 0, 0), (..., ...), [0], True, 1.0, slice(0, 1, 0), slice("a")])
def test_bad_indices_are_refused(key):
    with pytest.raises(rs.LayoutError):
        Layout((2, 3))[key]


@pytest.mark.parametrize("axes", [(0, 0), (0,), (0, 2), (0, 1, 2)])
def test_bad_permutations_are_refused(axes):
    with pytest.raises(rs.LayoutError, match="once"):
        Layout((2, 3)).transpose(axes)
