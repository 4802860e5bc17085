"""Floats of 8 bits as those of 16, on a CPU whose tables have only 16 entries.

Widening only moves fields, so each byte of the result is a sum of what the code's two nibbles give. That fails for the
subnormals, the infinities and the NaNs, but those are few and lie together once the magnitude wraps around. A third
table corrects them. From f8_e4m3 to bf16:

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

WIDENINGS = (("f8_e4m3", "f16"), ("f8_e4m3", "bf16"), ("f8_e5m2", "bf16"))  # f8_e5m2 to f16 is only a shift


class _Plane(NamedTuple):
    highs: list[int]
    lows: list[int]
    corrections: list[int]


def from_byte(target: Target, raw: Value, source: FloatFormat, format: FloatFormat) -> Value:
    """The code in `format` of each code in `source`, all of whose values it holds."""
    wrapped = raw + (0x7F - source.largest) & 0x7F
    indices = raw >> 4, raw & 15, wrapped.intrinsic("uadd.sat", 0x70) if target.is_x86 else wrapped  # past 15 gives 0
    planes = []
    for plane in _planes(source, format):
        tables = [(constants(raw.builder, each, I8), at) for each, at in zip(plane, indices, strict=True) if any(each)]
        planes.append(sum([LookupTable(target, entries)[at] for entries, at in tables], raw.like(0)))
    return zipped(planes, raw.lanes)


@functools.cache
def _planes(source: FloatFormat, format: FloatFormat) -> list[_Plane]:
    codes = [_widened(code, source, format) for code in range(0x80)]
    codes += [code | format.sign_bit for code in codes]
    planes = []
    for plane in ([code & 0xFF for code in codes], [code >> 8 for code in codes]):
        lows = [(byte - plane[0x30]) % 256 for byte in plane[0x30:0x40]]  # any row of normal numbers would do
        highs = [(byte - lows[8]) % 256 for byte in plane[8::16]]  # and so would any column
        odd = [(source.largest + 1 + step) % 0x80 for step in range(16)]
        planes.append(_Plane(highs, lows, [(plane[code] - highs[code >> 4] - lows[code & 15]) % 256 for code in odd]))
    return planes


def _widened(code: int, source: FloatFormat, format: FloatFormat) -> int:
    """A NaN keeps its mantissa, and is made quiet."""
    if code <= source.largest:
        return code and format.nearest(source.value(code))
    assert format.infinity is not None
    assert format.nan is not None
    payload = code % (1 << source.mantissa_bits) << format.mantissa_bits - source.mantissa_bits
    return format.infinity if code == source.infinity else format.nan | payload
