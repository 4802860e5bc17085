"""Loop nests over several operands at once.

Between any two layouts, a reorder is a few *boxes*. A box is a perfect loop nest, and each loop has a size and one
stride for each operand. Transposing a 2x3x4 array to 4x2x3 takes three loops, of which two can be merged:

>>> for loop in simplified(Box((0, 0), (Loop(2, (3, 12)), Loop(3, (1, 4)), Loop(4, (6, 1))))).loops:
...     print(loop)
6:(1,4)
4:(6,1)
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

# The positions of the operands among a loop's strides. A box that holds only padding has no source.
DST = 0
SRC = 1


class Loop(NamedTuple):
    """One loop of a nest. It prints as `size+pad:(strides)`, and its strides count elements."""

    size: int
    strides: tuple[int, ...]
    pad: int = 0  # extra steps, which write the destination's padding and read nothing new
    table: tuple[tuple[int, ...], ...] = ()  # each operand's offset at every step, if strides cannot describe them

    @property
    def steps(self) -> int:
        return self.size + self.pad

    def offsets(self, operand: int) -> Sequence[int]:
        """Return an operand's offset at every step. In the padding, an input stays at its last element."""
        if self.table:
            return self.table[operand]
        stride = self.strides[operand]
        count = self.steps if operand == DST else self.size
        offsets = range(0, count * stride, stride) if stride else [0] * count
        return offsets if count == self.steps else [*offsets, *[offsets[-1]] * self.pad]

    def __str__(self) -> str:
        strides = "table" if self.table else f"({','.join(map(str, self.strides))})"
        pad = f"+{self.pad}" if self.pad else ""
        return f"{self.size}{pad}:{strides}"


class Box(NamedTuple):
    origin: tuple[int, ...]  # each operand's offset at the first step
    loops: tuple[Loop, ...]

    def at(self, loop: Loop, step: int) -> tuple[int, ...]:
        """Return each operand's offset after so many steps of one loop."""
        return tuple([offset + step * stride for offset, stride in zip(self.origin, loop.strides, strict=True)])

    def replacing(self, loop: Loop, new: Loop) -> tuple[Loop, ...]:
        """Return the box's loops, with one of them replaced."""
        return tuple([new if other is loop else other for other in self.loops])


def volume(loops: Iterable[Loop]) -> int:
    """Return the number of iterations of a nest, including its padding."""
    steps = 1
    for size, _, pad, _ in loops:
        steps *= size + pad
    return steps


def nest_offsets(loops: Iterable[Loop], operand: int) -> Sequence[int]:
    """Return an operand's offset at every iteration of a nest. The first loop is the innermost."""
    offsets: Sequence[int] = (0,)
    for loop in loops:
        outer = loop.offsets(operand)
        offsets = outer if len(offsets) == 1 else [base + offset for base in outer for offset in offsets]
    return offsets


def reversed_along(box: Box, loop: Loop) -> Box:
    """Return an equivalent box in which one loop runs backwards."""
    flipped = Loop(loop.size, tuple([-stride for stride in loop.strides]))
    return Box(box.at(loop, loop.size - 1), box.replacing(loop, flipped))


def simplified(box: Box) -> Box:
    """Return a box in canonical form: with merged loops, sorted by their positive strides in the destination."""
    for loop in box.loops:
        if loop.strides[DST] < 0 and not (loop.pad or loop.table):
            box = reversed_along(box, loop)
    return Box(box.origin, merged(sorted(box.loops, key=lambda loop: abs(loop.strides[DST]))))


def merged(nest: Iterable[Loop]) -> tuple[Loop, ...]:
    """Drop loops of one step, and merge each loop into the loop before it if it continues that in every operand."""
    loops: list[Loop] = []
    for loop in nest:
        if loop.size + loop.pad == 1:
            continue
        if loops and _continues(loops[-1], loop):
            inner = loops.pop()
            loop = Loop(inner.size * loop.size, inner.strides, inner.size * loop.pad)
        loops.append(loop)
    return tuple(loops)


def _continues(inner: Loop, outer: Loop) -> bool:
    size, strides, pad, table = inner
    return not (pad or table or outer.table) and outer.strides == tuple([size * stride for stride in strides])


def split(box: Box, loop: Loop, at: int) -> tuple[Box, Box]:
    """Split a box in two before step `at` of one loop. The second box gets that loop's padding."""
    first = Loop(at, loop.strides)
    second = Loop(loop.size - at, loop.strides, loop.pad)
    return Box(box.origin, box.replacing(loop, first)), Box(box.at(loop, at), box.replacing(loop, second))


def run_of(loops: Iterable[Loop], operand: int, width: int = 1) -> list[Loop]:
    """Return the loops that together are contiguous in an operand, innermost first. The first has stride `width`."""
    candidates = [loop for loop in loops if not loop.table][::-1]  # A dictionary would pin symbolic strides.
    run = []
    while loop := next((loop for loop in candidates if loop.strides[operand] == width), None):
        candidates = [other for other in candidates if other.strides[operand] != width]
        run.append(loop)
        width *= loop.steps if operand == DST else loop.size
    return run
