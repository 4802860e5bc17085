"""A grid of programs, each of which takes one tile of a cover: so many steps of each loop.

Memory is fast where each side is read or written in runs of 64 bytes or more, by accesses of 16. So a tile grows by
doubling whichever side's run is the shorter. An f32 transpose goes 2 x 1, 2 x 2, 4 x 2, and so on to 64 x 64.

Triton wants every extent to be a power of two, and a loop of 3 channels is then masked to 3 of 4, which cuts its run
short. An **exact** tile takes such a loop as it is, so that 3 x 1024 elements are one run, masked to 3072 of 4096.

The sizes follow from timings of 520 variants of such kernels on an H100. Ours have not been timed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from restride.blocks import ceil_div
from restride.gpu.plan.covers import Access, Cover, Limit
from restride.ir.passes import NO_MEMORY
from restride.nests.loops import Loop, run_of, volume

WIDEST = 16  # bytes that a thread moves at once
_SHORT = 64  # the longest loop that an exact tile takes whole
_RUN = 64  # bytes
_MOVE = 4096  # elements of a tile, and twice as many for an exact one of bytes
_LARGE_MOVE = 16_384  # for a transpose of narrow types or of rows that are not aligned, and half that if it converts
_EXCHANGED = 32 << 10  # bytes of a tile that passes through shared memory, of which AMD has 64 kB
_ROWS, _CHUNK, _HELD = 1024, 8192, 32_768  # f32 in a tile: of short rows for one warp, of a part of a long one, at most


class Grid(NamedTuple):
    origin: tuple[int, ...]
    inner: tuple[Loop, ...]  # of the tile
    outer: tuple[Loop, ...]  # from one tile to the next, fastest first
    accesses: Mapping[str, Access]
    real: tuple[Limit, ...]
    edges: tuple[Limit, ...]  # of the loops that tiles overshoot
    in_row: int  # how many of the first inner loops run within a row

    @property
    def programs(self) -> int:
        return volume(self.outer)

    @property
    def is_exact(self) -> bool:
        return any(loop.size != ceil_pow2(loop.size) for loop in self.inner)

    def width(self, access: Access) -> int:
        """The bits that one access can move, up to `WIDEST` bytes."""
        run = run_of(self.inner, access.track)
        steps = [loop.strides[access.track] for loop in (*self.inner, *self.outer) if loop not in run]
        steps += [stride for _, stride in access.lookup.blocks] if access.lookup else []
        return math.gcd(8 * WIDEST, access.dtype.bits * math.gcd(volume(run), self.origin[access.track], *steps))


def grid_of(cover: Cover, extents: Sequence[int], leader: Access) -> Grid:
    """Return the grid of tiles with these extents. Programs follow one another in the leader's memory order.

    The slowest loop keeps its edge even where tiles divide it, so that a new batch size needs no new kernel.
    """
    edges, order = list[Limit](), fastest_first(cover.box.loops, leader.track)
    for k, (loop, extent) in enumerate(zip(cover.box.loops, extents, strict=True)):
        if loop.size % extent or (k == order[-1] and 1 < extent < loop.size):
            cover, track = cover.with_track([int(other == k) for other in range(len(extents))])
            edges.append(Limit(track, loop.size))
    origin, loops = cover.box
    inner = [Loop(extent, loop.strides) for loop, extent in zip(loops, extents, strict=True) if extent > 1]
    outer = [
        Loop(ceil_div(loops[k].size, extents[k]), tuple([stride * extents[k] for stride in loops[k].strides]))
        for k in order
        if extents[k] < loops[k].size
    ]
    in_row = sum(extent > 1 for extent in extents[: cover.in_row])
    return Grid(origin, tuple(inner), tuple(outer), cover.accesses, cover.real, tuple(edges), in_row)


def for_moving(cover: Cover, sides: Sequence[Access]) -> Grid:
    """`sides` are the destination and any source. The tile is exact if that makes either's accesses wider."""
    leader, narrowest = max(sides, key=lambda side: side.dtype.bits), max(8, min(side.dtype.bits for side in sides))

    def tiled(most: int, *, exact: bool = False) -> Grid:
        return grid_of(cover, _Growth(cover, sides, exact).grow(most).extents, leader)

    def widths(grid: Grid) -> list[int]:
        return [grid.width(side) for side in sides]

    fits = 8 * _EXCHANGED // narrowest
    plain, exact = tiled(min(_MOVE, fits)), tiled(min(_MOVE << (leader.dtype.bits <= 8), fits), exact=True)
    if len(sides) > 1 and math.prod(widths(exact)) > math.prod(widths(plain)):
        return exact
    _, *crosses = {tuple(fastest_first(cover.box.loops, side.track)[:1]) for side in sides}
    if crosses and (leader.dtype.bits <= 16 or min(widths(plain)) < 8 * WIDEST):
        return tiled(min(_LARGE_MOVE >> (leader.dtype.bits > narrowest), fits))
    return plain


def for_rows(cover: Cover, sides: Sequence[Access], bits: int, *, may_cut: bool) -> list[int]:
    """The extents of a tile of floats of so many bits. It holds whole rows, or if they are too long, chunks of them.

    An operand that lies in another order than the first is exchanged through shared memory, which bounds the tile.
    """
    usual, chunk, held = (each * 32 // bits for each in (_ROWS, _CHUNK, _HELD))
    for each in cover.accesses.values():
        moving = [loop for loop in cover.box.loops if each.moves_along(loop)]
        is_alike = fastest_first(moving, each.track) == fastest_first(moving, sides[0].track)
        if each.array != NO_MEMORY and not is_alike and any(map(each.moves_along, cover.box.loops[: cover.in_row])):
            held = min(held, 8 * _EXCHANGED // max(8, each.dtype.bits))
    chunk, growth = min(chunk, held), _Growth(cover, sides)
    growth.extents[: cover.in_row] = [ceil_pow2(loop.size) for loop in cover.box.loops[: cover.in_row]]
    if math.prod(growth.grow(run=_RUN // 2).extents) <= held or not may_cut:
        return growth.grow(held // 4, run=_RUN).grow(usual if cover.in_row else _MOVE).extents
    return _Growth(cover, sides).grow(chunk // 8, run=2 * _RUN).grow(chunk, among=cover.in_row).grow(chunk).extents


class _Growth:
    def __init__(self, cover: Cover, sides: Sequence[Access], exact: bool = False) -> None:
        self._loops, self._sides, self._exact = cover.box.loops, sides, exact
        self.extents = [1] * len(self._loops)

    def grow(self, most: float = math.inf, *, run: float = math.inf, among: int | None = None) -> _Growth:
        """Until the tile has `most` elements, or each side's run has so many bytes. `among` is so many first loops."""
        while steps := [step for side in self._sides if (step := self._next(side, among))]:
            nbytes, k, extent = min(steps)
            if nbytes >= run or math.prod(self.extents) // self.extents[k] * extent > most:
                break
            self.extents[k] = extent
        return self

    def _next(self, side: Access, among: int | None) -> tuple[float, int, int] | None:
        """The bytes of a side's run, and the loop that would lengthen it, with its next extent.

        Once the run is long enough, a loop is passed over if doubling would leave much more of its last tile idle.
        """
        nbytes = side.dtype.bits / 8
        for k in fastest_first(self._loops[:among], side.track):
            size, extent = self._loops[k].size, self.extents[k]
            nbytes *= min(extent, size)
            is_whole = self._exact and size <= _SHORT and size != ceil_pow2(size)
            larger = size if is_whole else 2 * extent
            wastes = ceil_div(size, larger) * larger > 1.25 * ceil_div(size, extent) * extent
            if extent < size and not (wastes and nbytes >= _RUN):
                return nbytes, k, larger
        return None


def fastest_first(loops: Sequence[Loop], track: int) -> list[int]:
    """The loops' numbers. Those along which the track stands still come last."""
    return sorted(range(len(loops)), key=lambda k: abs(loops[k].strides[track]) or math.inf)


def ceil_pow2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def listed(loops: Iterable[Loop]) -> str:
    return " x ".join(str(loop.size) for loop in loops) or "1"
