"""The arithmetic of docs/numbers.md in Triton, step for step as `cpu/emit/numbers.py` and `floats.py` have it.

Elements come and go as raw bits. bf16 and the 8-bit floats are converted in integer arithmetic, since the casts of the
hardware and of Triton's interpreter each round in their own way.
"""

import triton
import triton.language as tl


@triton.jit
def decoded(raw, T: tl.constexpr, working: tl.constexpr):
    if T.family != "float":
        value = _integers(raw, T)
    elif T.bits >= 32:
        value = raw.to(T.float, bitcast=True)
    elif T.name == "f16":
        value = raw.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = _widened(raw.to(T.integer, bitcast=True).to(tl.int32), T).to(tl.float32, bitcast=True)
    return value.to(working)


@triton.jit
def encoded(value, zero_point, R: tl.constexpr):
    if R.dst.family == "bool":
        raw = ~(value == 0)
    elif R.dst.family != "float":
        whole = _rounded(value, R.rounding)
        if zero_point is not None:
            whole += zero_point
        raw = _saturated(whole, R.dst)
    elif R.dst.bits >= 32:
        raw = value.to(R.dst.float).to(R.dst.lane, bitcast=True)
    elif value.dtype == tl.float64:
        raw = _narrowed(_f32_to_odd(value), R.dst, R.saturate)
    else:
        raw = _narrowed(value, R.dst, R.saturate)
    return raw.to(R.dst.lane)


@triton.jit
def finished(value, old, beta, scale, zero_point, R: tl.constexpr):
    """The destination's half of the formula. An absent term is None."""
    if beta is not None:
        before = decoded(old, R.dst, R.working.float)
        if zero_point is not None:
            before -= zero_point
        if scale is not None:
            value += beta * scale * before
        else:
            value += beta * before
    if scale is not None:
        value = divided(value, scale)
    return encoded(value, zero_point, R)


@triton.jit
def divided(a, b):
    """Triton's own division of f32 is approximate."""
    x, y = tl.broadcast(a, b)
    if x.dtype == tl.float32:
        quotient = tl.div_rn(x, y)
    else:
        quotient = x / y
    return quotient


@triton.jit
def castable(raw, R: tl.constexpr):
    """As a float from which the destination's type is reached with one rounding in all."""
    if R.src.family == "float":
        value = decoded(raw, R.src, R.src.float)
    elif R.src.bits <= 16 or R.dst.bits >= 32:
        value = decoded(raw, R.src, R.dst.float)
    elif R.src.bits == 32:
        value = decoded(raw, R.src, tl.float64)
    else:  # cut to 53 bits, with the last set if anything was lost
        small = ((raw + 2**53) >> 54 if R.src.family == "signed" else raw >> 53) == 0
        value = decoded(tl.where(small, raw, (raw | (raw & 0x7FF) + 0x7FF) & -0x800), R.src, tl.float64)
    return value


@triton.jit
def clamped(raw, R: tl.constexpr):
    """From one integer type to another."""
    value = _integers(raw, R.src)
    if R.dst.family == "bool":
        result = value != 0
    else:
        if R.src.least < R.dst.least:
            value = tl.where(value < R.dst.least, R.dst.least, value)
        if R.src.greatest > R.dst.greatest:
            value = tl.where(value > R.dst.greatest, R.dst.greatest, value)
        result = value
    return result.to(R.dst.lane)


@triton.jit
def _integers(raw, T: tl.constexpr):
    if T.family == "bool":
        value = (raw != 0).to(tl.uint8)
    else:
        value = raw.to(T.integer, bitcast=True)
    return value


@triton.jit
def _rounded(value, rounding: tl.constexpr):
    whole: tl.constexpr = 2.0**value.dtype.fp_mantissa_width  # from here up, all are whole
    size = tl.abs(value)
    result = tl.where(size < whole, size + whole - whole, size)
    if rounding != "even":
        result = tl.where(result > size, result - 1, result)
    if rounding == "away":
        result = tl.where(size - result >= 0.5, result + 1, result)
    return tl.where(value < 0, -result, result)


@triton.jit
def _saturated(whole, T: tl.constexpr):
    top = tl.full((), T.top64 if whole.dtype == tl.float64 else T.top32, whole.dtype)
    inside = tl.where(whole > top, top, tl.where(whole < T.bottom, T.bottom, tl.where(whole == whole, whole, 0)))
    return tl.where(whole > top, T.greatest, inside.to(T.integer))


@triton.jit
def _widened(code, T: tl.constexpr):
    shift: tl.constexpr = 23 - T.mantissa_bits
    if T.plain_power:  # the lowest code is subnormal in f32, and the highest is NaN
        bits = code << shift | tl.where((code + 1) & 0xFE == 0, 0x0040_0000, 0)
    elif T.exponent_bits == 8:
        bits = code << shift
    else:
        magnitude = code & T.sign - 1
        subnormal = (magnitude.to(tl.float32) * T.tiniest).to(tl.int32, bitcast=True)
        bits = tl.where(magnitude < 1 << T.mantissa_bits, subnormal, (magnitude << shift) + (127 - T.bias << 23))
        bits |= tl.where(magnitude > T.largest, 0x7F80_0000, 0) | (code & T.sign) << 24
        if T.unsigned_zero:
            bits = tl.where(code == T.nan, 0x7FC0_0000, bits)
    return bits


@triton.jit
def _narrowed(value, T: tl.constexpr, saturate: tl.constexpr):
    bits = value.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFF_FFFF
    if T.name == "f16":
        code = value.to(tl.float16).to(tl.int16, bitcast=True)
    elif T.plain_power:
        code = tl.where(bits < 0x0060_0000, 0, (tl.minimum(magnitude, 0x7F80_0000) + 0x0040_0000) >> 23)
        code = tl.where(bits > 0, code, 0xFF)
    elif T.exponent_bits == 8:
        code = tl.where(magnitude > 0x7F80_0000, bits | 0x0040_0000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    else:  # adding a number whose last place is the format's own has the hardware do the rounding
        shift: tl.constexpr = 23 - T.mantissa_bits
        least: tl.constexpr = 128 - T.bias << 23
        limited = tl.minimum(magnitude, T.top if saturate else T.over)
        exponent = tl.maximum(limited & 0x7F80_0000, least)
        large = exponent + (shift << 23)
        total = limited.to(tl.float32, bitcast=True) + large.to(tl.float32, bitcast=True)
        code = total.to(tl.int32, bitcast=True) - large + (exponent - least >> shift)
        code = tl.where(magnitude > 0x7F80_0000, T.nan, code)
        sign = bits >> 24 & T.sign
        code |= tl.where(code == 0, 0, sign) if T.unsigned_zero else sign
    return code


@triton.jit
def _f32_to_odd(value):
    nearest = value.to(tl.float32)
    back, size = tl.abs(nearest.to(tl.float64)), tl.abs(value)
    toward_zero = nearest.to(tl.int32, bitcast=True) - (back > size).to(tl.int32)
    return (toward_zero | ((back > size) | (back < size)).to(tl.int32)).to(tl.float32, bitcast=True)
