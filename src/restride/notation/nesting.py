"""Layouts that are a nest of digits, each stepping over all those inside it. Most formats are."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restride.blocks import Block, Dim, ceil_div
from restride.dtypes import DType
from restride.errors import LayoutError, Option


class Request(NamedTuple):
    """The tensor that a format is asked to lay out."""

    shape: Sequence[int]
    dtype: DType
    axes: str | None


class Digit(NamedTuple):
    """`index // place % size`, of one dim. Its highest digit has no size, and is as large as the dim needs."""

    dim: int
    place: int = 1
    size: int | None = None
    alignment: int = 1  # its stride is rounded up to a multiple of this


class Nest(NamedTuple):
    digits: Sequence[Digit]  # slowest first
    names: str = ""  # the letter of each dim, if the format has letters
    pitches: Mapping[int, int] = {}  # strides, in elements, that are given for some dims' highest digits
    alignment: int = 1  # the whole size is rounded up to a multiple of this
    fill: int = 0  # the bits that the vendor expects in the padding


class Placement(NamedTuple):
    """What a format means for one shape."""

    dims: tuple[Dim, ...]
    order: tuple[int, ...] | None = None  # the dims, slowest first: strides cannot tell where those of size 1 stand
    tail: int = 0  # slots after the highest that the format counts as its own
    fill: int = 0  # the bits that the padding gets by default


def digits_of(parts: Sequence[tuple[int, int | None]]) -> list[Digit]:
    """From `(dim, size)` pairs, slowest first, in which the last of a dim's blocks is its lowest digit."""
    places, digits = dict[int, int](), []
    for dim, size in reversed(parts):
        if size is not None:
            digits.append(Digit(dim, places.get(dim, 1), size))
            places[dim] = places.get(dim, 1) * size
    return [Digit(dim, places.get(dim, 1)) if size is None else digits.pop() for dim, size in parts]


def place_nest(shape: Sequence[int], nest: Nest) -> Placement:
    """An aligned digit takes its whole stride on its last step too, which leaves a tail. A given pitch leaves none.

    >>> place_nest((2, 3), Nest([Digit(0, alignment=8), Digit(1)])).tail
    5
    >>> place_nest((3, 2), Nest(digits_of([(0, None), (1, None), (0, 2)]))).dims
    ((Block(size=2, stride=1), Block(size=2, stride=4)), (Block(size=2, stride=2),))
    """
    dims: list[list[tuple[float, Block]]] = [[] for _ in shape]
    stride, highest = 1, 0
    for dim, place, size, alignment in reversed(nest.digits):
        if size == 1:
            continue
        stride = ceil_div(stride, alignment) * alignment
        if size is None and dim in nest.pitches:
            if nest.pitches[dim] < stride:
                raise LayoutError(
                    f"The pitch of dim {dim} is {nest.pitches[dim]} elements, but one step along it holds {stride}. "
                    "It is at least the size of what it steps over. ",
                    Option("pitch="),
                    " counts bytes, and ld= elements.",
                )
            stride = nest.pitches[dim]
        count = ceil_div(shape[dim], place) if size is None else size
        dims[dim].append((math.inf if size is None else place, Block(count, stride)))
        highest += (count - 1) * stride
        stride *= max(count, 1)
    order = tuple([digit.dim for digit in nest.digits if digit.size is None])
    tail = 0 if nest.pitches or 0 in shape else ceil_div(stride, nest.alignment) * nest.alignment - highest - 1
    return Placement(tuple([tuple([block for _, block in sorted(dim)]) for dim in dims]), order, tail, nest.fill)
