"""The arithmetic of docs/numbers.md: elements of any type to floats and back, for every back end.

Elements come and go as raw bits, one to a lane of at least 8 bits. Nothing here knows of loops, tiles or memory.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Generic

from restride.arithmetic import floats
from restride.arithmetic.floats import V
from restride.dtypes import DType
from restride.floats import FORMATS, FloatFormat, integer_range
from restride.ir.expr import CastMode, Rounding


def float_bits(dtype: DType) -> int:
    """Of the narrowest of f32 and f64 that holds a float's values, or those of a complex number's parts."""
    return 64 if dtype in ("f64", "c128") else 32


class Arithmetic(ABC, Generic[V]):
    """A back end's subclass says how it holds complex numbers. It may swap any step for one with the same bits."""

    def cast(self, raw: V, src: DType, dst: DType, mode: CastMode) -> V:
        """Convert the bits of one real type to those of another, rounding at most once."""
        if src.family == "float":
            value = self.decoded(raw, src, float_bits(src))
        elif dst.family != "float":
            return _clamped(_integers(raw, src), src, dst)
        elif src.bits <= 16 or dst.bits >= 32:
            value = self.decoded(raw, src, float_bits(dst))
        elif src.bits == 32:
            value = self.decoded(raw, src, 64)
        else:
            value = floats.f64_to_odd(raw, signed=src.family == "signed")
        return self.encoded(value, dst, mode)

    def decoded(self, raw: V, dtype: DType, bits: int) -> V:
        """As floats of so many bits."""
        if dtype.family not in ("float", "complex"):
            value = _integers(raw, dtype)
            value = value.resized(max(32, value.bits), signed=dtype.family == "signed")
            return value.to_float(bits, signed=dtype.family != "unsigned" or dtype.bits < 32)
        value = raw.as_float() if dtype.bits >= 32 else self.widened(raw, FORMATS[dtype.stored_as_bits.name])
        return value.to_float(bits)

    def encoded(self, value: V, dtype: DType, mode: CastMode, zero_point: V | None = None) -> V:
        """Round floats to the bits of a type."""
        if dtype.family == "bool":
            return (~value.equals(0)).resized(8)
        if dtype.is_integer:
            return self.integers(value, dtype, mode.rounding, zero_point)
        if dtype.bits >= 32:
            return value.to_float(float_bits(dtype)).as_bits()
        value = floats.f32_to_odd(value) if value.bits == 64 else value
        return self.narrowed(value, FORMATS[dtype.stored_as_bits.name], saturate=mode.saturate)

    def integers(self, value: V, dtype: DType, rounding: Rounding, zero_point: V | None) -> V:
        """What is out of range clamps, and NaN is 0."""
        whole = self.rounded(value, rounding, is_small=dtype.bits <= 16)
        whole = whole if zero_point is None else whole + zero_point
        (least, greatest), precision = integer_range(dtype), 24 if whole.bits == 32 else 53
        spare = max(0, greatest.bit_length() - precision)
        limit = greatest >> spare << spare  # the largest float that is in range
        inside = self.nan_bound_for_zero(whole, least).max(least).min(limit)
        result = inside.to_integer(max(32, dtype.bits), signed=dtype.family == "signed" or dtype.bits < 32)
        if spare:
            result = (whole > limit).select(greatest, result)
        return in_lanes(result.resized(8 * dtype.itemsize), dtype)

    def rounded(self, value: V, rounding: Rounding, *, is_small: bool = False) -> V:
        """`is_small` says that what lies past 2 ** 20 need only stay there, and that zero's sign does not matter."""
        whole = 2.0 ** (23 if value.bits == 32 else 52)  # from here up, all are whole
        if rounding == "away":  # a whole half would carry the float just below 0.5 up to 1
            nearly_half = value.like(0.5 - 0.25 / whole)
            return self.rounded(value + nearly_half.with_sign_of(value), "trunc")
        if is_small and rounding == "even":
            return value + 1.5 * whole - 1.5 * whole
        size = value.magnitude()
        result = (size < whole).select(size + whole - whole, size)
        if rounding == "trunc":
            result = (result > size).select(result - 1, result)
        return result.with_sign_of(value)

    def nan_bound_for_zero(self, value: V, least: int) -> V:
        """Before it is raised to the least value of an integer type."""
        return value.is_nan().select(0, value)

    def divided(self, value: V, scale: V, dst: DType) -> V:
        """Divide by the scale. A back end may use a cheaper method that is exact for the destination type."""
        return value / scale

    def finite_or_zero(self, magnitude: V) -> V:
        return (magnitude < math.inf).select(magnitude, 0)

    def approximately_divided(self, value: V, divisor: V) -> V:
        return value / divisor

    def widened(self, raw: V, format: FloatFormat) -> V:
        return floats.widened(raw, format)

    def narrowed(self, value: V, format: FloatFormat, *, saturate: bool) -> V:
        return floats.narrowed(value, format, saturate=saturate)

    def for_each_part(self, term: V, like: V) -> V:
        """A value for each element, as one for each lane of `like`, which may hold complex numbers."""
        return term

    @abstractmethod
    def as_complex(self, real: V) -> V:
        """With imaginary parts of 0."""

    @abstractmethod
    def exp(self, power: V, *, may_be_positive: bool) -> V:
        """This and `log` need only keep to the bounds of docs/softmax.md."""

    @abstractmethod
    def log(self, positive: V) -> V: ...


def in_lanes(value: V, dtype: DType) -> V:
    return value & 15 if dtype.stored_as_bits == "s4" else value


def _integers(raw: V, dtype: DType) -> V:
    """Whole lanes that hold each value. Any byte but 0 is a true bool, and a nibble ignores the rest of its byte."""
    if dtype.family == "bool":
        return raw.differs(0).resized(8)
    if dtype.stored_as_bits.bits == 4:
        return (raw & 15 ^ 8) - 8 if dtype.family == "signed" else raw & 15
    return raw


def _clamped(value: V, src: DType, dst: DType) -> V:
    if dst.family == "bool":
        return value.differs(0).resized(8)
    (lowest, highest), (least, greatest), signed = integer_range(src), integer_range(dst), src.family == "signed"
    if lowest < least:
        value = value.max(least)
    if highest > greatest:
        value = value.min(greatest) if signed else value.unsigned_min(greatest)
    return in_lanes(value.resized(8 * dst.itemsize, signed=signed), dst)
