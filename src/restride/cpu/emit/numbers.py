"""Elements of any type to floats and back, a vector at a time. Nothing here knows of loops, tiles or memory.

Elements come and go as raw bits, one to a lane of at least 8 bits. A complex element is two lanes of floats.
"""

from __future__ import annotations

from collections.abc import Callable

from restride.arithmetic.transfer import Conversion
from restride.cpu.emit import floats
from restride.cpu.emit.cursors import lane_type
from restride.cpu.emit.narrowing import to_byte
from restride.cpu.emit.packs import Packs
from restride.cpu.emit.shuffles import joined, sliced, truncated
from restride.cpu.emit.values import F32, F64, I32, Type, Value, call, integer
from restride.cpu.emit.widening import WIDENINGS, from_byte
from restride.cpu.target import Target
from restride.dtypes import DType
from restride.floats import FORMATS, integer_range
from restride.problem.parameters import Rounding, working_type

Fetch = Callable[[str], Value]  # the raw bits of an operand or a scalar, one for each element


def float_type(dtype: DType) -> Type:
    """The narrowest of f32 and f64 that holds a float's values, or those of a complex number's parts."""
    return F64 if dtype in ("f64", "c128") else F32


def converted(target: Target, fetch: Fetch, raw: Value, src: DType, dst: DType, conversion: Conversion) -> Value:
    terms = conversion.terms
    if not terms:
        return _cast(target, raw, src, dst, conversion)
    working = float_type(working_type(src, dst))

    def term(name: str, like: Value) -> Value:
        each = fetch(name).viewed(working)
        return each.shuffled([lane * each.lanes // like.lanes for lane in range(like.lanes)])

    value = decoded(target, raw, src, working)
    if "src_zero_point" in terms:
        value -= term("src_zero_point", value)
    if "src_scale" in terms:
        value *= term("src_scale", value)
    value = _with_parts(value, src, dst)
    if "beta" in terms:
        old = decoded(target, fetch("old"), dst, working)
        weight = term("beta", old) * term("dst_scale", old) if "dst_scale" in terms else term("beta", old)
        value += weight * (old - term("dst_zero_point", old) if "dst_zero_point" in terms else old)
    if "dst_scale" in terms:
        value /= term("dst_scale", value)
    if conversion.addend:
        value += conversion.addend
    zero_point = term("dst_zero_point", value) if "dst_zero_point" in terms else None
    return encoded(target, value, dst, conversion.saturate, conversion.rounding, zero_point)


def _cast(target: Target, raw: Value, src: DType, dst: DType, conversion: Conversion) -> Value:
    """With no arithmetic between them, a value is rounded once at most."""
    format = FORMATS.get(dst.stored_as_bits.name)
    is_small = format and dst.bits <= 8 and not format.plain_power
    if format and is_small and src in ("f16", "bf16") and format.bias <= FORMATS[src.name].bias:
        return to_byte(target, raw, FORMATS[src.name], format, saturate=conversion.saturate)
    if (src.name, dst.name) in WIDENINGS and target.table_entries:
        return from_byte(target, raw, FORMATS[src.name], FORMATS[dst.name])
    if src.family in ("float", "complex"):
        value = decoded(target, raw, src, float_type(src))
    elif dst.family not in ("float", "complex"):
        return _clamped(_integers(raw, src), src, dst)
    elif src.bits <= 16 or dst.bits >= 32:
        value = decoded(target, raw, src, float_type(dst))
    elif src.bits == 32:
        value = decoded(target, raw, src, F64)
    else:
        value = floats.f64_to_odd(raw, signed=src.family == "signed")
    if dst == "bf16" and src.family != "float" and src.bits <= 8:  # so there is nothing to round
        return Packs(target, value, 16).upper_halves(value.as_bits())
    return encoded(target, _with_parts(value, src, dst), dst, conversion.saturate, conversion.rounding)


def _with_parts(value: Value, src: DType, dst: DType) -> Value:
    """A real number bound for a complex one gets an imaginary part of 0."""
    if dst.family != "complex" or src.family == "complex":
        return value
    return value.shuffled([lane // 2 + lane % 2 * value.lanes for lane in range(2 * value.lanes)], value.like(0))


def decoded(target: Target, raw: Value, dtype: DType, working: Type) -> Value:
    """As floats of the type `working`, which is no narrower than a float `dtype`."""
    if dtype.family not in ("float", "complex"):
        value = _integers(raw, dtype)
        value = value.resized(max(32, value.bits), signed=dtype.family == "signed")
        return value.cast("uitofp" if dtype.family == "unsigned" and dtype.bits >= 32 else "sitofp", working)
    value = raw.viewed(float_type(dtype)) if dtype.bits >= 32 else floats.widened(target, raw, dtype)
    return value.cast("fpext", working)


def encoded(
    target: Target,
    value: Value,
    dtype: DType,
    saturate: bool = True,
    rounding: Rounding = "even",
    zero_point: Value | None = None,
) -> Value:
    if dtype.family == "bool":
        return (~value.equals(0)).resized(8)
    if dtype.is_integer and dtype.bits <= 16 and rounding == "even" and zero_point is None:
        return _nearest_small(target, value, dtype)
    if dtype.is_integer:
        value = rounded(target, value, rounding)
        return _saturated(target, value if zero_point is None else value + zero_point, dtype)
    if dtype.bits >= 32:
        return value.cast("fptrunc" if value.element == F64 else "fpext", float_type(dtype)).viewed(lane_type(dtype))
    return floats.narrowed(
        target, floats.f32_to_odd(value) if value.element == F64 else value, dtype, saturate=saturate
    )


def _integers(raw: Value, dtype: DType) -> Value:
    """Whole lanes that hold each value. Any byte but 0 is a true bool, and a nibble ignores the rest of its byte."""
    if dtype.family == "bool":
        return raw.differs(0).resized(8)
    if dtype.stored_as_bits.bits == 4:
        return (raw & 15 ^ 8) - 8 if dtype.family == "signed" else raw & 15
    return raw


def _clamped(value: Value, src: DType, dst: DType) -> Value:
    if dst.family == "bool":
        return value.differs(0).resized(8)
    (lowest, highest), (least, greatest), signed = integer_range(src), integer_range(dst), src.family == "signed"
    if lowest < least:
        value = value.max(least)
    if highest > greatest:
        value = value.intrinsic("smin" if signed else "umin", greatest)
    return _in_lanes(value.resized(8 * dst.itemsize, signed=signed), dst)


def _in_lanes(value: Value, dtype: DType) -> Value:
    return value & 15 if dtype.stored_as_bits == "s4" else value


def rounded(target: Target, value: Value, rounding: Rounding) -> Value:
    if target.rounds_floats and rounding != "away":
        return value.intrinsic("roundeven" if rounding == "even" else "trunc")
    size, whole = value.intrinsic("fabs"), 2.0 ** (23 if value.element == F32 else 52)  # from here up, all are whole
    result = (size < whole).select(size + whole - whole, size)
    if rounding != "even":
        result = (result > size).select(result - 1, result)
    if rounding == "away":
        result = (size - result >= 0.5).select(result + 1, result)
    return result.intrinsic("copysign", value)


def _nan_bound_for_zero(target: Target, value: Value, least: int) -> Value:
    """On x86, raising a NaN to a least value of 0 is enough. On Arm, a signalling one would come through that."""
    return value if least == 0 and target.is_x86 else value.is_nan().select(0, value)


def _nearest_small(target: Target, value: Value, dtype: DType) -> Value:
    """Adding a number whose last place is 1 rounds to even, and leaves the integer in the low bits."""
    least, greatest = integer_range(dtype)
    inside, packs = _nan_bound_for_zero(target, value, least), Packs(target, value, 8 * dtype.itemsize)
    if packs.by_groups and value.element == F32 and dtype.stored_as_bits.bits >= 8:
        # x86 makes the least integer of a NaN, and of what is out of range.
        parts = sliced(value.like(greatest).min(inside), 8)
        whole = joined([call(part.builder, "llvm.x86.avx.cvt.ps2dq.256", part.shaped(I32), part) for part in parts])
        return packs.in_order(packs.saturated(packs.saturated(whole) if dtype.bits == 8 else whole, signed=least < 0))
    inside = inside.max(least).min(greatest)
    bits = (inside + 1.5 * 2.0 ** (23 if value.element == F32 else 52)).as_bits()
    return _in_lanes(truncated(bits, 8 * dtype.itemsize), dtype)


def _saturated(target: Target, whole: Value, dtype: DType) -> Value:
    """Whole floats as integers. What is out of range clamps, and NaN is 0."""
    (least, greatest), precision = integer_range(dtype), 24 if whole.element == F32 else 53
    spare = max(0, greatest.bit_length() - precision)
    limit = greatest >> spare << spare  # the largest float that is in range
    inside = _nan_bound_for_zero(target, whole, least).max(least).min(limit)
    wide_unsigned = dtype.family == "unsigned" and dtype.bits >= 32
    result = inside.cast("fptoui" if wide_unsigned else "fptosi", integer(max(32, dtype.bits)))
    if spare:
        result = (whole > limit).select(greatest, result)
    return _in_lanes(result.resized(8 * dtype.itemsize), dtype)
