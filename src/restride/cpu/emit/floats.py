"""Small floats to and from f32, and wider numbers down to f32 without rounding twice.

Nearly all of it is integer arithmetic, which gives the same bits on every CPU. LLVM's own casts would call a library
that may be absent, or pick an instruction that flushes subnormals.
"""

from __future__ import annotations

import math

from restride.cpu.emit.narrowing import to_byte
from restride.cpu.emit.packs import Packs
from restride.cpu.emit.shuffles import halves
from restride.cpu.emit.values import F16, F32, F64, I32, I64, Value
from restride.cpu.target import Target
from restride.dtypes import DType
from restride.floats import FORMATS, FloatFormat

_F32, _F16, _BF16 = FORMATS["f32"], FORMATS["f16"], FORMATS["bf16"]
_MANTISSA, _MAGNITUDE, _EXPONENT, _QUIET = 23, 0x7FFF_FFFF, 0x7F80_0000, 0x0040_0000


def widened(target: Target, raw: Value, dtype: DType) -> Value:
    """The f32 that each code of a float of up to 16 bits stands for."""
    format = FORMATS[dtype.stored_as_bits.name]
    value = _by_fields(target, raw, format)
    return raw.equals(format.sign).select(math.nan, value) if format.unsigned_zero else value


def _by_fields(target: Target, raw: Value, format: FloatFormat) -> Value:
    if target.converts_f16 and format.bias <= _F16.bias:
        value = _as_f16(raw, format).viewed(F16).cast("fpext", F32)
        return value * 2.0 ** (_F16.bias - format.bias) if format.bias != _F16.bias else value
    code, shift = raw.resized(32), _MANTISSA - format.mantissa_bits
    if format.plain_power:  # the lowest code is subnormal in f32, and the highest is NaN
        return (code << shift | ((code + 1) & 0xFE).equals(0).select(code.like(_QUIET), 0)).viewed(F32)
    if format.exponent_bits == _F32.exponent_bits:
        return (code << shift).viewed(F32)
    magnitude = code & format.sign - 1
    normal = (magnitude << shift) + (_F32.bias - format.bias << _MANTISSA)
    subnormal = (magnitude.cast("sitofp", F32) * float(format.value(1))).viewed(I32)
    bits = (magnitude < 1 << format.mantissa_bits).select(subnormal, normal)
    if format.nan is not None:
        bits |= (magnitude > format.largest).select(bits.like(_EXPONENT), 0)
    return (bits | (code & format.sign) << 31 - format.exponent_bits - format.mantissa_bits).viewed(F32)


def _as_f16(raw: Value, format: FloatFormat) -> Value:
    """The f16 with the same fields. Its value differs only by the two biases, for subnormals too."""
    spare, at_top = _F16.exponent_bits - format.exponent_bits, raw.resized(16) << 16 - format.sign.bit_length()
    if not spare:
        return at_top
    code = at_top.signed_shift(spare) & (_F16.sign | _F16.sign - 1 >> spare)
    if format.nan is None:
        return code
    return ((code & _F16.sign - 1) > format.largest << 10 - format.mantissa_bits).select(code | 0x7C00, code)


def narrowed(target: Target, value: Value, dtype: DType, *, saturate: bool) -> Value:
    """The nearest code to each f32, ties to even."""
    format, bits = FORMATS[dtype.stored_as_bits.name], value.viewed(I32)
    if format.plain_power:
        return _nearest_power(bits).resized(8)
    if dtype == "f16":
        return value.cast("fptrunc", F16).as_bits() if target.converts_f16 else _nearest_f16(bits).resized(16)
    packs, is_one_register = Packs(target, bits, 16), 4 * bits.lanes <= target.vector_bytes
    if dtype == "bf16" and (packs.by_groups or is_one_register):  # `halves` would cost more than it saves
        rounded = value.is_nan().select(bits | _QUIET, bits + 0x7FFF + (bits >> 16 & 1))
        return packs.upper_halves(rounded)
    low, high = halves(bits)
    odd = high | low.intrinsic("umin", 1)  # a bf16 that is rounded to odd, as in `f32_to_odd`
    if dtype.bits < 16:
        return to_byte(target, odd, _BF16, format, saturate=saturate)
    rounds_up = (low | high & 1).exceeds(0x8000)
    return ((odd & 0x7FFF) > 0x7F80).select(high | _QUIET >> 16, rounds_up.select(high + 1, high))


def _nearest_power(bits: Value) -> Value:
    """As ml_dtypes has it: ties go up, and zero, negative numbers and overflow are NaN."""
    code = (bits < 0x0060_0000).select(0, (bits.min(_EXPONENT) + _QUIET) >> _MANTISSA)
    return (bits > 0).select(code, 0xFF)


def _nearest_f16(bits: Value) -> Value:
    """Adding a number so large that the unit of its last place is f16's own has the CPU do the rounding.

    That number follows each value's exponent down to f16's least, so subnormals need no case of their own.
    """
    assert _F16.nan is not None
    shift, magnitude = _MANTISSA - _F16.mantissa_bits, bits & _MAGNITUDE
    limited = magnitude.min(_F32.nearest(_F16.value(_F16.largest + 1)))
    least = _F32.bias + 1 - _F16.bias << _MANTISSA
    exponent = (limited & _EXPONENT).max(least)
    large = exponent + (shift << _MANTISSA)
    steps = (limited.viewed(F32) + large.viewed(F32)).viewed(I32) - large
    return (magnitude > _EXPONENT).select(_F16.nan, steps + ((exponent - least) >> shift)) | bits >> 16 & _F16.sign


def f32_to_odd(value: Value) -> Value:
    """Each f64 cut short to an f32, with the last bit set if anything was lost.

    Rounding that to any narrower float gives what rounding the f64 would have: it cannot land on a tie by accident.
    """
    nearest = value.cast("fptrunc", F32)
    back, size = nearest.cast("fpext", F64).intrinsic("fabs"), value.intrinsic("fabs")
    toward_zero = nearest.viewed(I32) + (back > size).resized(32, signed=True)
    return (toward_zero | back.differs(size).resized(32)).viewed(F32)


def f64_to_odd(value: Value, *, signed: bool) -> Value:
    """The same, from 64-bit integers to f64."""
    small = ((value + 2**53 if signed else value) >> 53 + signed).equals(0)
    odd = (value | (value & 0x7FF) + 0x7FF) & ~0x7FF
    assert value.element == I64
    return small.select(value, odd).cast("sitofp" if signed else "uitofp", F64)
