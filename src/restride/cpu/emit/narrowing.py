"""Rounding floats of 16 bits to those of 8 or fewer, without widening them first. Ties go to even.

There are two forms, which give the same bits. The portable one works in lanes of 16 bits. A CPU that permutes bytes
takes half as many instructions by looking up the exponent and the mantissa, each a byte, in small tables.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from restride.cpu.emit.lookups import LookupTable
from restride.cpu.emit.packs import Packs
from restride.cpu.emit.shuffles import halves
from restride.cpu.emit.values import I8, Value, constants
from restride.cpu.target import Target
from restride.floats import FORMATS, FloatFormat

_BF16 = FORMATS["bf16"]
_EXPONENTS = 64  # that a table tells apart: more than lie between any such format's zero and its infinity


def to_byte(target: Target, raw: Value, source: FloatFormat, format: FloatFormat, *, saturate: bool) -> Value:
    """The nearest code in `format` to each code in `source`."""
    if format.unsigned_zero and format.nan:  # as a format with no NaN, whose -0 is then put to that use
        code = to_byte(target, raw, source, format._replace(nan=None), saturate=True)
        overflow = source.nearest((format.value(format.largest) + format.value(format.largest + 1)) / 2)
        is_nan = raw & source.sign_bit - 1 > (source.largest + 1 if saturate else overflow - 1)
        return is_nan.select(format.nan, code.equals(format.sign_bit).select(0, code))
    largest = format.largest + (not saturate and format.nan is not None)
    limit = source.nearest(format.value(largest))
    if source is _BF16 and target.permutes_bytes and raw.lanes >= target.vector_bytes:
        return _by_tables(target, raw, format, limit)
    return _by_doubling(target, raw, source, format, limit)


def _by_doubling(target: Target, raw: Value, source: FloatFormat, format: FloatFormat, limit: int) -> Value:
    """The magnitude is stretched until the code is its upper byte, and the lower byte says how to round.

    Codes are evenly spaced among subnormals, and there each exponent of the source spans twice as many as the last. So
    whatever lies past 1 is doubled, then whatever lies past 2, and so on until results are normal. From bf16 to
    f8_e4m3, whose code 1 is 2 ** -9, with the digits in units of 256:

        value * 512    0.5    1     1.5    2     3     4
        digits         0.5    1     1.25   1.5   1.75  2      as bf16 has them
                       0.5    1     1.5    2     2.5   3      doubled past 1
                       0.5    1     1.5    2     3     4      and past 2
    """
    assert source.infinity is not None
    size = raw & source.sign_bit - 1
    digits = size.min(limit)
    if rebias := source.bias - format.bias:
        if lost := source.mantissa_bits - _BF16.mantissa_bits:  # rounded to odd, which never makes a tie
            digits = (digits | (digits & (1 << lost) - 1) + (1 << lost) - 1) >> lost
        digits = digits.intrinsic("usub.sat", rebias - format.mantissa_bits - 1 << _BF16.mantissa_bits)
        for power in range(format.mantissa_bits + 1):
            digits += digits.intrinsic("usub.sat", 0x100 << power)
    packs = Packs(target, raw, 8)
    code = packs.saturated(digits + 0x7F + (digits >> 8 & 1) >> 8)
    is_nan = packs.saturated((size > source.infinity).resized(16, signed=True))
    sign = packs.saturated(raw) >> 8 - format.sign_bit.bit_length() & format.sign_bit
    if format.nan is None:
        return packs.in_order((code | sign) & ~is_nan)
    return packs.in_order(code.max(is_nan & format.nan) | sign)


class _Factors(NamedTuple):
    """A bf16's code is `bases[exponent] + steps[rows[exponent] + columns[mantissa]]`.

    All normal exponents round their mantissas alike, and so share one row of steps. Mantissas that round alike in every
    row share a column. For f8_e4m3 that leaves 6 rows of 17, out of 256 x 128.
    """

    least: int  # the exponent at and below which all is zero
    nan: int  # an exponent past the limit, which stands for NaN
    bases: list[int]
    rows: list[int]
    columns: list[int]
    steps: list[int]


@functools.cache
def _factors(format: FloatFormat, limit: int) -> _Factors:
    least, nan = _BF16.bias - format.bias - format.mantissa_bits - 1, (limit >> 7) + 1
    codes = [[0] * 128] * _EXPONENTS
    for exponent in range(least, nan):
        codes[exponent % _EXPONENTS] = [format.nearest(_BF16.value(exponent << 7 | m)) for m in range(128)]
    codes[nan % _EXPONENTS] = [format.nan or 0] * 128
    rows, row_of = _distinct([tuple(code - row[0] for code in row) for row in codes])
    columns, column_of = _distinct(list(zip(*rows, strict=True)))
    steps = [step for row in zip(*columns, strict=True) for step in row]
    starts = [row * len(columns) for row in row_of]
    return _Factors(least, nan, [row[0] for row in codes], starts, column_of, steps + [0] * (128 - len(steps)))


def _distinct(items: Sequence[tuple[int, ...]]) -> tuple[list[tuple[int, ...]], list[int]]:
    """The different items, and which of those each item is."""
    different = list(dict.fromkeys(items))
    return different, [*map(different.index, items)]


def _by_tables(target: Target, raw: Value, format: FloatFormat, limit: int) -> Value:
    factors, doubled = _factors(format, limit), raw + raw  # the sign is gone, and the exponent is the upper byte
    is_nan = doubled.exceeds(0xFF00)
    low, exponent = halves(is_nan.select(factors.nan << 8, doubled.intrinsic("umin", 2 * limit)))
    mantissa, exponent = (low.viewed(raw.element) >> 1).viewed(I8), exponent.intrinsic("umax", factors.least)

    def at(entries: Sequence[int], indices: Value) -> Value:
        return LookupTable(target, constants(raw.builder, entries, I8))[indices]

    code = at(factors.bases, exponent) + at(factors.steps, at(factors.rows, exponent) + at(factors.columns, mantissa))
    signed = halves(raw >> 8 - format.sign_bit.bit_length())[1]
    return code | (signed if format.nan else exponent.equals(factors.nan).select(0, signed)) & format.sign_bit
