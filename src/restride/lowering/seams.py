"""Placing a tensor at some index of a larger one, which may lie in the middle of a block.

Take 8 channels that go to channel 2 of a tensor in blocks of 4. No layout reaches just those, but three do:

    destination    . . a a | b b b b | c c . .

If the source has blocks of 4 as well, each half of a block is a piece of its own, repeated for every block.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from restride.blocks import Block, Dim, offset_in
from restride.layout import Layout
from restride.nests.boxes import Piece, cut_at, periods_of


def placed(src: Layout, dst: Layout, axis: int, start: int) -> Iterator[tuple[Layout, Layout]]:
    """Pairs of views, of `src` and of where it goes. Those of `dst` have none of its padding along the axis."""
    if src.size:
        for index, digits in _pieces(src.dim_blocks[axis], dst.dim_blocks[axis], src.shape[axis], start):
            yield _view(src, axis, (index, digits)), _view(dst, axis, (start + index, digits))


def _pieces(src: Dim, dst: Dim, size: int, start: int) -> Iterator[Piece]:
    """By the source's indices."""
    places = periods_of([src, dst])
    if not any(start % place for place in periods_of([src])):
        yield from ((index - start, digits) for index, digits in cut_at(start, start + size, places))
        return
    shifted = [place for place in periods_of([dst]) if start % place]
    own = sorted({*periods_of([src]), *set(places) - set(shifted)}, reverse=True)
    if not shifted:
        yield from cut_at(0, size, own)
        return

    def between(low: int, high: int) -> Iterator[Piece]:
        edges = {low, high, *[edge for place in shifted for edge in range(low + -start % place, high, place)]}
        for first, stop in itertools.pairwise(sorted(edges)):
            yield from cut_at(first, stop, own)

    periods, period = size // math.lcm(*places), math.lcm(*places)
    yield from ((index, [*digits, (periods, period)]) for index, digits in between(0, period if periods else 0))
    yield from between(periods * period, size)


def _view(layout: Layout, axis: int, piece: Piece) -> Layout:
    (index, digits), dim, dims, shape = piece, layout.dim_blocks[axis], list(layout.written_blocks), list(layout.shape)
    origin = offset_in(dim, index)
    blocks = [Block(count, offset_in(dim, index + step) - origin) for count, step in digits if count > 1]
    dims[axis], shape[axis] = tuple(blocks) or (Block(1, 0),), math.prod(count for count, _ in digits)
    return Layout._assemble(shape, layout.dtype, dims, layout.offset + origin)
