"""Transposing 4-bit elements without unpacking them, by presenting their tile as a tile of bytes.

Two neighbouring rows of the source hold the two halves of the same bytes of the destination. Exchanging nibbles between
those rows gives whole destination bytes, for the even columns and for the odd columns. They are then transposed like
any other bytes:

    row 0     ab cd          even columns    aA cC
    row 1     AB CD          odd columns     bB dD
"""

from __future__ import annotations

from collections.abc import Sequence

from restride.cpu.emit.map.operands import (
    Element,
    Elements,
    LoadOrder,
    Location,
    TileAccessor,
    TileOperand,
    byte_locations,
)
from restride.cpu.emit.shuffles import picked
from restride.cpu.emit.values import I8, I16, Value
from restride.cpu.plan.kernels import TileKernel, TilePadding
from restride.cpu.plan.map.nibbles import BYTES
from restride.nests.loops import DST


def as_bytes(kernel: TileKernel, operands: Sequence[TileOperand]) -> tuple[TileKernel, list[TileAccessor]]:
    """Return the equivalent kernel on bytes, which has half as many rows, and its operands.

    If the tile is transposed by zips, its even columns are numbered before its odd columns.
    """
    tile = kernel.tile._replace(rows=kernel.tile.rows // 2)
    dst = kernel.accesses[DST]._replace(rows=tuple(range(tile.rows)), paired=False)
    padding = TilePadding(rows=tuple(row // 2 for row in kernel.padding.rows[::2]), depth=0)
    columns = list(range(tile.cols))
    if not tile.permutes:
        columns = columns[::2] + columns[1::2]
    byte_kernel = kernel._replace(map=BYTES, tile=tile, accesses=(dst,), padding=padding)
    return byte_kernel, [_PackedOperand(operand, columns) for operand in operands]


class _PackedOperand:
    """A 4-bit operand whose elements appear to be bytes. `columns` gives the real column of each apparent column."""

    def __init__(self, nibbles: TileOperand, columns: Sequence[int]) -> None:
        self._nibbles = nibbles
        self._columns = columns
        self._exchanged: dict[tuple[Location | None, ...], tuple[Value, Value]] = {}

    def _nibble(self, byte: Element, half: int) -> Element:
        """Return the 4-bit element in the low (0) or high (1) half of a destination byte."""
        return Element(2 * byte.row + half, self._columns[byte.col], 0)

    def _locations(self, elements: Elements, half: int) -> list[Location | None]:
        return [None if byte is None else self._nibbles.locate(self._nibble(byte, half)) for byte in elements]

    def load_order(self, element: Element) -> LoadOrder:
        """Put the even offsets first, so that no register mixes even and odd columns."""
        location = self._nibbles.locate(self._nibble(element, 0))
        return location.offset % 2, *location

    def fetch(self, elements: Elements) -> Value:
        lows = self._locations(elements, 0)
        low_bytes = tuple(byte_locations(lows))
        if low_bytes not in self._exchanged:  # The even and the odd columns come from the same loads.
            low = self._nibbles.load_pairs(low_bytes)
            high = self._nibbles.load_pairs(byte_locations(self._locations(elements, 1)))
            even = (low & 0x0F) | ((high.viewed(I16) << 4).viewed(I8) & 0xF0)
            odd = ((low.viewed(I16) >> 4).viewed(I8) & 0x0F) | (high & 0xF0)
            self._exchanged[low_bytes] = even, odd
        by_parity = self._exchanged[low_bytes]
        if not any(lows):
            return by_parity[0]
        return picked([None if at is None else (by_parity[at.offset % 2], lane) for lane, at in enumerate(lows)])

    def store(self, elements: Sequence[Element], values: Value) -> None:
        self._nibbles.store_packed([self._nibble(byte, 0) for byte in elements], values)
