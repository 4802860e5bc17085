"""The order in which a layout's blocks lie in memory, and the oneDNN tag that describes that order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from restride.blocks import Dim, normalized
from restride.notation.placement import place_digits
from restride.notation.tags import LETTERS, Tag


class StorageBlock(NamedTuple):
    """A block, together with the dimension that it belongs to."""

    dim: int
    level: int  # The block's position within its dimension, lowest digit first.
    size: int
    stride: int


def storage_order(dims: Sequence[Dim], dim_order: Sequence[int] | None) -> list[StorageBlock]:
    """Return every block as written, slowest first. `dim_order`, which lists dimensions slowest first, breaks ties.

    A block of size 1 may have any stride. It is sorted by that stride only if a dense layout could have given it.
    Otherwise it is treated like a broadcast block, and goes just after the slowest block of the previous dimension.
    """
    blocks = [StorageBlock(axis, level, *block) for axis, dim in enumerate(dims) for level, block in enumerate(dim)]
    dense_strides = [1, *[abs(block.stride) * block.size for block in blocks if block.size > 1]]

    def has_meaningful_stride(block: StorageBlock) -> bool:
        return block.stride != 0 and (block.size != 1 or abs(block.stride) in dense_strides)

    def slowest_first(block: StorageBlock) -> tuple[int, int, int, int]:
        dim_position = dim_order.index(block.dim) if dim_order else block.dim
        return -abs(block.stride), -min(block.size, 2), dim_position, -block.level

    ordered = sorted(filter(has_meaningful_stride, blocks), key=slowest_first)
    if dim_order and any(block.size == 0 for block in blocks):
        # The strides of an empty layout do not show the order, so the outer blocks follow `dim_order`.
        ordered.sort(key=lambda block: dim_order.index(block.dim) if _is_outer(block, dims) else len(dims))
    for block in blocks:
        if block not in ordered:
            previous_dim = [position for position, other in enumerate(ordered) if other.dim == block.dim - 1]
            ordered.insert(previous_dim[0] + 1 if previous_dim else 0, block)
    return ordered


def find_tag(shape: Sequence[int], dims: Sequence[Dim], order: Sequence[StorageBlock]) -> Tag | None:
    """Return the tag that gives `shape` the blocks `dims`, or None if there is no such tag."""
    if len(shape) > len(LETTERS):
        return None
    outer = tuple(block.dim for block in order if _is_outer(block, dims))
    inner = tuple((block.dim, block.size) for block in order if not _is_outer(block, dims) and block.size > 1)
    tag = Tag(outer, inner)
    tag_dims = place_digits(shape, tag.digit_format).dims
    return tag if all(normalized(a) == normalized(b) for a, b in zip(tag_dims, dims, strict=True)) else None


def _is_outer(block: StorageBlock, dims: Sequence[Dim]) -> bool:
    """Return whether the block is the highest digit of its dimension."""
    return block.level == len(dims[block.dim]) - 1
