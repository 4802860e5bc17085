"""Arithmetic on blocks, in exact integers.

A dimension is a list of blocks `(size, stride)`. An index along it is a mixed-radix number with one digit for each
block, lowest digit first, and its offset is the sum of each digit times its block's stride.

Take 3 channels (c) of 2 pixels (w), with the channels stored in blocks of 2. The second block is half empty:

    offset    0     1     2     3     4     5     6     7
    (c, w)   0,0   1,0   0,1   1,1   2,0   pad   2,1   pad

So c has two digits, its position in the block and the block's number, and offset = c % 2 + 4 * (c // 2) + 2 * w.
We keep those strides rather than a format's name, so a blocking that nobody foresaw needs no new code.

>>> c, w = (Block(2, 1), Block(2, 4)), (Block(2, 2),)
>>> offset_in(c, 2) + offset_in(w, 1)
6
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

SEARCH_BUDGET = 200_000  # The steps that an exact search may take, which is a fraction of a second.


class Block(NamedTuple):
    size: int
    stride: int


Dim = tuple[Block, ...]
"""The blocks of one dimension, lowest digit first."""


class UndecidedError(Exception):
    """An exact search used up `SEARCH_BUDGET` before it had an answer."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def capacity(blocks: Iterable[Block]) -> int:
    """Return the number of indices that the blocks can count. For one dimension, this is its padded size."""
    return math.prod([size for size, _ in blocks])


def offset_in(dim: Dim, index: int) -> int:
    """Return the offset that an index along one dimension contributes."""
    offset = 0
    for size, stride in dim:
        index, digit = divmod(index, size)
        offset += digit * stride
    return offset


def normalized(dim: Iterable[Block]) -> Dim:
    """Return a dimension's normal form: the fewest blocks that give the same offsets.

    >>> normalized([Block(16, 1), Block(1, 99), Block(2, 16)])
    (Block(size=32, stride=1),)
    """
    merged: list[Block] = []
    for block in dim:
        if block.size == 1:
            continue
        if merged and merged[-1].size * merged[-1].stride == block.stride:
            merged[-1] = Block(merged[-1].size * block.size, merged[-1].stride)
        else:
            merged.append(block)
    return tuple(merged)


def offset_range(blocks: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """Return the lowest and the highest offset that the blocks reach."""
    low = high = 0
    for size, stride in blocks:
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def has_overlap(blocks: Iterable[Block]) -> bool:
    """Return whether two indices share an offset. Raise `UndecidedError` if a bounded search cannot tell.

    Counting is not enough. The first example has 9 indices within 9 slots, but reaches only the even slots.

    >>> has_overlap([Block(3, 2), Block(3, 2)]), has_overlap([Block(3, 2), Block(2, 3)])
    (True, False)
    """
    by_stride = sorted((abs(stride), size) for size, stride in blocks if size > 1)
    highest_offset = 0
    interleaved_count = 0
    for count, (stride, size) in enumerate(by_stride, 1):
        if stride <= highest_offset:
            interleaved_count = count
        highest_offset += (size - 1) * stride
    # Each remaining block steps over all the smaller blocks, so it cannot take part in a collision.
    interleaved = [Block(size, stride) for stride, size in by_stride[:interleaved_count]]
    if not interleaved:
        return False
    is_broadcast = interleaved[0].stride == 0
    if is_broadcast or capacity(interleaved) > offset_range(interleaved)[1] + 1:
        return True
    # Two indices collide if the differences of their digits, not all zero, give an offset of 0.
    differences = _solve([(1 - size, size - 1, stride) for size, stride in interleaved], 0)
    return any(any(digits) for digits in differences)


def intersect(a: Iterable[Block], b: Iterable[Block], distance: int) -> bool:
    """Return whether `a` and `b` share an offset when `b` starts `distance` after `a`. May raise `UndecidedError`.

    >>> intersect([Block(4, 2)], [Block(4, 2)], 1), intersect([Block(4, 2)], [Block(4, 2)], 2)
    (False, True)
    """
    # Solve offset(a) - offset(b) == distance. Digits of the same stride add up to one digit with a wider range.
    digit_ranges: dict[int, tuple[int, int]] = {}
    for size, stride in [*a, *[Block(size, -stride) for size, stride in b]]:
        least, greatest = digit_ranges.get(abs(stride), (0, 0))
        if stride > 0:
            greatest += size - 1
        else:
            least -= size - 1
        digit_ranges[abs(stride)] = least, greatest
    terms = [(least, greatest, stride) for stride, (least, greatest) in digit_ranges.items()]
    return next(_solve(terms, distance), None) is not None


def digits_at(blocks: Sequence[Block], offset: int) -> Iterator[list[int]]:
    """Yield every list of digits, one for each block, that reaches `offset`. A digit of stride 0 is always 0."""
    return _solve([(0, size - 1 if stride else 0, stride) for size, stride in blocks], offset)


def _solve(terms: Sequence[tuple[int, int, int]], total: int) -> Iterator[list[int]]:
    """Yield the solutions of `sum(digit * stride) == total`. Each term is `(least digit, greatest digit, stride)`.

    This is a backtracking search from the largest stride down. It tries a digit only if the smaller strides can still
    make up the remainder, which leaves one candidate at each level when the strides nest.
    """
    by_stride = sorted((k for k, term in enumerate(terms) if term[2]), key=lambda k: abs(terms[k][2]))
    # bounds[n] describes the n smallest strides: their least sum, their greatest sum and their common divisor.
    bounds = [(0, 0, 0)]
    for k in by_stride:
        least, greatest, stride = terms[k]
        low, high, divisor = bounds[-1]
        ends = least * stride, greatest * stride
        bounds.append((low + min(ends), high + max(ends), math.gcd(divisor, stride)))
    digits = [0] * len(terms)
    steps = 0

    def search(level: int, remainder: int) -> Iterator[list[int]]:
        nonlocal steps
        if level == 0:
            if remainder == 0:
                yield list(digits)
            return
        if remainder % bounds[level][2]:
            return
        k = by_stride[level - 1]
        least, greatest, stride = terms[k]
        low, high, _ = bounds[level - 1]
        first, last = (remainder - high, remainder - low) if stride > 0 else (remainder - low, remainder - high)
        for digit in range(max(least, ceil_div(first, stride)), min(greatest, last // stride) + 1):
            steps += 1
            if steps > SEARCH_BUDGET:
                raise UndecidedError
            digits[k] = digit
            yield from search(level - 1, remainder - digit * stride)

    return search(len(by_stride), total)


def fastest_dims(dims: Sequence[Dim]) -> list[int]:
    """Order the dimensions by their smallest stride. Dimensions along which the offset never changes come last."""
    steps = [min([abs(stride) for size, stride in dim if stride and size > 1], default=math.inf) for dim in dims]
    return sorted(range(len(dims)), key=steps.__getitem__)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    """Return the strides of a dense array whose dimensions are in this order, fastest first."""
    return [math.prod(shape[inner] for inner in order[: order.index(dim)]) for dim in range(len(shape))]
