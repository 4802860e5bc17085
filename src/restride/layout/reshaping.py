"""Giving a layout another shape, or another type, without moving data.

Both shapes are cut, from the right, into the shortest groups of dims with equal products. A group's blocks are one
long mixed-radix number, which the new dims share out. That fails where a new dim would end in the middle of a digit,
or where padding would end up anywhere but past the end of a dim.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from restride.blocks import Block, Dim, capacity, normalized
from restride.errors import LayoutError


def resolved_shape(old: Sequence[int], new: tuple[int, ...]) -> tuple[int, ...]:
    """`new` with its -1, if it has one, worked out."""
    size, known = math.prod(old), math.prod(n for n in new if n != -1)
    if new.count(-1) == 1 and known > 0 and size % known == 0:
        new = tuple(size // known if n == -1 else n for n in new)
    if any(n < 0 for n in new) or math.prod(new) != size:
        raise LayoutError(f"The shape {tuple(old)} has {size} elements, which do not fill the shape {new}.")
    return new


def reshaped(shape: Sequence[int], dims: Sequence[Dim], new: Sequence[int]) -> list[Dim]:
    empty = 0 in shape
    old = [(size, dim) for size, dim in zip(shape, dims, strict=True) if capacity(dim) != 1]
    sizes, result = list(new), list[Dim]()
    while old or sizes:
        if sizes and sizes[-1] == 1 and not (old and old[-1][0] == 1):
            result.append((Block(sizes.pop(), 0),))
        elif old and sizes and old[-1][0] == sizes[-1]:
            result.append(old.pop()[1])
            sizes.pop()
        elif empty:  # nothing has an offset, so whatever does not pair up may have any blocks
            return [(Block(size, 1),) for size in sizes] + result[::-1]
        elif sizes and (shared := _shared_out(*_next_group(old, sizes))):
            result += shared
        else:
            raise LayoutError(
                f"No layout gives these offsets to the shape {tuple(new)}: its dims would cut across the strides, "
                f"blocks or padding of {tuple(shape)}. Reorder to row-major first: "
                f"restride.reorder(t).reshape({tuple(new)})."
            )
    return result[::-1]


def _next_group(old: list[tuple[int, Dim]], sizes: list[int]) -> tuple[list[tuple[int, Dim]], list[int]]:
    """Take the last group off both lists, and return it fastest dim first."""
    group, parts = [old.pop()], [sizes.pop()]
    while (have := math.prod(size for size, _ in group)) != (want := math.prod(parts)):
        if have < want:
            group.append(old.pop())
        else:
            parts.append(sizes.pop())
    return group, parts


def _shared_out(group: list[tuple[int, Dim]], parts: list[int]) -> list[Dim] | None:
    group = [group[0], *[(size, dim) for size, dim in group[1:] if size > 1]]  # as in oneDNN, their padding is let go
    if any(capacity(dim) != size for size, dim in group[:-1]):
        return None
    blocks = list(normalized(block for _, dim in group for block in dim))
    dims = []
    for wanted in parts[:-1]:
        dim = []
        while wanted > 1:
            size, stride = blocks.pop(0)
            taken = min(size, wanted)
            if max(size, wanted) % taken:
                return None
            if taken < size:
                blocks.insert(0, Block(size // taken, stride * taken))
            dim.append(Block(taken, stride))
            wanted //= taken
        dims.append(tuple(dim) or (Block(1, 0),))
    return [*dims, tuple(blocks)]


def retyped(dims: Sequence[Dim], axis: int, old: int, new: int) -> list[Dim] | None:
    """The blocks of the same bytes as elements of `new` bits. Along `axis`, each old one is split, or several are
    joined.

    >>> retyped([(Block(3, 2),), (Block(2, 1),)], 1, 32, 4)
    [(Block(size=3, stride=16),), (Block(size=16, stride=1),)]
    """
    unit = min(old, new)
    dims = [tuple([Block(size, stride * old // unit) for size, stride in dim]) for dim in dims]
    fastest, *others = normalized([Block(old // unit, 1), *dims[axis]]) or [Block(1, 1)]
    ratio = new // unit
    if ratio > 1 and (fastest.stride != 1 or fastest.size % ratio):
        return None
    dims[axis] = (Block(fastest.size // ratio, fastest.stride * ratio), *others)
    if any(size > 1 and stride % ratio for dim in dims for size, stride in dim):
        return None
    return [tuple([Block(size, stride // ratio) for size, stride in dim]) for dim in dims]
