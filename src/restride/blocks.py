"""Arithmetic on blocks, in exact integers.

A dim is a list of blocks `(size, stride)`, lowest digit first. Take 3 channels (c) of 2 pixels (w), with the channels
stored in blocks of 2. The second block is half empty:

    offset    0     1     2     3     4     5     6     7
    (c, w)   0,0   1,0   0,1   1,1   2,0   pad   2,1   pad

So c is really two digits, its place in the block and the block, and offset = c % 2 + 4 * (c // 2) + 2 * w.
We keep those strides rather than a format's name, so a blocking that nobody foresaw needs no new code.

>>> c, w = (Block(2, 1), Block(2, 4)), (Block(2, 2),)
>>> offset_in(c, 2) + offset_in(w, 1)
6
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

SEARCH_BUDGET = 200_000  # steps of an exact search: a fraction of a second


class Block(NamedTuple):
    size: int
    stride: int


Dim = tuple[Block, ...]


class UndecidedError(Exception):
    """An exact search ran out of steps."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def capacity(blocks: Iterable[Block]) -> int:
    """How many indices the blocks can count: for one dim, its padded size."""
    return math.prod([size for size, _ in blocks])


def offset_in(dim: Dim, index: int) -> int:
    offset = 0
    for size, stride in dim:
        index, digit = divmod(index, size)
        offset += digit * stride
    return offset


def normalized(dim: Iterable[Block]) -> Dim:
    """The fewest blocks that give the same offsets.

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
    """The lowest and the highest offset reached."""
    low = high = 0
    for size, stride in blocks:
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def overlaps(blocks: Iterable[Block]) -> bool:
    """Whether two indices share an offset. Raises `UndecidedError` where a bounded search cannot tell.

    Counting is not enough: this reaches 9 indices within 9 slots, and only the even ones.

    >>> overlaps([Block(3, 2), Block(3, 2)]), overlaps([Block(3, 2), Block(2, 3)])
    (True, False)
    """
    rising = sorted((abs(stride), size) for size, stride in blocks if size > 1)
    covered, tangled = 0, 0
    for position, (stride, size) in enumerate(rising, 1):
        if stride <= covered:
            tangled = position
        covered += (size - 1) * stride
    # A block that steps over all the smaller ones cannot take part in a collision.
    suspects = [Block(size, stride) for stride, size in rising[:tangled]]
    if not suspects:
        return False
    if suspects[0].stride == 0 or capacity(suspects) > offset_range(suspects)[1] + 1:
        return True
    differences = _solve([(1 - size, size - 1, stride) for size, stride in suspects], 0)
    return any(any(digits) for digits in differences)


def meet(a: Iterable[Block], b: Iterable[Block], distance: int) -> bool:
    """Whether `a` and `b` share an offset when `b` starts `distance` later. May raise `UndecidedError`.

    >>> meet([Block(4, 2)], [Block(4, 2)], 1), meet([Block(4, 2)], [Block(4, 2)], 2)
    (False, True)
    """
    ranges: dict[int, tuple[int, int]] = {}  # digits of one stride add up to one digit of a wider range
    for size, stride in [*a, *[Block(size, -stride) for size, stride in b]]:
        least, greatest = ranges.get(abs(stride), (0, 0))
        ranges[abs(stride)] = (least, greatest + size - 1) if stride > 0 else (least - size + 1, greatest)
    return next(_solve([(*digits, stride) for stride, digits in ranges.items()], distance), None) is not None


def digits_at(blocks: Sequence[Block], offset: int) -> Iterator[list[int]]:
    """Each choice of one digit a block that reaches `offset`. Digits of stride 0 are left at 0."""
    return _solve([(0, size - 1 if stride else 0, stride) for size, stride in blocks], offset)


def _solve(terms: Sequence[tuple[int, int, int]], total: int) -> Iterator[list[int]]:
    """The solutions of `sum(digit * stride) == total` for terms `(least digit, greatest digit, stride)`.

    Digits are tried from the largest stride down, and only where the smaller strides can still make up the rest.
    Where strides nest that leaves one candidate a level.
    """
    order = sorted((k for k, term in enumerate(terms) if term[2]), key=lambda k: abs(terms[k][2]))
    below = [(0, 0, 0)]  # of the terms under each level: least sum, greatest sum, common divisor
    for k in order:
        least, greatest, stride = terms[k]
        low, high, divisor = below[-1]
        ends = least * stride, greatest * stride
        below.append((low + min(ends), high + max(ends), math.gcd(divisor, stride)))
    digits, steps = [0] * len(terms), 0

    def descend(level: int, rest: int) -> Iterator[list[int]]:
        nonlocal steps
        if level == 0:
            if rest == 0:
                yield list(digits)
            return
        if rest % below[level][2]:
            return
        k = order[level - 1]
        least, greatest, stride = terms[k]
        low, high, _ = below[level - 1]
        first, last = (rest - high, rest - low) if stride > 0 else (rest - low, rest - high)
        for digit in range(max(least, ceil_div(first, stride)), min(greatest, last // stride) + 1):
            steps += 1
            if steps > SEARCH_BUDGET:
                raise UndecidedError
            digits[k] = digit
            yield from descend(level - 1, rest - digit * stride)

    return descend(len(order), total)
