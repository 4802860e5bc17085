"""Widening 8-bit floats to 16-bit floats, with look-up tables of only 16 entries.

For a normal number, widening only moves bit fields. Each byte of the result is then the sum of one table entry for the
code's high nibble and one for its low nibble. That sum is wrong for subnormals, infinities and NaNs. There are few of
these, and their magnitudes are consecutive modulo 128, so a third table can correct them. From f8_e4m3 to bf16:

    code 0x39    high nibble 3F 00  +  low nibble 00 90                            = 3F 90    1.125
    code 0x01    high nibble 3C 00  +  low nibble 00 10  +  correction FF F0       = 3B 00    2 ** -9
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from restride.cpu.emit.lookups import LookupTable, zipped
from restride.cpu.emit.values import I8, Value, constants
from restride.cpu.target import Target
from restride.floats import FloatFormat

WIDENINGS = (("f8_e4m3", "f16"), ("f8_e4m3", "bf16"), ("f8_e5m2", "bf16"))  # f8_e5m2 to f16 is only a shift.


class _NibbleTables(NamedTuple):
    """The tables for one byte of the result."""

    highs: list[int]
    lows: list[int]
    corrections: list[int]


def widened_from_byte(target: Target, raw: Value, src: FloatFormat, dst: FloatFormat) -> Value:
    """Convert each code of the format `src` to `dst`, which can represent all of its values."""
    rotated = (raw + (0x7F - src.largest)) & 0x7F  # The infinities and NaNs come first, and then the subnormals.
    high_nibble = raw >> 4
    low_nibble = raw & 15
    # An index above 15 must give 0. Arm does that anyway, and x86 does if the index has its top bit set.
    correction_index = rotated.intrinsic("uadd.sat", 0x70) if target.is_x86 else rotated
    planes = []
    for tables in _nibble_tables(src, dst):
        terms = [
            LookupTable(target, constants(raw.builder, entries, I8))[indices]
            for entries, indices in zip(tables, (high_nibble, low_nibble, correction_index), strict=True)
            if any(entries)
        ]
        planes.append(sum(terms, raw.like(0)))
    return zipped(planes, raw.lanes)


@functools.cache
def _nibble_tables(src: FloatFormat, dst: FloatFormat) -> list[_NibbleTables]:
    """Return the tables for the low byte of the result, and those for the high byte."""
    results = [_widened_code(code, src, dst) for code in range(0x80)]
    results += [result | dst.sign_bit for result in results]
    irregular_codes = [(src.largest + 1 + k) % 0x80 for k in range(16)]
    tables = []
    for plane in ([result & 0xFF for result in results], [result >> 8 for result in results]):
        # Any high nibble (3) and low nibble (8) that give only normal numbers would serve as the reference.
        lows = [(byte - plane[0x30]) % 256 for byte in plane[0x30:0x40]]
        highs = [(byte - lows[8]) % 256 for byte in plane[8::16]]
        corrections = [(plane[code] - highs[code >> 4] - lows[code & 15]) % 256 for code in irregular_codes]
        tables.append(_NibbleTables(highs, lows, corrections))
    return tables


def _widened_code(code: int, src: FloatFormat, dst: FloatFormat) -> int:
    """Widen one code whose sign bit is clear. A NaN keeps its payload, and becomes quiet."""
    if code == 0:
        return 0
    if code <= src.largest:
        return dst.nearest(src.value(code))
    assert dst.infinity is not None
    assert dst.nan is not None
    if code == src.infinity:
        return dst.infinity
    payload = (code % (1 << src.mantissa_bits)) << (dst.mantissa_bits - src.mantissa_bits)
    return dst.nan | payload
