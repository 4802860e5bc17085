"""Positions in a tensor's memory, counted in elements, from which vectors of raw bits are read and written."""

from __future__ import annotations

from collections.abc import Sequence

from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.shuffles import Source, picked
from restride.cpu.emit.values import I1, I8, I16, Type, Value, integer, undefined, vector
from restride.dtypes import DTYPES, DType


def lane_type(dtype: DType) -> Type:
    """What a vector of these elements is made of. No CPU has 128-bit lanes, so such an element takes two."""
    return integer(min(8 * dtype.itemsize, 64))


def lanes_per_element(dtype: DType) -> int:
    return max(1, dtype.bits // 64)


def unpacked_nibbles(packed: Value) -> Value:
    wide = packed.resized(16)
    return ((wide | wide << 4) & 0x0F0F).viewed(I8)


def packed_nibbles(nibbles: Value) -> Value:
    both = nibbles.viewed(I16) & 0x0F0F
    return ((both | both >> 4) & 0xFF).resized(8)


def cursor_at(pointer: Pointer, dtype: DType) -> Cursor:
    return NibbleCursor(pointer, dtype) if dtype.bits < 8 else Cursor(pointer, dtype)


class Cursor:
    """Over elements that take whole bytes."""

    def __init__(self, pointer: Pointer, dtype: DType) -> None:
        self.dtype, self._parts = dtype, lanes_per_element(dtype)
        self._pointer = pointer.to(vector(lane_type(dtype), self._parts) if self._parts > 1 else lane_type(dtype))

    @property
    def bytes(self) -> Pointer:
        return self._pointer.to(I8)

    def __add__(self, elements: Value | int) -> Cursor:
        return Cursor(self._pointer + elements, self.dtype)

    def load(self, count: int) -> Value:
        return self._pointer.to(lane_type(self.dtype)).load(count * self._parts)

    def undefined(self, count: int) -> Value:
        """What stands for elements that nobody reads."""
        return undefined(self._pointer.address.builder, vector(lane_type(self.dtype), count * self._parts))

    def store(self, elements: Value) -> None:
        self._pointer.store(elements)

    def scatter(self, offsets: Sequence[int], elements: Value, f: Function) -> None:
        """Store at some rising constant offsets, and touch nothing between them."""
        width = f.target.vector_bytes // self.dtype.itemsize if f.target.masks_stores else 1
        for start in range(offsets[0], offsets[-1] + 1, width):
            lanes = [offsets.index(at) if at in offsets else None for at in range(start, start + width)]
            if any(lane is not None for lane in lanes):
                mask = f.constants([lane is not None for lane in lanes], I1)
                (self + start)._pointer.store_masked(elements.shuffled(lanes), mask)

    def gather(self, offsets: Sequence[int | None], readable: range, *, may_mask: bool) -> Value:
        """The elements at some constant offsets, by the fewest loads that stay within `readable`."""
        wanted = [offset for offset in offsets if offset is not None]
        low, extent = min(wanted), max(wanted) - min(wanted) + 1
        size = min(1 << (extent - 1).bit_length(), 1 << len(readable).bit_length() - 1)
        if offsets[-1] is None and len(offsets) <= readable.stop - low:
            size = max(size, 1 << len(offsets).bit_length() - 1)  # a whole load is cheaper than part of one
        if may_mask and size < extent <= len(offsets) and self.dtype.bits >= 8 and self._parts == 1:
            whole = (self + low)._pointer.load_first(extent, 1 << (extent - 1).bit_length())
            return whole.shuffled([None if offset is None else offset - low for offset in offsets])
        starts = [min(start, readable.stop - size) for start in range(low, low + extent, size)]
        windows = [(start, (self + start).load(size)) for start in starts]

        def source(offset: int | None, part: int) -> Source:
            if offset is None:
                return None
            start, window = windows[(offset - low) // size]
            return window, (offset - start) * self._parts + part

        return picked([source(offset, part) for offset in offsets for part in range(self._parts)])


class NibbleCursor(Cursor):
    """Over elements packed two to a byte, the even one low. It loads one to a lane, and stores none."""

    def __init__(self, pointer: Pointer, dtype: DType, position: Value | None = None) -> None:
        super().__init__(pointer, dtype)
        self.position = pointer.as_integer().like(0) if position is None else position

    @property
    def bytes(self) -> Pointer:
        return self._pointer + self.position.signed_shift(1)

    def __add__(self, elements: Value | int) -> NibbleCursor:
        return NibbleCursor(self._pointer, self.dtype, self.position + elements)

    def load(self, count: int) -> Value:
        """One element or an even number."""
        if count == 1:
            return self.bytes.load(1) >> ((self.position & 1) << 2).resized(8) & 15
        return unpacked_nibbles(self.pairs(count // 2))

    def pairs(self, count: int) -> Value:
        """So many bytes' worth of elements, a power of two, packed as if this were the start of a byte.

        From the middle of a byte, the first load lacks the last element of each word and the second the first. So
        neither reads a byte too many. From the start of a byte, both are the same load.

            memory    . a | b c | d .        shifted down    a b c .        the next, shifted up    . b c d
        """
        word = integer(8 * min(count, 8))
        shift = ((self.position & 1) << 2).resized(word.width)
        first, second = (each.bytes.load(count).viewed(word) for each in (self, self + 1))
        return (first >> shift | second << shift).viewed(I8)


class PairCursor(Cursor):
    """Over the same elements two at a time, as bytes, wherever the first one lies. It stores none."""

    def __init__(self, nibbles: NibbleCursor) -> None:
        super().__init__(nibbles.bytes, DTYPES["u8"])
        self._nibbles = nibbles

    def __add__(self, pairs: Value | int) -> PairCursor:
        return PairCursor(self._nibbles + pairs * 2)

    def load(self, count: int) -> Value:
        return self._nibbles.pairs(count)
