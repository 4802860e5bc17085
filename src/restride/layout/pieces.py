"""Cutting a tensor into pieces that are views in each of several layouts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from restride.blocks import capacity, ceil_div, offset_in
from restride.layout.layout import Layout

Piece = tuple[slice, ...]


def split_granularity(layouts: Sequence[Layout]) -> list[int]:
    """For each dim, the step at whose multiples every layout can be cut.

    >>> split_granularity([Layout((2, 96), "aB16b"), Layout((2, 96), "Ba24b")])
    [1, 24]
    """
    each = [[capacity(dim[:-1]) for dim in layout.dim_blocks] for layout in layouts]
    return [math.lcm(*steps) for steps in zip(*each, strict=True)]


def pieces(layouts: Sequence[Layout], most: int, groups: Sequence[int] | None = None) -> list[Piece]:
    """Pieces of about `most` elements, as far as blocks and `groups` allow. Together they hold all the padding.

    Each cut goes where it leaves the longest runs in every layout, so a transposed file is taken in square tiles.
    """
    shape, steps = layouts[0].shape, split_granularity(layouts)
    steps = list(map(math.lcm, steps, groups or steps))
    if 0 in shape:
        return []
    extents = list(shape)

    def half(dim: int) -> int:
        return ceil_div(extents[dim], 2 * steps[dim]) * steps[dim]

    def shortest_run(dim: int) -> int:
        return min(abs(offset_in(layout.dim_blocks[dim], half(dim))) for layout in layouts)

    while math.prod(extents) > most and (dims := [d for d, extent in enumerate(extents) if half(d) < extent]):
        dim = max(dims, key=shortest_run)
        extents[dim] = half(dim)
    cuts = [[slice(at, min(at + n, size)) for at in range(0, size, n)] for n, size in zip(extents, shape, strict=True)]
    return list(itertools.product(*cuts))
