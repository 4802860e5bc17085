"""Whether two operands have memory in common."""

from __future__ import annotations

from restride.blocks import Block, UndecidedError, meet
from restride.layout import Layout


def share_memory(a: Layout, b: Layout, distance: int) -> bool:
    """Whether they do when the address of `b` is `distance` bytes after that of `a`.

    False where each lies only in the other's holes. True where a bounded search cannot tell.

    >>> evens = Layout(4, strides=[2], dtype="u8")
    >>> share_memory(evens, evens, 1), share_memory(evens, evens, 2)
    (False, True)
    """
    (low, end), (other_low, other_end) = a._extent, b._extent
    if max(low, distance + other_low) >= min(end, distance + other_end):
        return False
    nibbles_a, nibbles_b = (
        [Block(each.dtype.bits // 4, 1), *[Block(n, stride * each.dtype.bits // 4) for _, n, stride in each.blocks]]
        for each in (a, b)
    )
    halves = [each.offset % 2 if each.dtype.bits < 8 else 0 for each in (a, b)]
    try:
        return meet(nibbles_a, nibbles_b, 2 * distance + halves[1] - halves[0])
    except UndecidedError:
        return True
