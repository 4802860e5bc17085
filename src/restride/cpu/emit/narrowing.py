"""Rounding floats of 16 bits to those of 8 or fewer, without widening them first. Ties go to even.

There are two forms, which give the same bits. The portable one works in lanes of 16 bits. A CPU that permutes bytes
takes half as many instructions by looking up the exponent and the mantissa, each a byte, in small tables.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from restride.cpu.emit.lookups import Table
from restride.cpu.emit.shuffles import halves
from restride.cpu.emit.values import I8, Value, constants
from restride.cpu.target import Target
from restride.floats import FORMATS, FloatFormat

_BF16 = FORMATS["bf16"]
_EXPONENTS = 64  # that a table tells apart: more than lie between any such format's zero and its infinity


def to_byte(target: Target, raw: Value, source: FloatFormat, format: FloatFormat, *, saturate: bool) -> Value:
    """The nearest code in `format` to each code in `source`."""
    largest = format.largest + (not saturate and format.nan is not None)
    limit = source.nearest(format.value(largest))
    if source is _BF16 and target.permutes_bytes and raw.lanes >= target.vector_bytes:
        return _by_tables(target, raw, format, limit)
    return _by_shifts(raw, source, format, limit)


def _by_shifts(raw: Value, source: FloatFormat, format: FloatFormat, limit: int) -> Value:
    """The magnitude is shifted until the code is its upper byte, and the lower byte says how to round.

    A subnormal result only takes a longer shift. From bf16 to f8_e4m3, whose least exponent is bf16's 121:

        1.0625        exponent 127, so (127 - 120).0001000            0x3880   a tie, which stays at the even 0x38
        1.5 / 128     exponent 120, 1 too low, so 1.1000000 >> 1      0x0600   6 / 512
    """
    assert source.infinity is not None
    point, spare = source.mantissa_bits, 8 + format.mantissa_bits - source.mantissa_bits
    size = raw & source.sign - 1
    digits = size.min(limit)
    if rebias := source.bias - format.bias:
        if (lost := format.mantissa_bits + 1 - spare) > 0:  # bits that a subnormal's shift would drop unseen
            digits |= (digits & (1 << lost) - 1) + (1 << lost) - 1 & 1 << lost
        lack = digits.like((rebias + 2 << point) - 1).intrinsic("usub.sat", digits)
        digits, too_low = digits + (lack & -1 << point) - (rebias << point), lack >> point
        digits = digits << spare if spare >= 0 else digits >> -spare
        digits = (too_low < 16).select(digits >> too_low, 0)
    is_nan, rounded = size > source.infinity, digits + 0x7F + (digits >> 8 & 1)
    sign = raw >> 8 - format.sign.bit_length() & format.sign << 8
    code = is_nan.select(0, rounded | sign) if format.nan is None else is_nan.select(format.nan << 8, rounded) | sign
    return halves(code)[1]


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
        return Table(target, constants(raw.builder, entries, I8))[indices]

    code = at(factors.bases, exponent) + at(factors.steps, at(factors.rows, exponent) + at(factors.columns, mantissa))
    signed = halves(raw >> 8 - format.sign.bit_length())[1]
    return code | (signed if format.nan else exponent.equals(factors.nan).select(0, signed)) & format.sign
