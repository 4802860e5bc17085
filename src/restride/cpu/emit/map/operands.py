"""Loading and storing any list of a tile's elements, for one operand."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from restride.cpu.emit.cursors import Cursor, NibbleCursor, PairCursor, packed_nibbles, unpacked_nibbles
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.shuffles import joined, padded
from restride.cpu.emit.values import Value
from restride.cpu.plan.kernels import Access
from restride.cpu.plan.machine import SUBVECTOR
from restride.dtypes import DTYPES


class Element(NamedTuple):
    row: int
    col: int
    depth: int


Elements = Sequence[Element | None]  # None is a lane that nobody reads


Order = tuple[int, tuple[int, int], int]  # in which elements are best read: by half of a byte, by piece, by offset
Write = Callable[[int, Pointer, Value], None]  # stores neighbouring elements, given the column that they start from


class Location(NamedTuple):
    piece: tuple[int, int]  # the entries of the row and column tables from which the offset counts
    offset: int

    def in_bytes(self) -> Location:
        """Of a 4-bit element."""
        return Location(self.piece, self.offset // 2)


class TileAccessor(Protocol):
    """What a tile asks of an operand."""

    def order(self, element: Element) -> Order: ...

    def fetch(self, elements: Elements) -> Value: ...

    def store(self, elements: Sequence[Element], values: Value) -> None: ...


class TileOperand:
    """Where one operand's elements of the current tile lie."""

    def __init__(
        self,
        f: Function,
        base: Cursor,
        access: Access,
        real: Sequence[Element],
        rows: Pointer,
        cols: Pointer,
        write: Write,
    ) -> None:
        self._write = write
        self._f, self._base, self._access, self._rows, self._cols = f, base, access, rows, cols
        self._start = Cursor(base.bytes, DTYPES["u8"]) if access.paired else base  # from which the tables count
        ends = [self.locate(element).offset for element in real]
        self._readable = range(min(ends), max(ends) + 1)  # between two elements lie only elements, padding and holes
        self._cursors: dict[tuple[int, int], Cursor] = {}
        self._shared: Cursor | None = None

    def locate(self, element: Element) -> Location:
        (rows, cols, stride, shared_entries, _), (row, col, depth) = self._access, element
        row, down = (0, rows[row]) if rows else shared_entries[row] if shared_entries else (row, 0)
        col, across = (0, cols[col]) if cols else (col, 0)
        return Location((row, col), down + across + depth * stride)

    def _cursor(self, piece: tuple[int, int], *, in_bytes: bool) -> Cursor:
        """The entry that all pieces share is added first, and once. The other can be part of an addressing mode."""
        if piece not in self._cursors:
            entries = [(self._rows, piece[0]), (self._cols, piece[1])]
            (first, i), (second, j) = entries if self._access.rows else entries[::-1]
            if self._shared is None or not (self._access.rows or self._access.cols):
                self._shared = self._start + first[i]
            self._cursors[piece] = self._shared + second[j]
        cursor = self._cursors[piece]
        if isinstance(cursor, NibbleCursor):
            return PairCursor(cursor) if in_bytes else cursor
        return NibbleCursor(cursor.bytes, self._base.dtype) if self._access.paired and not in_bytes else cursor

    @property
    def _has_whole_pairs(self) -> bool:
        """Of a 4-bit operand: whether it can be read two elements at a time, with none too many at either end."""
        return self._access.paired or not (self._readable.start % 2 or self._readable.stop % 2)

    def order(self, element: Element) -> Order:
        return 0, *self.locate(element)

    def pairs_at(self, locations: Sequence[Location | None]) -> Value:
        """Of a 4-bit operand: two elements in each byte, at places that count bytes."""
        return self._gathered(locations, in_bytes=True)

    def fetch(self, elements: Elements) -> Value:
        locations = [element and self.locate(element) for element in elements]
        if self._base.dtype.bits < 8 and self._has_whole_pairs and (pairs := _pairs_of(locations)):
            return unpacked_nibbles(self.pairs_at(pairs))
        return self._gathered(locations, in_bytes=False)

    def _gathered(self, locations: Sequence[Location | None], *, in_bytes: bool) -> Value:
        present = [(lane, location.piece) for lane, location in enumerate(locations) if location]
        if not present:
            return self._base.nothing(len(locations))
        cuts = [lane for (_, before), (lane, piece) in itertools.pairwise(present) if piece != before]
        distinct = [*dict.fromkeys(filter(None, locations))]
        if len(distinct) <= len(cuts):
            # Places come round again, as the rows' scales do in each column. Each is loaded once: to load it at every
            # turn is slower, and with unread lanes between them makes shuffles on which LLVM aborts.
            once = self._gathered(lanes := padded(distinct), in_bytes=in_bytes)
            parts = range(once.lanes // len(lanes))
            return once.shuffled(
                [location and distinct.index(location) * len(parts) + k for location in locations for k in parts]
            )
        wanted = [location.offset for location in locations if location]
        reach = len(locations) * (1 + self._f.target.permutes_bytes)  # of the loads that one shuffle can pick from
        scattered = max(wanted) - min(wanted) >= reach and len(locations) * self._base.dtype.itemsize > SUBVECTOR
        if cuts or (scattered and len(wanted) > 1):
            cut = min(cuts, key=lambda lane: abs(2 * lane - len(locations)), default=len(locations) // 2)
            return joined([self._gathered(part, in_bytes=in_bytes) for part in (locations[:cut], locations[cut:])])
        readable = range(self._readable.start >> in_bytes, (self._readable.stop - 1 >> in_bytes) + 1)
        cursor = self._cursor(present[0][1], in_bytes=in_bytes)
        masks = self._f.target.masks_stores and not isinstance(cursor, PairCursor)
        return cursor.fetch([p and p.offset for p in locations], readable, masks=masks)

    def store(self, elements: Sequence[Element], values: Value) -> None:
        """`elements` are in the order of memory."""
        if self._access.paired:
            elements, values = elements[::2], packed_nibbles(values)
        self.store_whole(elements, values)

    def store_whole(self, elements: Sequence[Element], values: Value) -> None:
        """The same, but of a paired operand these are whole bytes, and their low elements."""
        paired = self._access.paired
        locations = [Location(piece, offset >> paired) for piece, offset in map(self.locate, elements)]
        lane, parts = 0, values.lanes // len(locations)
        for piece, group in itertools.groupby(locations, lambda location: location.piece):
            offsets, cursor = [location.offset for location in group], self._cursor(piece, in_bytes=paired)
            part = values.shuffled(range(lane, lane + len(offsets) * parts))
            if offsets[-1] - offsets[0] < len(offsets):
                self._write(piece[1], (cursor + offsets[0]).bytes, part)
            else:
                cursor.scatter(offsets, part, self._f)
            lane += part.lanes


def _pairs_of(locations: Sequence[Location | None]) -> list[Location | None]:
    """The places of the bytes, if these nibbles are whole bytes' two by two. Otherwise none."""
    lows = locations[::2]
    highs = [low and Location(low.piece, low.offset + 1) for low in lows]
    whole = highs == list(locations[1::2]) and not any(low and low.offset % 2 for low in lows)
    return [low and low.in_bytes() for low in lows] if whole else []
