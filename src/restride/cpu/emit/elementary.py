"""The exponential and the logarithm, on vectors and scalars of f32 and f64."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from restride.cpu.emit.function import Function
from restride.cpu.emit.values import F32, I16, I32, Value, call, vector
from restride.floats import FORMATS

# exp(r) for |r| <= ln(2) / 2. Both start with exactly 1, so that exp(0) is 1.
_EXP_F32 = (1, 0.9999997019767761, 0.4999914765357971, 0.1666763722896576, 0.04189802333712578, 0.008290297351777554)
_EXP_F64 = tuple(1 / math.factorial(power) for power in range(13))  # the first is a minimax fit, within 9.2e-8
# 2**f for f from 0 to 1: another such fit, within 8.7e-8.
_EXP2_F32 = (1, 0.6931512951850891, 0.24016445875167847, 0.05579990893602371, 0.0090170381590724, 0.001867126324214041)
_LN2_HIGH = 45426 / 65536  # so short that its product with any exponent is exact
_LN2_LOW = 1.4286068203094172321e-06


def _polynomial(x: Value, coefficients: Sequence[Value | float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.intrinsic("fmuladd", x, coefficient)
    return result


def exp(f: Function, x: Value, *, may_be_positive: bool = False) -> Value:
    """2**n * exp(r), where x = n * ln(2) + r. Results that would be subnormal may be 0, as that of -inf is."""
    held = functools.partial(f.held, of=x.type)
    if x.type == vector(F32, 16) and f.target.scales_floats:
        return _exp2(x * held(1 / math.log(2)), [*map(held, _EXP2_F32)])
    format = FORMATS["f32" if x.element == F32 else "f64"]
    x = held(-format.bias * math.log(2)).max(x)  # in this order, NaN stays NaN
    if may_be_positive:
        x = held((format.bias + 1) * math.log(2)).min(x)
    large = held(1.5 * 2.0**format.mantissa_bits + format.bias)  # adding it leaves n's biased exponent in the last bits
    shifted = x.intrinsic("fmuladd", held(1 / math.log(2)), large)
    n = shifted - large
    if x.element == F32 and f.target.fuses:  # the product is then exact, and ln(2) is near enough to an f32
        r = n.intrinsic("fmuladd", held(-math.log(2)), x)
    else:
        r = n.intrinsic("fmuladd", held(-_LN2_LOW), n.intrinsic("fmuladd", held(-_LN2_HIGH), x))
    power = (shifted.as_bits() << format.mantissa_bits).viewed(x.element)
    return _polynomial(r, [*map(held, _EXP_F32 if x.element == F32 else _EXP_F64)]) * power


def _exp2(x: Value, coefficients: Sequence[Value]) -> Value:
    """One instruction takes `x - floor(x)`, and another multiplies by `2 ** floor(x)`. Infinities need no care."""
    every_lane, floor_quietly, as_usual = (Value(x.builder, flag) for flag in (I16(-1), I32(9), I32(4)))
    fraction = call(x.builder, "llvm.x86.avx512.mask.reduce.ps.512", x.type, x, floor_quietly, x, every_lane, as_usual)
    power = _polynomial(fraction, coefficients)
    return call(x.builder, "llvm.x86.avx512.mask.scalef.ps.512", x.type, power, x, x, every_lane, as_usual)


def log(x: Value) -> Value:
    """Of a positive, normal number: n * ln(2) + 2 * atanh((m - 1) / (m + 1)), where x = 2**n * m and m is near 1."""
    format = FORMATS["f32" if x.element == F32 else "f64"]
    n = (x.as_bits() - x.like(math.sqrt(0.5)).as_bits()).signed_shift(format.mantissa_bits)
    m = (x.as_bits() - (n << format.mantissa_bits)).viewed(x.element)
    z = (m - 1) / (m + 1)
    series = _polynomial(z * z, [2 / (2 * k + 1) for k in range(5 if x.element == F32 else 11)])
    return n.resized(32).cast("sitofp", x.element).intrinsic("fmuladd", math.log(2), z * series)
