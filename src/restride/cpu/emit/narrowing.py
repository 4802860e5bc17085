"""Rounding 16-bit floats to floats of 8 bits or fewer, without widening them to f32 first. Ties go to even.

There are two methods, which give the same bits. The portable method works in 16-bit lanes. On a CPU that permutes
bytes, the other method takes half as many instructions by looking up the exponent and the mantissa in small tables.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from restride.arithmetic.floats import overflow_code
from restride.cpu.emit.lookups import LookupTable
from restride.cpu.emit.packs import Packer
from restride.cpu.emit.shuffles import halves
from restride.cpu.emit.values import I8, Value, constants
from restride.cpu.target import Target
from restride.floats import FORMATS, FloatFormat

_BF16 = FORMATS["bf16"]
# The tables are indexed by the exponent modulo this, which is more than the range of any of these formats.
_EXPONENTS = 64
_MANTISSAS = 128  # of a bf16


def narrowed_to_byte(target: Target, raw: Value, src: FloatFormat, dst: FloatFormat, *, saturate: bool) -> Value:
    """Round each code of the format `src` to the nearest code of `dst`."""
    if dst.unsigned_zero and dst.nan:  # Round as if the format had no NaN, and then give the code of -0 that meaning.
        code = narrowed_to_byte(target, raw, src, dst._replace(nan=None), saturate=True)
        first_overflow = src.nearest((dst.value(dst.largest) + dst.value(dst.largest + 1)) / 2)
        last_number = src.largest + 1 if saturate else first_overflow - 1
        is_nan = (raw & (src.sign_bit - 1)) > last_number
        return is_nan.select(dst.nan, code.equals(dst.sign_bit).select(0, code))
    limit = src.nearest(dst.value(overflow_code(dst, saturate=saturate)))
    if src is _BF16 and target.permutes_bytes and raw.lanes >= target.vector_bytes:
        return _by_tables(target, raw, dst, limit)
    return _by_doubling(target, raw, src, dst, limit)


def _by_doubling(target: Target, raw: Value, src: FloatFormat, dst: FloatFormat, limit: int) -> Value:
    """Stretch each magnitude into a fixed-point code, whose upper byte is the result and whose lower byte rounds it.

    Subnormal codes are evenly spaced, so among them each exponent of the source spans twice as many codes as the
    exponent below. The part of the value above 1 is therefore doubled, then the part above 2, and so on until the
    results are normal. This table goes from bf16 to f8_e4m3, whose code 1 is 2 ** -9:

        value * 512         0.5    1     1.5    2     3     4
        fixed point / 256   0.5    1     1.25   1.5   1.75  2      from the bits of the bf16
                            0.5    1     1.5    2     2.5   3      doubled above 1
                            0.5    1     1.5    2     3     4      doubled above 2

    Magnitudes are first clamped to `limit`, which is a code of `src`.
    """
    assert src.infinity is not None
    magnitude = raw & (src.sign_bit - 1)
    fixed_point = magnitude.min(limit)
    bias_difference = src.bias - dst.bias
    if bias_difference:
        extra_bits = src.mantissa_bits - _BF16.mantissa_bits
        if extra_bits:  # They are dropped by rounding to odd, which never creates a tie.
            extra_mask = (1 << extra_bits) - 1
            fixed_point = (fixed_point | ((fixed_point & extra_mask) + (1 << extra_bits) - 1)) >> extra_bits
        zero_exponent = bias_difference - dst.mantissa_bits - 1
        fixed_point = fixed_point.intrinsic("usub.sat", zero_exponent << _BF16.mantissa_bits)
        for power in range(dst.mantissa_bits + 1):
            fixed_point += fixed_point.intrinsic("usub.sat", 0x100 << power)
    packer = Packer(target, raw, 8)
    code = packer.saturated((fixed_point + 0x7F + ((fixed_point >> 8) & 1)) >> 8)
    nan_mask = packer.saturated((magnitude > src.infinity).resized(16, signed=True))
    sign = (packer.saturated(raw) >> (8 - dst.sign_bit.bit_length())) & dst.sign_bit
    if dst.nan is None:
        return packer.in_order((code | sign) & ~nan_mask)
    return packer.in_order(code.max(nan_mask & dst.nan) | sign)


class _RoundingTables(NamedTuple):
    """Tables in which the code for a bf16 is `bases[exponent] + steps[rows[exponent] + columns[mantissa]]`.

    All exponents with normal results round their mantissas alike, so they share one row of `steps`. Mantissas that
    round alike in every row share a column. For f8_e4m3, that reduces 256 x 128 entries to 6 x 17.
    """

    zero_exponent: int  # Every value with this exponent or a lower one rounds to 0.
    nan_exponent: int  # This exponent is above the limit, and stands for NaN.
    bases: list[int]
    rows: list[int]
    columns: list[int]
    steps: list[int]


@functools.cache
def _rounding_tables(dst: FloatFormat, limit: int) -> _RoundingTables:
    zero_exponent = _BF16.bias - dst.bias - dst.mantissa_bits - 1
    nan_exponent = limit // _MANTISSAS + 1
    codes = [[0] * _MANTISSAS] * _EXPONENTS
    for exponent in range(zero_exponent, nan_exponent):
        values = [_BF16.value(exponent * _MANTISSAS + mantissa) for mantissa in range(_MANTISSAS)]
        codes[exponent % _EXPONENTS] = [dst.nearest(value) for value in values]
    codes[nan_exponent % _EXPONENTS] = [dst.nan or 0] * _MANTISSAS
    rows, row_of_exponent = _deduplicated([tuple(code - row[0] for code in row) for row in codes])
    columns, column_of_mantissa = _deduplicated(list(zip(*rows, strict=True)))
    steps = [step for row in zip(*columns, strict=True) for step in row]
    return _RoundingTables(
        zero_exponent,
        nan_exponent,
        bases=[row[0] for row in codes],
        rows=[row * len(columns) for row in row_of_exponent],
        columns=column_of_mantissa,
        steps=steps + [0] * (128 - len(steps)),
    )


def _deduplicated(items: Sequence[tuple[int, ...]]) -> tuple[list[tuple[int, ...]], list[int]]:
    """Return the distinct items, and each item's index among them."""
    distinct = list(dict.fromkeys(items))
    return distinct, [distinct.index(item) for item in items]


def _by_tables(target: Target, raw: Value, dst: FloatFormat, limit: int) -> Value:
    """Round bf16 through `_RoundingTables`."""
    tables = _rounding_tables(dst, limit)
    doubled = raw + raw  # This shifts out the sign, and makes the exponent the upper byte.
    is_nan = doubled.unsigned_greater(0xFF00)
    low_byte, exponent = halves(is_nan.select(tables.nan_exponent << 8, doubled.intrinsic("umin", 2 * limit)))
    mantissa = (low_byte.viewed(raw.element) >> 1).viewed(I8)  # The look-up ignores the bit that is shifted in.
    exponent = exponent.intrinsic("umax", tables.zero_exponent)

    def look_up(entries: Sequence[int], indices: Value) -> Value:
        return LookupTable(target, constants(raw.builder, entries, I8))[indices]

    base = look_up(tables.bases, exponent)
    code = base + look_up(tables.steps, look_up(tables.rows, exponent) + look_up(tables.columns, mantissa))
    _, sign_byte = halves(raw >> (8 - dst.sign_bit.bit_length()))
    if not dst.nan:  # NaN becomes +0.
        sign_byte = exponent.equals(tables.nan_exponent).select(0, sign_byte)
    return code | (sign_byte & dst.sign_bit)
