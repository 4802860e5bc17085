"""Tables that are small enough to be looked up in registers.

A source of 8 bits has only 256 values, so whatever is to be done to it can be done to those 256 once. The CPU looks up
bytes, so a table of wider results is kept as one *plane* for each of their bytes. With the results 0x1234 and 0xABCD,
the planes are [34, CD] and [12, AB]. The codes 1 1 0 give [CD, CD, 34] and [AB, AB, 12], which are zipped together.
"""

from __future__ import annotations

from restride.cpu.emit.shuffles import joined, sliced
from restride.cpu.emit.values import I8, Value, call, integer
from restride.cpu.plan.machine import SUBVECTOR
from restride.cpu.target import Target


class LookupTable:
    """`results` has a lane for each code: 16, 64, 128 or 256 of them, and no more than `target.table_entries`.

    One of 64 or 128 is for a target that `permutes_bytes`, and ignores the higher bits of a code.
    """

    def __init__(self, target: Target, results: Value) -> None:
        self._target, self._element, width = target, results.element, results.bits // 8
        raw = results.viewed(I8)
        self._planes = [raw.shuffled(range(byte, raw.lanes, width)) for byte in range(width)]

    def __getitem__(self, codes: Value) -> Value:
        parts, width = sliced(codes, self._target.vector_bytes), self._target.vector_bytes
        found = []
        for part in parts:
            whole = part.shuffled([*range(part.lanes), *[None] * (width - part.lanes)])
            found.append(zipped([self._bytes(plane, whole) for plane in self._planes], part.lanes))
        return joined(found).viewed(self._element)

    def _bytes(self, plane: Value, codes: Value) -> Value:
        if plane.lanes > SUBVECTOR and not self._target.permutes_bytes:
            return self._by_rows(plane, codes)
        if plane.lanes > SUBVECTOR:
            first, *others = sliced(plane, codes.lanes)
            if not others:
                return call(codes.builder, "llvm.x86.avx512.permvar.qi.512", codes.type, first, codes)
            low = permuted_bytes(codes, first, others[0])
            return (codes < 0).select(permuted_bytes(codes, *others[1:]), low) if others[1:] else low
        in_each_group = plane.shuffled([lane % SUBVECTOR for lane in range(codes.lanes)])
        x86 = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[codes.lanes]
        name = f"llvm.x86.{x86}" if self._target.is_x86 else "llvm.aarch64.neon.tbl1.v16i8"
        return call(codes.builder, name, codes.type, in_each_group, codes)

    def _by_rows(self, plane: Value, codes: Value) -> Value:
        """x86 finds 0 for a negative index, and otherwise goes by its low 4 bits.

        So an index that falls by 16 at each row finds something in every row up to its own. Each row holds its
        difference from the one before, so that those add up to the entry.
        """
        found = codes.like(0)
        for half, indices in zip(sliced(plane, 128), (codes, codes ^ 0x80), strict=True):
            for row in sliced(half - half.like(0).shuffled(range(128 - SUBVECTOR, 256 - SUBVECTOR), half), SUBVECTOR):
                found += self._bytes(row, indices)
                indices = indices.intrinsic("ssub.sat", SUBVECTOR)
        return found


def permuted_bytes(indices: Value, low: Value, high: Value) -> Value:
    """From two vectors of 64 bytes, by the low 7 bits of each index. It takes a target that `permutes_bytes`."""
    return call(indices.builder, "llvm.x86.avx512.vpermi2var.qi.512", low.type, low, indices, high)


def zipped(planes: list[Value], count: int) -> Value:
    """The first `count` lanes of each plane, taking turns."""
    while len(planes) > 1:
        lanes, wider = planes[0].lanes, integer(2 * planes[0].bits)
        order = [lane + side for lane in range(count) for side in (0, lanes)]
        planes = [low.shuffled(order, high).viewed(wider) for low, high in zip(planes[::2], planes[1::2], strict=True)]
    return planes[0].shuffled(range(count))
