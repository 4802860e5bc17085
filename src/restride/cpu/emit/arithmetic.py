"""The shared arithmetic as a CPU does it, with the shorter ways that it has. A complex element is two lanes."""

from __future__ import annotations

from restride.arithmetic import floats
from restride.arithmetic.conversions import Arithmetic, without_sign_extension
from restride.cpu.emit import elementary
from restride.cpu.emit.function import Function
from restride.cpu.emit.narrowing import to_byte
from restride.cpu.emit.packs import Packs
from restride.cpu.emit.shuffles import halves, joined, sliced, truncated
from restride.cpu.emit.values import BF16, F16, F32, I16, I32, Value, call, vector
from restride.cpu.emit.widening import WIDENINGS, from_byte
from restride.dtypes import DType
from restride.floats import FORMATS, FloatFormat, integer_range
from restride.ir.expr import CastMode, Rounding

_F16, _BF16 = FORMATS["f16"], FORMATS["bf16"]


class CpuArithmetic(Arithmetic[Value]):
    """`undecoded` is the type of the elements, in a kernel that only compares their bits."""

    def __init__(self, f: Function, undecoded: DType | None = None) -> None:
        self._f, self._target = f, f.target
        self._undecoded = undecoded

    def finite_or_zero(self, magnitude: Value) -> Value:
        if not self._undecoded:
            return super().finite_or_zero(magnitude)
        return (magnitude > FORMATS[self._undecoded.name].largest).select(0, magnitude)

    def repeated_for_parts(self, term: Value, like: Value) -> Value:
        return term.shuffled([lane * term.lanes // like.lanes for lane in range(like.lanes)])

    def as_complex(self, real: Value) -> Value:
        return real.shuffled([lane // 2 + lane % 2 * real.lanes for lane in range(2 * real.lanes)], real.like(0))

    def decoded(self, raw: Value, dtype: DType, bits: int) -> Value:
        return super().decoded(raw.viewed(I32) if dtype == "c64" else raw, dtype, bits)

    def encoded(self, value: Value, dtype: DType, mode: CastMode, zero_point: Value | None = None) -> Value:
        """Use the CPU's own rounding to bf16 where the mode allows, since that instruction flushes subnormals."""
        if mode.may_flush and value.type == vector(F32, 16) and self._target.has("avx512bf16"):
            rounded = call(value.builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", vector(BF16, 16), value)
            return rounded.viewed(F32).intrinsic("arithmetic.fence").viewed(I16)  # or LLVM drops a non-temporal hint
        return super().encoded(value, dtype, mode, zero_point)

    def exp(self, power: Value, *, may_be_positive: bool) -> Value:
        return elementary.exp(self._f, power, may_be_positive=may_be_positive)

    def log(self, positive: Value) -> Value:
        return elementary.log(positive)

    def cast(self, raw: Value, src: DType, dst: DType, mode: CastMode) -> Value:
        format = FORMATS.get(dst.stored_as_bits.name)
        is_small = format and dst.bits <= 8 and not format.exponent_only
        if format and is_small and src in ("f16", "bf16") and format.bias <= FORMATS[src.name].bias:
            return to_byte(self._target, raw, FORMATS[src.name], format, saturate=mode.saturate)
        if (src.name, dst.name) in WIDENINGS and self._target.table_entries:
            return from_byte(self._target, raw, FORMATS[src.name], FORMATS[dst.name])
        if dst == "bf16" and src.family != "float" and src.bits <= 8:  # so there is nothing to round
            value = self.decoded(raw, src, 32)
            return Packs(self._target, value, 16).upper_halves(value.as_bits())
        return super().cast(raw, src, dst, mode)

    def widened(self, raw: Value, format: FloatFormat) -> Value:
        if not self._target.converts_f16 or format.bias > _F16.bias:
            return super().widened(raw, format)
        value = _as_f16(raw, format).viewed(F16).to_float(32)
        value = value * 2.0 ** (_F16.bias - format.bias) if format.bias != _F16.bias else value
        return floats.with_negative_zero_as_nan(raw, value, format)

    def narrowed(self, value: Value, format: FloatFormat, *, saturate: bool) -> Value:
        target, bits = self._target, value.as_bits()
        if format is _F16 and target.converts_f16:
            return value.cast("fptrunc", F16).as_bits()
        if format is _F16 or format.exponent_only:
            return super().narrowed(value, format, saturate=saturate)
        packs, is_one_register = Packs(target, bits, 16), 4 * bits.lanes <= target.vector_bytes
        if format is _BF16 and (packs.by_subvectors or is_one_register):  # `halves` would cost more than it saves
            return packs.upper_halves(floats.rounded_to_upper_half(value))
        low, high = halves(bits)
        odd = high | low.unsigned_min(1)  # a bf16 that is rounded to odd, as in `f32_to_odd`
        if format is not _BF16:
            return to_byte(target, odd, _BF16, format, saturate=saturate)
        rounds_up = (low | high & 1).exceeds(0x8000)
        return ((odd & 0x7FFF) > 0x7F80).select(high | floats.QUIET_BIT >> 16, rounds_up.select(high + 1, high))

    def rounded(self, value: Value, rounding: Rounding, *, is_small: bool = False) -> Value:
        if self._target.rounds_floats and rounding != "away":
            return value.intrinsic("roundeven" if rounding == "even" else "trunc")
        return super().rounded(value, rounding, is_small=is_small)

    def without_nan(self, value: Value, least: int) -> Value:
        """On x86, raising a NaN to a least value of 0 is enough. On Arm, a signalling one would come through that."""
        return value if least == 0 and self._target.is_x86 else super().without_nan(value, least)

    def encoded_integers(self, value: Value, dtype: DType, rounding: Rounding, zero_point: Value | None) -> Value:
        """Adding a number whose last place is 1 rounds to even, and leaves a small integer in the low bits."""
        if dtype.bits > 16:
            return super().encoded_integers(value, dtype, rounding, zero_point)
        if rounding != "even" or zero_point is not None:
            value = self.rounded(value, rounding, is_small=True)
            value = value if zero_point is None else value + zero_point
        least, greatest = integer_range(dtype)
        inside, packs = self.without_nan(value, least), Packs(self._target, value, 8 * dtype.itemsize)
        if packs.by_subvectors and value.bits == 32:
            # x86 makes the least integer of a NaN, and of what is out of range.
            parts = sliced(value.like(greatest).min(inside), 8)
            whole = joined([call(o.builder, "llvm.x86.avx.cvt.ps2dq.256", o.shaped(I32), o) for o in parts])
            whole = packs.saturated(packs.saturated(whole) if dtype.bits <= 8 else whole, signed=least < 0)
            return packs.in_order(
                without_sign_extension(whole.max(least) if dtype.stored_as_bits == "s4" else whole, dtype)
            )
        bits = (inside.max(least).min(greatest) + 1.5 * 2.0 ** (23 if value.bits == 32 else 52)).as_bits()
        return without_sign_extension(truncated(bits, 8 * dtype.itemsize), dtype)


def _as_f16(raw: Value, format: FloatFormat) -> Value:
    """The f16 with the same fields. Its value differs only by the two biases, for subnormals too."""
    spare, at_top = _F16.exponent_bits - format.exponent_bits, raw.resized(16) << 16 - format.sign_bit.bit_length()
    if not spare:
        return at_top
    code = at_top.signed_shift(spare) & (_F16.sign_bit | _F16.sign_bit - 1 >> spare)
    if format.nan is None:
        return code
    return ((code & _F16.sign_bit - 1) > format.largest << 10 - format.mantissa_bits).select(code | 0x7C00, code)
