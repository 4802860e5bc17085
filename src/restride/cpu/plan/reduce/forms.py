"""How rows lie in vectors, and whether an array lies so in memory.

A vector has a **run** of neighbouring elements from each of some neighbouring rows. With 8 lanes, and rows a, b, c...:

    along rows      a0 a1 a2 a3 a4 a5 a6 a7     runs of 8    contiguous rows, and channels in blocks of 8 or more
    several rows    a0 a1 a2 .  b0 b1 b2 .      runs of 4    rows of 3 or 4, and channels in blocks of 4
    across rows     a0 b0 c0 d0 e0 f0 g0 h0     runs of 1    where it is the rows that are neighbours in memory

The vectors that those rows need are a **column**, and each is at a **position** in it. A **batch** is the columns that
the kernel takes together.
"""

from __future__ import annotations

from typing import NamedTuple

from restride.blocks import Block, Dim, ceil_div, normalized
from restride.cpu.plan.kernels import Direction
from restride.cpu.plan.reduce.scratch import MAX_COLUMNS
from restride.cpu.plan.row_arguments import Addressing, unblocked
from restride.symbolic import maximum, minimum

_BATCH = 128  # vectors. What is kept of them stays in the first cache, beside the lines that pass through it.
# Across rows, each position is a run of memory of its own, which must be long enough to be worth fetching.
_FAR_BATCH = 2560  # vectors, of which what is kept stays in the second cache
_COLUMNS_ACROSS, _MAX_BATCH = 16, 16_384  # the fewest columns, unless they would make more vectors than that
MIN_ROWS_ACROSS = 64


class Form(NamedTuple):
    lanes: int
    run: int

    @property
    def direction(self) -> Direction:
        return "along rows" if self.run == self.lanes else "across rows" if self.run == 1 else "several rows"

    @property
    def rows_per_vector(self) -> int:
        return self.lanes // self.run

    def columns(self, length: int, *, is_far: bool) -> int:
        """Of a batch. `is_far` says that the rows will probably have to come from memory."""
        positions = ceil_div(length, self.run)
        if self.run > 1:
            return maximum(1, minimum(MAX_COLUMNS, _BATCH // positions))
        least = maximum(MIN_ROWS_ACROSS // self.lanes, minimum(_COLUMNS_ACROSS, _MAX_BATCH // positions))
        return maximum(least, minimum(MAX_COLUMNS, (_FAR_BATCH if is_far else _BATCH) // positions))

    def addressing(self, digits: Dim | None, pitch: int) -> Addressing[int] | None:
        """Of an array whose rows lie `pitch` apart, each as `digits` say. None if vectors cannot be read from it."""
        steps = None if digits is None else _between_runs(digits, self.run)
        if steps is None or len(steps) > 2:
            return None
        if self.run < self.lanes and not (pitch == 1 if self.run == 1 else 0 <= pitch <= self.run):
            return None
        if len(steps) == 2:
            return Addressing(pitch, steps[0].stride, steps[0].size, steps[1].stride, 0)
        return unblocked(pitch, steps[0].stride if steps else self.run)


def form_for(lanes: int, length: int, digits: Dim | None, pitch: int, *, across: bool) -> Form:
    """The one in which the first input can be read where it lies, if there is any."""
    if across or length == 1:
        return Form(lanes, 1)
    forms = [Form(lanes, 1 << bits) for bits in range(1, lanes.bit_length())]
    usual = [form for form in forms if form.run >= min(length, lanes)]
    by_blocks = [form for form in forms if digits and digits[1:] and form.run == digits[0].size]
    return next((form for form in usual + by_blocks if form.addressing(digits, pitch)), usual[0])


def _between_runs(digits: Dim, run: int) -> Dim | None:
    """The blocks that lead from one run of a row to the next. None unless each run is contiguous."""
    if run == 1 or not digits:
        return digits
    (size, stride), *others = digits
    return None if stride != 1 or (others and size % run) else normalized([Block(ceil_div(size, run), run), *others])
