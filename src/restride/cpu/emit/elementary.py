"""The exponential and the logarithm, on vectors and scalars of f32 and f64."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from restride.cpu.emit.function import Function
from restride.cpu.emit.values import F32, I16, I32, Value, call, vector
from restride.floats import FORMATS

# Polynomial coefficients, lowest power first. Each starts with exactly 1, so that exp(0) is 1.
# This is a minimax fit to exp(r) for |r| <= ln(2) / 2, within 9.2e-8.
_EXP_F32 = (1, 0.9999997019767761, 0.4999914765357971, 0.1666763722896576, 0.04189802333712578, 0.008290297351777554)
# This is the Taylor series, for the same range.
_EXP_F64 = tuple(1 / math.factorial(power) for power in range(13))
# This is a minimax fit to 2**r for r from 0 to 1, within 8.7e-8.
_EXP2_F32 = (1, 0.6931512951850891, 0.24016445875167847, 0.05579990893602371, 0.0090170381590724, 0.001867126324214041)

# ln(2) in two parts, for Cody-Waite range reduction. The product of the high part with any exponent is exact.
_LN2_HIGH = 45426 / 65536
_LN2_LOW = 1.4286068203094172321e-06


def _polynomial(x: Value, coefficients: Sequence[Value | float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.intrinsic("fmuladd", x, coefficient)
    return result


def exp(f: Function, x: Value, *, may_be_positive: bool = False) -> Value:
    """Compute exp(x) as 2**n * exp(r), where x = n * ln(2) + r. A subnormal result may be 0, and exp(-inf) is 0."""
    constant = functools.partial(f.pinned_constant, of=x.type)
    if x.type == vector(F32, 16) and f.target.scales_floats:
        return _exp2_avx512(x * constant(1 / math.log(2)), [constant(c) for c in _EXP2_F32])
    is_f32 = x.element == F32
    format = FORMATS["f32" if is_f32 else "f64"]
    x = constant(-format.bias * math.log(2)).max(x)  # With the operands in this order, NaN stays NaN.
    if may_be_positive:
        x = constant((format.bias + 1) * math.log(2)).min(x)
    # Adding this rounds to a whole number n, and leaves the biased exponent of 2**n in the low bits.
    magic = constant(1.5 * 2.0**format.mantissa_bits + format.bias)
    n_plus_magic = x.intrinsic("fmuladd", constant(1 / math.log(2)), magic)
    n = n_plus_magic - magic
    if is_f32 and f.target.has_fma:  # The fused product is exact, and ln(2) is close enough to an f32.
        r = n.intrinsic("fmuladd", constant(-math.log(2)), x)
    else:
        r = n.intrinsic("fmuladd", constant(-_LN2_LOW), n.intrinsic("fmuladd", constant(-_LN2_HIGH), x))
    two_to_the_n = (n_plus_magic.as_bits() << format.mantissa_bits).viewed(x.element)
    return _polynomial(r, [constant(c) for c in (_EXP_F32 if is_f32 else _EXP_F64)]) * two_to_the_n


def _exp2_avx512(x: Value, coefficients: Sequence[Value]) -> Value:
    """Compute 2**x. `vreduceps` gives `x - floor(x)`, and `vscalefps` multiplies by `2 ** floor(x)`.

    Both instructions handle infinities, so no clamp is needed.
    """
    builder = x.builder
    all_lanes = Value(builder, I16(-1))
    floor = Value(builder, I32(9))  # Round down, and suppress the precision exception.
    current_rounding = Value(builder, I32(4))
    fraction = call(builder, "llvm.x86.avx512.mask.reduce.ps.512", x.type, x, floor, x, all_lanes, current_rounding)
    power = _polynomial(fraction, coefficients)
    return call(builder, "llvm.x86.avx512.mask.scalef.ps.512", x.type, power, x, x, all_lanes, current_rounding)


def log(x: Value) -> Value:
    """Compute the logarithm of a positive, normal number.

    With x = 2**n * m and m near 1, it is n * ln(2) + 2 * atanh(z), where z = (m - 1) / (m + 1).
    """
    is_f32 = x.element == F32
    format = FORMATS["f32" if is_f32 else "f64"]
    n = (x.as_bits() - x.like(math.sqrt(0.5)).as_bits()).signed_shift(format.mantissa_bits)
    m = (x.as_bits() - (n << format.mantissa_bits)).viewed(x.element)
    z = (m - 1) / (m + 1)
    terms = 5 if is_f32 else 11
    series = _polynomial(z * z, [2 / (2 * k + 1) for k in range(terms)])
    return n.resized(32).cast("sitofp", x.element).intrinsic("fmuladd", math.log(2), z * series)
