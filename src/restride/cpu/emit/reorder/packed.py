"""A tile of 4-bit elements, posing as one of bytes, so that nothing is unpacked.

Two rows of the source hold the halves of the same bytes of the destination. Exchanging nibbles between them leaves
whole bytes, of the even columns and of the odd ones, which are then transposed like any others:

    row 0     ab cd          even columns    aA cC
    row 1     AB CD          odd columns     bB dD
"""

from __future__ import annotations

from collections.abc import Sequence

from restride.cpu.emit.reorder.operands import Element, Elements, Operand
from restride.cpu.emit.values import I8, I16, Value
from restride.cpu.plan.kernels import Access, Tile, TileKernel
from restride.cpu.plan.reorder.nibbles import BYTES


def as_bytes(kernel: TileKernel, operands: Sequence[Operand]) -> tuple[TileKernel, list[Operand]]:
    """It has a row for every two, and its even columns come before its odd ones."""
    rows, cols, _, panel, *_ = kernel.tile
    dst = Access(tuple(range(rows // 2)), None)
    of_bytes = kernel._replace(transfer=BYTES, tile=Tile(rows // 2, cols, 1, panel), accesses=(dst,))
    return of_bytes, [_Packed(operand, cols) for operand in operands]


class _Packed(Operand):
    def __init__(self, nibbles: Operand, cols: int) -> None:
        self._nibbles, self._columns = nibbles, [*range(0, cols, 2), *range(1, cols, 2)]

    def _half(self, byte: Element, high: int) -> Element:
        return Element(2 * byte.row + high, self._columns[byte.col], 0)

    def fetch(self, elements: Elements) -> Value:
        lows, highs = (
            self._nibbles.bytes_of([each and self._half(each, high) for each in elements]) for high in (0, 1)
        )
        is_odd = [each is not None and self._columns[each.col] % 2 for each in elements]
        even = lows & 0x0F | (highs.viewed(I16) << 4).viewed(I8) & 0xF0
        odd = (lows.viewed(I16) >> 4).viewed(I8) & 0x0F | highs & 0xF0
        return even.shuffled([lane + even.lanes * side for lane, side in enumerate(is_odd)], odd)

    def store(self, elements: Sequence[Element], values: Value) -> None:
        self._nibbles.store_whole([self._half(each, 0) for each in elements], values)
