"""Forms: how the elements of rows are assigned to vector lanes, and whether an array can be read in a given form.

A vector holds a **run** of adjacent elements from each of some adjacent rows. With 8 lanes, and rows a, b, c...:

    along rows      a0 a1 a2 a3 a4 a5 a6 a7     runs of 8    contiguous rows, and channels in blocks of 8 or more
    several rows    a0 a1 a2 .  b0 b1 b2 .      runs of 4    rows of 3 or 4, and channels in blocks of 4
    across rows     a0 b0 c0 d0 e0 f0 g0 h0     runs of 1    where the rows, not their elements, are adjacent in memory

The vectors that together hold those rows are a **column**, and each vector is at a **position** in its column. A
**batch** is the set of columns that the kernel processes together.
"""

from __future__ import annotations

from typing import NamedTuple

from restride.blocks import Block, Dim, ceil_div, normalized
from restride.cpu.plan.kernels import Direction
from restride.cpu.plan.reduce.scratch import MAX_COLUMNS
from restride.cpu.plan.row_arguments import Addressing, unblocked
from restride.symbolic import maximum, minimum

_BATCH = 128  # vectors. The values kept between stages stay in the L1 cache, beside the data that passes through it.
# Across rows, each position is a separate run of memory, which must be long enough to be worth fetching.
_FAR_BATCH = 2560  # vectors. The values kept between stages stay in the L2 cache.
_COLUMNS_ACROSS = 16  # the fewest columns of a batch across rows, unless they would exceed `_MAX_BATCH`
_MAX_BATCH = 16_384  # vectors
MIN_ROWS_ACROSS = 64


class Form(NamedTuple):
    lanes: int
    run: int

    @property
    def direction(self) -> Direction:
        if self.run == self.lanes:
            return "along rows"
        return "across rows" if self.run == 1 else "several rows"

    @property
    def rows_per_vector(self) -> int:
        return self.lanes // self.run

    def columns(self, length: int, *, is_far: bool) -> int:
        """Return the columns of a batch. `is_far` says that the rows will probably come from main memory."""
        positions = ceil_div(length, self.run)
        if self.run > 1:
            return maximum(1, minimum(MAX_COLUMNS, _BATCH // positions))
        least = maximum(MIN_ROWS_ACROSS // self.lanes, minimum(_COLUMNS_ACROSS, _MAX_BATCH // positions))
        return maximum(least, minimum(MAX_COLUMNS, (_FAR_BATCH if is_far else _BATCH) // positions))

    def addressing(self, digits: Dim | None, pitch: int) -> Addressing[int] | None:
        """Return the addressing of an array whose rows are `pitch` apart, and each laid out by the blocks `digits`.

        Return None if vectors of this form cannot be read from the array.
        """
        steps = None if digits is None else _between_runs(digits, self.run)
        if steps is None or len(steps) > 2:
            return None
        if self.run < self.lanes:
            rows_fit_one_load = pitch == 1 if self.run == 1 else 0 <= pitch <= self.run
            if not rows_fit_one_load:
                return None
        if len(steps) == 2:
            return Addressing(pitch, steps[0].stride, steps[0].size, steps[1].stride, 0)
        return unblocked(pitch, steps[0].stride if steps else self.run)


def form_for(lanes: int, length: int, digits: Dim | None, pitch: int, *, across: bool) -> Form:
    """Return the form in which the leading input can be read in its own layout, or else the usual form."""
    if across or length == 1:
        return Form(lanes, 1)
    forms = [Form(lanes, 1 << bits) for bits in range(1, lanes.bit_length())]
    usual = [form for form in forms if form.run >= min(length, lanes)]
    by_blocks = [form for form in forms if digits and digits[1:] and form.run == digits[0].size]
    return next((form for form in usual + by_blocks if form.addressing(digits, pitch)), usual[0])


def _between_runs(digits: Dim, run: int) -> Dim | None:
    """Return the blocks that lead from one run of a row to the next, or None unless each run is contiguous."""
    if run == 1 or not digits:
        return digits
    (size, stride), *others = digits
    if stride != 1 or (others and size % run):
        return None
    return normalized([Block(ceil_div(size, run), run), *others])
