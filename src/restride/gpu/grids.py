"""Schedules for a GPU: a grid of programs, each of which takes one 2-D tile of a box.

The boxes and their loops are the CPU's. Each side of a tile is a nest of them, walked by one flat index, from which
every operand finds its offset by its own digits. One that is dense along a side has a single digit of stride 1 there,
which is what lets the compiler use wide, coalesced accesses.

    runs        the destination's fastest loop is the source's too, and lies along the rows
    transpose   the rows are the destination's fastest loops, and the columns the source's
    gather      a loop is a whole dim, with each operand's own blocks: for layouts that would need many boxes

Take rows of 8 elements that are dense in the destination and 10 apart in the source, 5 of them. The first side of the
tile walks both loops, with a flat index from 0 to 39. For the destination they merge into the digits `((40, 1),)`.
The source's are `((8, 1), (5, 10))`: index 19 is 3 + 2 * 8, and so lies at 3 * 1 + 2 * 10.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restride.arithmetic.reductions import DIAGONAL
from restride.arithmetic.transfer import Transfer, transfer_of
from restride.blocks import Block, Dim, ceil_div, normalized
from restride.dtypes import DType
from restride.errors import DTypeError
from restride.layout import Layout
from restride.nests.boxes import boxes_of, element_boxes, padding_boxes, restricted
from restride.nests.loops import DST, SRC, Box, simplified
from restride.problem import DequantizeProblem, PaddingProblem, Problem, QuantizeProblem, ReorderProblem, RowProblem
from restride.problem.masks import diagonal_of

# None of these has been tuned on hardware.
_MOST_BOXES = 8  # each is a launch
_TILE = 2048  # elements: 16 for each thread of four warps
_RUN = 64  # elements along a side, which are whole sectors of memory at any width
_LONGEST_ROW = 64 << 10  # bytes that a program holds at once. It passes three times over a longer row.

# One operand's digits for a nest, lowest first. Each is a count, (size, stride) of any inner blocks, and a stride.
Digits = tuple[tuple[int, ...], ...]


class Level(NamedTuple):
    """A loop in which each operand moves by blocks of its own."""

    size: int
    steps: int  # with the padding
    dims: tuple[Dim, ...]

    def stride(self, operand: int) -> float:
        return abs(self.dims[operand][0].stride) or math.inf


class Walk(NamedTuple):
    origin: int
    rows: Digits
    cols: Digits
    outer: Digits


class Grid(NamedTuple):
    """In a softmax's, the first side runs over the positions of a row, and the second over the rows."""

    strategy: str
    nests: tuple[tuple[Level, ...], ...]  # rows, columns and outer, each fastest first
    walks: dict[str, Walk]  # by operand. Where complex numbers go a part at a time, "part" is 1 for the imaginary.
    tile: tuple[int, int]
    reduces: bool = False  # whether it is a softmax's, in which one program takes all of the first side

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(_volume, self.nests))

    @property
    def programs(self) -> int:
        rows, cols, outer = self.counts
        return (1 if self.reduces else ceil_div(rows, self.tile[0])) * ceil_div(cols, self.tile[1]) * outer

    @property
    def limits(self) -> tuple[Digits, ...]:
        """For each nest, `(divisor, steps, size)` of its loops that run into padding."""
        return tuple(
            tuple((_volume(nest[:k]), each.steps, each.size) for k, each in enumerate(nest) if each.size < each.steps)
            for nest in self.nests
        )

    def __str__(self) -> str:
        rows, cols, outer = (" x ".join(str(level.steps) for level in nest) or "1" for nest in self.nests)
        head = f"{self.strategy}: {self.programs} programs, tile {self.tile[0]}x{self.tile[1]}"
        return f"{head}\n  loops  {outer}\n  rows   {rows}\n  cols   {cols}"


def refuse_on_gpu(dtype: DType) -> None:
    if dtype.stored_as_bits.bits < 8:
        raise DTypeError(f"{dtype.stored_as_bits} is not offered on a GPU, nor is any 4-bit type. Pack it on the CPU.")


def grids_of(problem: Problem) -> list[Grid]:
    """In any order: they write different slots, but for the fill."""
    if isinstance(problem, QuantizeProblem | DequantizeProblem) or len(problem.signature.outputs) > 1:
        raise DTypeError("Quantising, dequantising and compensation run only on the CPU. Bring it over with x.cpu().")
    layouts = problem.signature.arrays
    (output, dst), *_ = layouts.items()
    for layout in layouts.values():
        refuse_on_gpu(layout.dtype)
    if not dst.span:
        return []
    if not isinstance(problem, ReorderProblem):
        fill = Transfer.copy(None, dst.dtype)
        fills = [_moving({output: fill.dst}, *_levels(box)) for box in padding_boxes(dst, dst.shape)]
        return fills if isinstance(problem, PaddingProblem) else [_over_rows(problem), *fills]
    types, operands = {name: transfer_of(problem).type_of(name) for name in layouts}, list(layouts.values())
    boxes = list(itertools.islice(boxes_of(operands), _MOST_BOXES + 1))
    if len(boxes) <= _MOST_BOXES and not any(loop.table for box in boxes for loop in box.loops):
        return [_moving(types, *_levels(box)) for box in boxes]
    gather = _moving(types, (0,) * len(operands), _by_dims(operands))._replace(strategy="gather")
    return [gather, *[_moving(types, *_levels(box)) for box in padding_boxes(dst, dst.shape)]]


def _levels(box: Box) -> tuple[tuple[int, ...], list[Level]]:
    origin, loops = simplified(box)
    return origin, [Level(o.size, o.steps, tuple((Block(o.steps, stride),) for stride in o.strides)) for o in loops]


def _by_dims(layouts: Sequence[Layout]) -> list[Level]:
    dims = zip(*[layout.dim_blocks for layout in layouts], strict=True)
    levels = [Level(size, size, each) for size, each in zip(layouts[DST].shape, dims, strict=True) if size > 1]
    return sorted(levels, key=lambda level: level.stride(DST))


def _moving(types: Mapping[str, DType], origin: tuple[int, ...], levels: list[Level]) -> Grid:
    """`types` are the operands', of which a box of pure padding has only the first."""
    names, has_source = list(types)[: len(origin)], len(origin) > SRC
    if types[names[DST]].family == "complex":
        origin, levels = _in_parts([2 if types[name].family == "complex" else 1 for name in names], origin, levels)
        names.append("part")
    by_src = sorted(range(len(levels)), key=lambda k: levels[k].stride(SRC if has_source else DST))
    crosses = bool(levels) and by_src[0] > 0 and levels[0].stride(SRC) < math.inf
    rows = _first(levels[: by_src[0]] if crosses else levels, _RUN)
    rest = [levels[k] for k in by_src if k >= len(rows)]
    cols = _first(rest, max(_RUN if crosses else 1, _TILE // _volume(rows)))
    width = _side(_volume(cols), _TILE // _side(_volume(rows), _RUN if crosses else _TILE))
    strategy = "transpose" if crosses else "runs" if has_source else "fill"
    tile = _side(_volume(rows), _TILE // width), width
    return _grid(strategy, dict(zip(names, origin, strict=True)), (rows, cols, rest[len(cols) :]), tile)


def _in_parts(parts: list[int], origin: tuple[int, ...], levels: list[Level]) -> tuple[tuple[int, ...], list[Level]]:
    """With offsets that count each operand's 1 or 2 parts, a loop over those, and an operand that names them."""

    def widened(level: Level) -> Level:
        dims = [
            tuple(Block(size, stride * n) for size, stride in dim) for dim, n in zip(level.dims, parts, strict=True)
        ]
        return level._replace(dims=(*dims, (Block(level.steps, 0),)))

    innermost = Level(2, 2, tuple((Block(2, n - 1),) for n in (*parts, 2)))
    return (*map(operator.mul, origin, parts), 0), [innermost, *map(widened, levels)]


def _over_rows(problem: RowProblem) -> Grid:
    arrays = problem.signature.arrays
    dst, *_ = arrays.values()
    origin, nests = [0] * len(arrays), []
    if problem.causal:
        arrays[DIAGONAL], last_shown = diagonal_of(dst.shape, problem.causal)
        origin.append(-last_shown)
    for dims in (problem.axis, [dim for dim in range(dst.ndim) if dim not in problem.axis]):
        layouts = [restricted(layout, dims) for layout in arrays.values()]
        box, *others = itertools.islice(element_boxes(layouts), 2)
        moved, levels = ((0,) * len(origin), _by_dims(layouts)) if others else _levels(box)
        origin = list(map(sum, zip(origin, moved, strict=True)))
        nests.append(sorted(levels, key=lambda level: level.stride(SRC)))
    length, count = map(_volume, nests)
    along, across = (nest[0].stride(SRC) if nest else math.inf for nest in nests)
    longest = _LONGEST_ROW // problem.working.itemsize
    if across < along:
        together = _side(count, max(_RUN // 2, _TILE // _side(length, _TILE)))
        positions = min(_ceil_pow2(length), longest // 2 // together)
    else:
        positions = _ceil_pow2(length) if length <= longest else longest // 2
        together = _side(count, _TILE // positions)
    strategy, origins = "across rows" if across < along else "along rows", zip(arrays, origin, strict=True)
    return _grid(strategy, dict(origins), (*nests, []), (positions, together))._replace(reduces=True)


def _grid(strategy: str, origins: Mapping[str, int], nests: Sequence[Sequence[Level]], tile: tuple[int, int]) -> Grid:
    walks = {name: Walk(origins[name], *[_digits(nest, k) for nest in nests]) for k, name in enumerate(origins)}
    return Grid(strategy, tuple(map(tuple, nests)), walks, tile)


def _digits(nest: Sequence[Level], operand: int) -> Digits:
    dims = [level.dims[operand] for level in nest]
    if all(len(dim) == 1 for dim in dims):
        return tuple(map(tuple, normalized(Block(o.steps, dim[0].stride) for o, dim in zip(nest, dims, strict=True))))
    return tuple(
        (level.steps, *itertools.chain(*dim[:-1]), dim[-1].stride) for level, dim in zip(nest, dims, strict=True)
    )


def _first(levels: list[Level], goal: int) -> list[Level]:
    """As few as make `goal` steps."""
    return next((levels[:count] for count in range(len(levels)) if _volume(levels[:count]) >= goal), levels)


def _side(count: int, most: int) -> int:
    """A power of two, of which whole tiles overshoot the count by little."""
    side = min(_ceil_pow2(count), max(1, most))
    while side > _RUN and -count % side * 4 > count:
        side //= 2
    return side


def _ceil_pow2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _volume(nest: Sequence[Level]) -> int:
    return math.prod(level.steps for level in nest)
