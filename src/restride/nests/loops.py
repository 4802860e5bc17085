"""Loop nests over several operands at once.

Whatever the layouts, a reorder comes down to a few boxes. A box is a nest of loops, and a loop is a count with one
stride for each operand. Transposing a 2x3x4 array to 4x2x3 is three loops, of which two merge:

>>> for loop in simplified(Box((0, 0), (Loop(2, (3, 12)), Loop(3, (1, 4)), Loop(4, (6, 1))))).loops:
...     print(loop)
6:(1,4)
4:(6,1)
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

DST, SRC = 0, 1  # positions among the strides. A box of pure padding has no source.


class Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]
    pad: int = 0  # further steps, which reach the destination's padding and read nothing new
    table: tuple[tuple[int, ...], ...] = ()  # each operand's offsets, where no stride describes them

    @property
    def steps(self) -> int:
        return self.size + self.pad

    def offsets(self, operand: int) -> Sequence[int]:
        """One for each step. In the padding an input stays at its last element."""
        if self.table:
            return self.table[operand]
        stride, moving = self.strides[operand], self.steps if operand == DST else self.size
        offsets = range(0, moving * stride, stride) if stride else [0] * moving
        return offsets if moving == self.steps else [*offsets, *[offsets[-1]] * self.pad]

    def __str__(self) -> str:
        strides = "table" if self.table else f"({','.join(map(str, self.strides))})"
        return f"{self.size}{f'+{self.pad}' if self.pad else ''}:{strides}"


class Box(NamedTuple):
    origin: tuple[int, ...]  # each operand's offset at the first step
    loops: tuple[Loop, ...]

    def at(self, loop: Loop, step: int) -> tuple[int, ...]:
        """The origin, moved along one loop."""
        return tuple([offset + step * stride for offset, stride in zip(self.origin, loop.strides, strict=True)])

    def replacing(self, loop: Loop, new: Loop) -> tuple[Loop, ...]:
        return tuple([new if other is loop else other for other in self.loops])


def volume(loops: Iterable[Loop]) -> int:
    steps = 1
    for size, _, pad, _ in loops:
        steps *= size + pad
    return steps


def nest_offsets(loops: Iterable[Loop], operand: int) -> Sequence[int]:
    """An operand's offset at every step of a nest, whose first loop is the fastest."""
    offsets: Sequence[int] = (0,)
    for loop in loops:
        outer = loop.offsets(operand)
        offsets = outer if len(offsets) == 1 else [base + offset for base in outer for offset in offsets]
    return offsets


def reversed_along(box: Box, loop: Loop) -> Box:
    """The same box, with one loop running from its other end."""
    flipped = Loop(loop.size, tuple([-stride for stride in loop.strides]))
    return Box(box.at(loop, loop.size - 1), box.replacing(loop, flipped))


def simplified(box: Box) -> Box:
    """The fewest loops that do the same work, each moving forward in the destination, fastest there first."""
    for loop in box.loops:
        if loop.strides[DST] < 0 and not (loop.pad or loop.table):
            box = reversed_along(box, loop)
    return Box(box.origin, merged(sorted(box.loops, key=lambda loop: abs(loop.strides[DST]))))


def merged(nest: Iterable[Loop]) -> tuple[Loop, ...]:
    """Where one loop carries on from the one before it in every operand, they become one."""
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
    return not (pad or table or outer.table) and outer.strides == tuple(map(size.__mul__, strides))


def split(box: Box, loop: Loop, at: int) -> tuple[Box, Box]:
    """The steps of `loop` before `at`, and the rest."""
    head, tail = Loop(at, loop.strides), Loop(loop.size - at, loop.strides, loop.pad)
    return Box(box.origin, box.replacing(loop, head)), Box(box.at(loop, at), box.replacing(loop, tail))


def run_of(loops: Iterable[Loop], operand: int, width: int = 1) -> list[Loop]:
    """The loops that together walk an operand's memory without a gap, from units of `width` elements upward."""
    by_stride = {loop.strides[operand]: loop for loop in loops if not loop.table}
    run = []
    while (loop := by_stride.pop(width, None)) is not None:
        run.append(loop)
        width *= loop.steps if operand == DST else loop.size
    return run
