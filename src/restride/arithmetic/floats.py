"""Portable conversions between f32 and the narrow float formats, and rounding to odd, which prevents double rounding.

A code is the bit pattern of a float. Nearly everything here is integer arithmetic on codes, which gives the same bits
on every machine. A compiler's own casts may call a library that is absent, or use an instruction that flushes
subnormals.
"""

from __future__ import annotations

import math
from typing import TypeVar

from restride.arithmetic.vectors import Vector
from restride.floats import FORMATS, FloatFormat

V = TypeVar("V", bound=Vector)

# The fields of an f32.
_F32 = FORMATS["f32"]
_MANTISSA_BITS = 23
_MAGNITUDE_MASK = 0x7FFF_FFFF
_EXPONENT_MASK = 0x7F80_0000
QUIET_BIT = 0x0040_0000  # the top bit of the mantissa


def widened(raw: V, format: FloatFormat) -> V:
    """Convert the codes of a float format of up to 16 bits to f32, exactly."""
    code = raw.resized(32)
    shift = _MANTISSA_BITS - format.mantissa_bits
    if format.exponent_only:
        exponent = code << shift
        # The lowest code is subnormal in f32 and the highest is NaN. Both need the top bit of the mantissa.
        is_extreme = ((code + 1) & 0xFE).equals(0)
        return (exponent | is_extreme.select(code.like(QUIET_BIT), 0)).as_float()
    if format.exponent_bits == _F32.exponent_bits:
        return (code << shift).as_float()
    magnitude = code & (format.sign_bit - 1)
    normal = (magnitude << shift) + ((_F32.bias - format.bias) << _MANTISSA_BITS)
    subnormal = (magnitude.to_float(32) * float(format.value(1))).as_bits()
    bits = (magnitude < (1 << format.mantissa_bits)).select(subnormal, normal)
    if format.nan is not None and not format.unsigned_zero:
        bits |= (magnitude > format.largest).select(bits.like(_EXPONENT_MASK), 0)
    sign = (code & format.sign_bit) << (32 - format.sign_bit.bit_length())
    return with_negative_zero_as_nan(raw, (bits | sign).as_float(), format)


def with_negative_zero_as_nan(raw: V, value: V, format: FloatFormat) -> V:
    """Correct decoded values, if the format uses the code of -0 for NaN."""
    return raw.equals(format.sign_bit).select(math.nan, value) if format.unsigned_zero else value


def narrowed(value: V, format: FloatFormat, *, saturate: bool) -> V:
    """Round each f32 to the nearest code, with ties to even. The result has lanes of 8 or 16 bits."""
    if format.exponent_only:
        return _nearest_power_of_two(value.as_bits()).resized(8)
    if format.exponent_bits == _F32.exponent_bits:
        return (rounded_to_upper_half(value) >> 16).resized(16)
    is_f16 = format.sign_bit.bit_length() == 16
    return _nearest_code(value, format, saturate=saturate and not is_f16).resized(16 if is_f16 else 8)


def rounded_to_upper_half(value: V) -> V:
    """Return 32-bit lanes whose upper halves are the nearest bf16 to each f32."""
    bits = value.as_bits()
    return value.is_nan().select(bits | QUIET_BIT, bits + 0x7FFF + ((bits >> 16) & 1))


def _nearest_power_of_two(bits: V) -> V:
    """Round the bits of an f32 to e8m0 as ml_dtypes does: ties go up, and zero, negatives and overflow give NaN."""
    code = (bits < 0x0060_0000).select(0, (bits.min(_EXPONENT_MASK) + QUIET_BIT) >> _MANTISSA_BITS)
    return (bits > 0).select(code, 0xFF)


def _nearest_code(value: V, format: FloatFormat, *, saturate: bool) -> V:
    """Round an f32 by adding a magic number whose unit in the last place is that of the result.

    The hardware's addition then does the rounding. The magic number follows each value's exponent down to the format's
    minimum exponent and no further, so subnormal results need no special case.
    """
    bits = value.as_bits()
    shift = _MANTISSA_BITS - format.mantissa_bits
    clamped = (bits & _MAGNITUDE_MASK).min(_F32.nearest(format.value(overflow_code(format, saturate=saturate))))
    min_exponent = (_F32.bias + 1 - format.bias) << _MANTISSA_BITS
    exponent = (clamped & _EXPONENT_MASK).max(min_exponent)
    magic = exponent + (shift << _MANTISSA_BITS)
    significand = (clamped.as_float() + magic.as_float()).as_bits() - magic
    code = significand + ((exponent - min_exponent) >> shift)
    sign = (bits >> (32 - format.sign_bit.bit_length())) & format.sign_bit
    signed_code = code | (code.equals(0).select(0, sign) if format.unsigned_zero else sign)
    return value.is_nan().select((sign | format.nan) if format.nan else 0, signed_code)


def overflow_code(format: FloatFormat, *, saturate: bool) -> int:
    """Return the code of a positive overflow: the largest finite code, or the infinity or NaN that follows it."""
    return format.largest if saturate or format.nan is None else format.largest + 1


def round_to_odd_f32(value: V) -> V:
    """Truncate each f64 to an f32, and set the last bit if the result is inexact.

    Rounding that f32 to any narrower float gives the same result as rounding the f64 directly, because an inexact
    value cannot land on a tie.
    """
    nearest = value.to_float(32)
    rounded_magnitude = nearest.to_float(64).magnitude()
    magnitude = value.magnitude()
    truncated = nearest.as_bits() + (rounded_magnitude > magnitude).resized(32, signed=True)  # True extends to -1.
    return (truncated | rounded_magnitude.differs(magnitude).resized(32)).as_float()


def round_to_odd_f64(value: V, *, signed: bool) -> V:
    """Convert 64-bit integers to f64 so that, as with `round_to_odd_f32`, a later rounding is the only one."""
    high_bits = (value + 2**53) >> 54 if signed else value >> 53
    is_exact = high_bits.equals(0)
    with_sticky_bit = (value | ((value & 0x7FF) + 0x7FF)) & ~0x7FF  # Any of the low 11 bits sets the 12th.
    return is_exact.select(value, with_sticky_bit).to_float(64, signed=signed)
