"""The slots that a layout reaches, regardless of which index reaches each slot."""

from __future__ import annotations

from restride.layout.layout import Layout


def owned_slots(layout: Layout) -> Layout:
    """Describe the elements and the padding as a strided tensor, with one dimension for each block, slowest first.

    Pickles store a tensor's slots in this order, so it must not change.

    >>> print(owned_slots(Layout((3, 4, 3), blocks=[[(3, 0)], [(4, -16)], [(2, 1), (2, 4)]])))
    f32[4,2,2]:strides(16,4,1)
    """
    if not layout.size:
        return Layout(0, dtype=layout.dtype)
    blocks = sorted([(abs(stride), size) for _, size, stride in layout.blocks if stride], reverse=True)
    shape = [size for _, size in blocks]
    return Layout(shape, strides=[stride for stride, _ in blocks], dtype=layout.dtype, offset=layout.lowest)
