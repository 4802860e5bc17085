"""Small floats to and from f32, and wider numbers down to f32 without rounding twice.

Nearly all of it is integer arithmetic, which gives the same bits everywhere. A compiler's own casts may call a library
that is absent, or pick an instruction that flushes subnormals.
"""

from __future__ import annotations

import math
from typing import TypeVar

from restride.arithmetic.vectors import Vector
from restride.floats import FORMATS, FloatFormat

V = TypeVar("V", bound=Vector)

_F32 = FORMATS["f32"]
_MANTISSA, _MAGNITUDE, _EXPONENT, QUIET = 23, 0x7FFF_FFFF, 0x7F80_0000, 0x0040_0000


def widened(raw: V, format: FloatFormat) -> V:
    """The f32 that each code of a float of up to 16 bits stands for."""
    code, shift = raw.resized(32), _MANTISSA - format.mantissa_bits
    if format.exponent_only:  # the lowest code is subnormal in f32, and the highest is NaN
        return (code << shift | ((code + 1) & 0xFE).equals(0).select(code.like(QUIET), 0)).as_float()
    if format.exponent_bits == _F32.exponent_bits:
        return (code << shift).as_float()
    magnitude = code & format.sign_bit - 1
    normal = (magnitude << shift) + (_F32.bias - format.bias << _MANTISSA)
    subnormal = (magnitude.to_float(32) * float(format.value(1))).as_bits()
    bits = (magnitude < 1 << format.mantissa_bits).select(subnormal, normal)
    if format.nan is not None and not format.unsigned_zero:
        bits |= (magnitude > format.largest).select(bits.like(_EXPONENT), 0)
    return with_lone_nan(raw, (bits | (code & format.sign_bit) << 32 - format.sign_bit.bit_length()).as_float(), format)


def with_lone_nan(raw: V, value: V, format: FloatFormat) -> V:
    """In a format with no -0, that code is NaN."""
    return raw.equals(format.sign_bit).select(math.nan, value) if format.unsigned_zero else value


def narrowed(value: V, format: FloatFormat, *, saturate: bool) -> V:
    """The nearest code to each f32, ties to even, in a lane of 8 or 16 bits."""
    if format.exponent_only:
        return _nearest_power(value.as_bits()).resized(8)
    if format.exponent_bits == _F32.exponent_bits:
        return (rounded_to_upper_half(value) >> 16).resized(16)
    is_half = format.sign_bit.bit_length() == 16
    return _nearest(value, format, saturate=saturate and not is_half).resized(16 if is_half else 8)


def rounded_to_upper_half(value: V) -> V:
    """Bits whose upper half is the nearest bf16."""
    bits = value.as_bits()
    return value.is_nan().select(bits | QUIET, bits + 0x7FFF + (bits >> 16 & 1))


def _nearest_power(bits: V) -> V:
    """As ml_dtypes has it: ties go up, and zero, negative numbers and overflow are NaN."""
    code = (bits < 0x0060_0000).select(0, (bits.min(_EXPONENT) + QUIET) >> _MANTISSA)
    return (bits > 0).select(code, 0xFF)


def _nearest(value: V, format: FloatFormat, *, saturate: bool) -> V:
    """Adding a number so large that the unit of its last place is the format's own has the hardware do the rounding.

    That number follows each value's exponent down to the format's least, so subnormals need no case of their own.
    """
    bits, shift = value.as_bits(), _MANTISSA - format.mantissa_bits
    largest = format.largest + (not saturate and format.nan is not None)
    limited = (bits & _MAGNITUDE).min(_F32.nearest(format.value(largest)))
    least = _F32.bias + 1 - format.bias << _MANTISSA
    exponent = (limited & _EXPONENT).max(least)
    large = exponent + (shift << _MANTISSA)
    code = (limited.as_float() + large.as_float()).as_bits() - large + (exponent - least >> shift)
    sign = bits >> 32 - format.sign_bit.bit_length() & format.sign_bit
    signed = code | (code.equals(0).select(0, sign) if format.unsigned_zero else sign)
    return value.is_nan().select(sign | format.nan if format.nan else 0, signed)


def f32_to_odd(value: V) -> V:
    """Each f64 cut short to an f32, with the last bit set if anything was lost.

    Rounding that to any narrower float gives what rounding the f64 would have: it cannot land on a tie by accident.
    """
    nearest = value.to_float(32)
    back, size = nearest.to_float(64).magnitude(), value.magnitude()
    toward_zero = nearest.as_bits() + (back > size).resized(32, signed=True)
    return (toward_zero | back.differs(size).resized(32)).as_float()


def f64_to_odd(value: V, *, signed: bool) -> V:
    """The same, from 64-bit integers to f64."""
    small = ((value + 2**53 if signed else value) >> 53 + signed).equals(0)
    odd = (value | (value & 0x7FF) + 0x7FF) & ~0x7FF
    return small.select(value, odd).to_float(64, signed=signed)
