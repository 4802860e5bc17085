"""A tile of 4-bit elements, posing as one of bytes, so that nothing is unpacked.

Two rows of the source hold the halves of the same bytes of the destination. Exchanging nibbles between them leaves
whole bytes, of the even columns and of the odd ones, which are then moved like any others:

    row 0     ab cd          even columns    aA cC
    row 1     AB CD          odd columns     bB dD
"""

from __future__ import annotations

from collections.abc import Sequence

from restride.cpu.emit.map.operands import Element, Elements, Location, Order, TileAccessor, TileOperand
from restride.cpu.emit.shuffles import picked
from restride.cpu.emit.values import I8, I16, Value
from restride.cpu.plan.kernels import TileKernel, TilePadding
from restride.cpu.plan.map.nibbles import BYTES
from restride.nests.loops import DST


def as_bytes(kernel: TileKernel, operands: Sequence[TileOperand]) -> tuple[TileKernel, list[TileAccessor]]:
    """It has a row for every two. In a ladder of zips, its even columns come before its odd ones."""
    tile = kernel.tile._replace(rows=kernel.tile.rows // 2)
    dst = kernel.accesses[DST]._replace(rows=tuple(range(tile.rows)), paired=False)
    padding = TilePadding(tuple(row // 2 for row in kernel.padding.rows[::2]), 0)
    columns = sorted(range(tile.cols), key=lambda col: 0 if tile.permutes else col % 2)
    of_bytes = kernel._replace(map=BYTES, tile=tile, accesses=(dst,), padding=padding)
    return of_bytes, [_Packed(operand, columns) for operand in operands]


class _Packed:
    def __init__(self, nibbles: TileOperand, columns: Sequence[int]) -> None:
        self._nibbles, self._columns = nibbles, columns
        self._exchanged: dict[tuple[Location | None, ...], tuple[Value, Value]] = {}

    def _half(self, byte: Element, high: int) -> Element:
        return Element(2 * byte.row + high, self._columns[byte.col], 0)

    def order(self, element: Element) -> Order:
        """The even ones first, so that a register has only one kind."""
        location = self._nibbles.locate(self._half(element, 0))
        return location.offset % 2, *location

    def fetch(self, elements: Elements) -> Value:
        lows, highs = ([each and self._nibbles.locate(self._half(each, high)) for each in elements] for high in (0, 1))
        shared = tuple(location and location.in_bytes() for location in lows)
        if shared not in self._exchanged:  # the even and the odd columns come from the same loads
            low, high = self._nibbles.pairs_at(shared), self._nibbles.pairs_at([p and p.in_bytes() for p in highs])
            even = low & 0x0F | (high.viewed(I16) << 4).viewed(I8) & 0xF0
            self._exchanged[shared] = even, (low.viewed(I16) >> 4).viewed(I8) & 0x0F | high & 0xF0
        exchanged = self._exchanged[shared]
        sources = [location and (exchanged[location.offset % 2], lane) for lane, location in enumerate(lows)]
        return picked(sources) if any(lows) else exchanged[0]

    def store(self, elements: Sequence[Element], values: Value) -> None:
        self._nibbles.store_whole([self._half(each, 0) for each in elements], values)
