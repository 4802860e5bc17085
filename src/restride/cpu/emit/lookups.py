"""Look-up tables that are small enough to be held in registers.

An 8-bit source has only 256 values, so any function of it can be computed once for those 256 and then looked up. The
CPU looks up bytes, so a table of wider results is split into one *plane* for each byte of a result. For the results
0x1234 and 0xABCD, the planes are [34, CD] and [12, AB]. The codes 1 1 0 give [CD, CD, 34] and [AB, AB, 12], which are
then zipped together.
"""

from __future__ import annotations

from restride.cpu.emit.shuffles import extended, joined, sliced
from restride.cpu.emit.values import I8, Value, call, integer
from restride.cpu.plan.machine import SUBVECTOR
from restride.cpu.target import Target


class LookupTable:
    """A table in registers. `table[codes]` returns the result for each code in a vector of bytes.

    `results` has a lane for each code: 16, 64, 128 or 256 lanes, and no more than `target.table_entries`. A table of 64
    or 128 entries needs a target that `permutes_bytes`, and ignores the higher bits of a code.
    """

    def __init__(self, target: Target, results: Value) -> None:
        self._target = target
        self._element = results.element
        itemsize = results.bits // 8
        raw = results.viewed(I8)
        self._planes = [raw.shuffled(range(byte, raw.lanes, itemsize)) for byte in range(itemsize)]

    def __getitem__(self, codes: Value) -> Value:
        results = []
        for part in sliced(codes, self._target.vector_bytes):
            register = extended(part, self._target.vector_bytes)
            results.append(zipped([self._look_up(plane, register) for plane in self._planes], part.lanes))
        return joined(results).viewed(self._element)

    def _look_up(self, plane: Value, codes: Value) -> Value:
        """Look up one register of codes in one plane."""
        if plane.lanes <= SUBVECTOR:
            return self._by_shuffle(plane, codes)
        if self._target.permutes_bytes:
            return _by_permutes(plane, codes)
        return self._by_rows(plane, codes)

    def _by_shuffle(self, plane: Value, codes: Value) -> Value:
        """Look up a plane of 16 entries, with `pshufb` or `tbl`."""
        in_every_subvector = plane.shuffled([lane % SUBVECTOR for lane in range(codes.lanes)])
        x86_name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[codes.lanes]
        name = f"llvm.x86.{x86_name}" if self._target.is_x86 else "llvm.aarch64.neon.tbl1.v16i8"
        return call(codes.builder, name, codes.type, in_every_subvector, codes)

    def _by_rows(self, plane: Value, codes: Value) -> Value:
        """Look up a plane of 256 entries, as 16 rows of 16, with `pshufb`.

        That instruction gives 0 for a negative index, and otherwise uses the index's low 4 bits. An index that is
        reduced by 16 for each row therefore hits every row up to its own. Each row is stored as its difference from the
        row before, so the hits add up to the wanted entry. Each half of the plane is searched separately.
        """
        total = codes.like(0)
        for half, indices in zip(sliced(plane, 128), (codes, codes ^ 0x80), strict=True):
            previous_rows = half.like(0).shuffled(range(128 - SUBVECTOR, 256 - SUBVECTOR), half)
            for row in sliced(half - previous_rows, SUBVECTOR):
                total += self._by_shuffle(row, indices)
                indices = indices.intrinsic("ssub.sat", SUBVECTOR)
        return total


def _by_permutes(plane: Value, codes: Value) -> Value:
    """Look up a plane of one, two or four registers, with the byte permutes of AVX-512 VBMI."""
    registers = sliced(plane, codes.lanes)
    if len(registers) == 1:
        return call(codes.builder, "llvm.x86.avx512.permvar.qi.512", codes.type, registers[0], codes)
    from_low_half = permuted_bytes(codes, registers[0], registers[1])
    if len(registers) == 2:
        return from_low_half
    return (codes < 0).select(permuted_bytes(codes, registers[2], registers[3]), from_low_half)


def permuted_bytes(indices: Value, low: Value, high: Value) -> Value:
    """Pick from two vectors of 64 bytes by the low 7 bits of each index. This needs a target that `permutes_bytes`."""
    return call(indices.builder, "llvm.x86.avx512.vpermi2var.qi.512", low.type, low, indices, high)


def zipped(planes: list[Value], count: int) -> Value:
    """Combine the first `count` lanes of the planes into wider lanes. The first plane gives the lowest byte."""
    while len(planes) > 1:
        lanes = planes[0].lanes
        wider = integer(2 * planes[0].bits)
        order = [index for lane in range(count) for index in (lane, lanes + lane)]
        planes = [low.shuffled(order, high).viewed(wider) for low, high in zip(planes[::2], planes[1::2], strict=True)]
    return planes[0].shuffled(range(count))
