"""The shared arithmetic as a GPU does it, with the shorter ways that are known to give the same bits."""

from __future__ import annotations

import math

from restride.arithmetic.conversions import Arithmetic
from restride.dtypes import DType
from restride.floats import FORMATS, FloatFormat
from restride.gpu.emit.values import Value
from restride.gpu.target import Target

_CASTS = {FORMATS["bf16"]: "bfloat16", FORMATS["f8_e4m3"]: "float8e4nv", FORMATS["f8_e5m2"]: "float8e5"}
_SHARED = 8  # elements for each scale, from which its reciprocal pays
_FAR = 2.0**20  # past any narrow type's range, whatever the zero point


class GpuArithmetic(Arithmetic[Value]):
    """Complex numbers are taken a part at a time, and `is_imaginary` says which."""

    def __init__(self, target: Target, is_imaginary: Value | None = None) -> None:
        self._is_imaginary, self._is_amd = is_imaginary, target.backend == "hip"
        self._casts = {FORMATS["f16"]: "float16"} | (_CASTS if target.casts_small_floats else {})

    def as_complex(self, real: Value) -> Value:
        assert self._is_imaginary is not None
        return self._is_imaginary.select(0, real)

    def exp(self, power: Value, *, may_be_positive: bool) -> Value:
        if power.bits == 64:
            return power.computed(f"tl.exp({power})")
        return power.computed(f"tl.exp2({power * (1 / math.log(2))})")

    def log(self, positive: Value) -> Value:
        return positive.computed(f"tl.log({positive})")

    def approximately_divided(self, value: Value, divisor: Value) -> Value:
        return value.computed(f"{value} / {divisor}", divisor)

    def widened(self, raw: Value, format: FloatFormat) -> Value:
        if format not in self._casts:
            return super().widened(raw, format)
        return raw.cast("float", 32, f"{raw}.to(tl.{self._casts[format]}, bitcast=True)")

    def narrowed(self, value: Value, format: FloatFormat, *, saturate: bool) -> Value:
        """The hardware's casts to 8 bits always saturate. AMD's get fused with a product, which loses -0."""
        bits = format.sign_bit.bit_length()
        if format not in self._casts or self._is_amd or (bits == 8 and not saturate):
            return super().narrowed(value, format, saturate=saturate)
        text = f"{value}.to(tl.{self._casts[format]}).to(tl.int{bits}, bitcast=True)"
        return Value(value.source, value.source.named(text), "int", bits, value.shape)

    def divided(self, value: Value, scale: Value, dst: DType) -> Value:
        """By a reciprocal and one correction, which gives the true quotient of numbers of ordinary size.

        So both are first multiplied by a power of two that brings the scale near 1. What is then far larger or smaller
        becomes a narrow type's largest or zero either way. A scale of 0 or infinity is just its own reciprocal.
        """
        is_narrow = (dst.is_integer and dst.bits <= 16) or (dst.family == "float" and dst.bits <= 8 and dst != "e8m0")
        if not (is_narrow and value.bits == 32 and math.prod(value.shape) >= _SHARED * math.prod(scale.shape)):
            return value / scale
        size, one = scale.magnitude(), scale.like(1)
        is_ordinary = (size > 0) & (size < math.inf)
        power = (size.as_bits().like(0x7F00_0000) - (size.as_bits() & 0x7F80_0000).min(0x7E80_0000)).as_float()
        factor = is_ordinary.select(power, size.equals(0).select(math.inf, (size > 0).select(0, size)))
        divisor = is_ordinary.select(size * power, one)
        reciprocal, x = one / divisor, value * factor.with_sign_of(scale)
        x = x.computed(f"tl.clamp({x}, {-_FAR}, {_FAR}, tl.PropagateNan.ALL)")
        quotient = x * reciprocal
        excess = quotient.fused(divisor, x * -1)  # so signed that -0 stays -0
        return excess.fused(-reciprocal, quotient)
