"""A test of whether two operands have memory in common."""

from __future__ import annotations

from restride.blocks import Block, UndecidedError, intersect
from restride.layout import Layout


def share_memory(a: Layout, b: Layout, distance: int) -> bool:
    """Return whether two layouts share memory when the address of `b` is `distance` bytes after the address of `a`.

    Layouts that lie only in each other's gaps share none. The answer is True if a bounded search cannot tell.

    >>> evens = Layout(4, strides=[2], dtype="u8")
    >>> share_memory(evens, evens, 1), share_memory(evens, evens, 2)
    (False, True)
    """
    a_start, a_end = a._byte_range
    b_start, b_end = b._byte_range
    if max(a_start, distance + b_start) >= min(a_end, distance + b_end):
        return False
    nibble_distance = 2 * distance + _first_nibble(b) - _first_nibble(a)
    try:
        return intersect(_nibble_blocks(a), _nibble_blocks(b), nibble_distance)
    except UndecidedError:
        return True


def _nibble_blocks(layout: Layout) -> list[Block]:
    """Return blocks that reach every nibble of every element, so that types of any two widths can be compared."""
    nibbles = layout.dtype.bits // 4
    return [Block(nibbles, 1), *[Block(size, stride * nibbles) for _, size, stride in layout.blocks]]


def _first_nibble(layout: Layout) -> int:
    """Return 1 if the element at index 0 is the upper half of its byte, and otherwise 0."""
    return layout.offset % 2 if layout.dtype.bits < 8 else 0
