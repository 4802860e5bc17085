"""The binary floating-point formats, and exact encoding of one number in any type.

A code is the bit pattern of a value, as an unsigned integer. Everything here is exact arithmetic on integers and
fractions, because NumPy and `struct` would lose subnormals if the calling thread is in flush-to-zero mode.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from restride.dtypes import DTYPES, DType


class FloatFormat(NamedTuple):
    """The fields and the special codes of a floating-point type."""

    exponent_bits: int
    mantissa_bits: int
    largest: int  # The code of the largest finite value.
    infinity: int | None  # The code of +inf, if the format has one.
    nan: int | None  # The code of the canonical NaN, if the format has one.
    exponent_only: bool = False  # The code is only an exponent: there is no sign, no zero and no subnormal.
    unsigned_zero: bool = False  # The code of -0 is the only NaN, and the bias is greater by one.

    @property
    def bias(self) -> int:
        ieee_bias = (1 << (self.exponent_bits - 1)) - 1
        return ieee_bias + 1 if self.unsigned_zero else ieee_bias

    @property
    def sign_bit(self) -> int:
        """The mask of the sign bit."""
        return 1 << (self.exponent_bits + self.mantissa_bits)

    def value(self, code: int) -> Fraction:
        """Return the exact value of a finite code whose sign bit is clear."""
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        if exponent or self.exponent_only:
            mantissa += 1 << self.mantissa_bits
        else:
            exponent = 1
        return mantissa * Fraction(2) ** (exponent - self.bias - self.mantissa_bits)

    def nearest(self, magnitude: Fraction) -> int:
        """Return the code nearest to a positive number, with ties to even. On overflow, it exceeds `largest`.

        A `exponent_only` format rounds down instead.
        """
        exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
        if Fraction(2) ** exponent > magnitude:
            exponent -= 1
        if self.exponent_only:
            return max(0, exponent + self.bias)
        exponent = max(exponent, 1 - self.bias)
        significand = round(magnitude / Fraction(2) ** (exponent - self.mantissa_bits))
        # The significand's leading 1 carries into the exponent field, so that field starts one lower.
        return ((exponent + self.bias - 1) << self.mantissa_bits) + significand


def _ieee(exponent_bits: int, mantissa_bits: int) -> FloatFormat:
    infinity = ((1 << exponent_bits) - 1) << mantissa_bits
    quiet_bit = 1 << (mantissa_bits - 1)
    return FloatFormat(exponent_bits, mantissa_bits, largest=infinity - 1, infinity=infinity, nan=infinity | quiet_bit)


FORMATS = {
    "f64": _ieee(11, 52),
    "f32": _ieee(8, 23),
    "f16": _ieee(5, 10),
    "bf16": _ieee(8, 7),
    "f8_e5m2": _ieee(5, 2),
    "f8_e4m3": FloatFormat(4, 3, largest=0x7E, infinity=None, nan=0x7F),
    "f8_e4m3fnuz": FloatFormat(4, 3, largest=0x7F, infinity=None, nan=0x80, unsigned_zero=True),
    "f8_e5m2fnuz": FloatFormat(5, 2, largest=0x7F, infinity=None, nan=0x80, unsigned_zero=True),
    "f4_e2m1": FloatFormat(2, 1, largest=0x7, infinity=None, nan=None),
    "e8m0": FloatFormat(8, 0, largest=0xFE, infinity=None, nan=0xFF, exponent_only=True),
}
FORMATS |= {"c64": FORMATS["f32"], "c128": FORMATS["f64"]}  # The format of the real and of the imaginary part.


def integer_range(dtype: DType) -> tuple[int, int]:
    """Return the least and the greatest value of an integer or bool type."""
    bits = dtype.stored_as_bits.bits
    if dtype.family == "signed":
        return -(1 << (bits - 1)), (1 << (bits - 1)) - 1
    if dtype.family == "bool":
        return 0, 1
    return 0, (1 << bits) - 1


def has_nan(dtype: DType) -> bool:
    format = FORMATS.get(dtype.stored_as_bits.name)
    return format is not None and format.nan is not None


def largest(dtype: DType) -> float:
    """Return the largest finite value of a float type."""
    format = FORMATS[dtype.name]
    return float(format.value(format.largest))


def rounded(value: int, dtype: DType) -> Fraction:
    """Round an integer to the nearest value of a float type."""
    if not value:
        return Fraction(0)
    format = FORMATS[dtype.name]
    magnitude = format.value(format.nearest(Fraction(abs(value))))
    return magnitude if value > 0 else -magnitude


def encode(value: complex, dtype: DType) -> int | None:
    """Return the bits of a number, or None if the type cannot hold it.

    Floats of 16 bits or more hold anything within their range, rounded. All other types hold only their exact values.

    >>> from restride.dtypes import as_dtype
    >>> hex(encode(-1.5, as_dtype("bf16"))), encode(-1, as_dtype("s4")), encode(0, as_dtype("e8m0"))
    ('0xbfc0', 15, None)
    """
    dtype = dtype.stored_as_bits
    if dtype.family == "complex":
        real, imag = (_encode_real(part, FORMATS[dtype.name], rounds=True) for part in (value.real, value.imag))
        return None if real is None or imag is None else real | (imag << (dtype.bits // 2))
    if value.imag:
        return None
    if dtype.family == "float":
        return _encode_real(value.real, FORMATS[dtype.name], rounds=dtype.bits >= 16)
    least, greatest = integer_range(dtype)
    fits = least <= value.real <= greatest and value.real == int(value.real)
    return int(value.real) % (1 << dtype.bits) if fits else None


def _encode_real(value: float, format: FloatFormat, *, rounds: bool) -> int | None:
    """Return the code of a real number, or None. Even if it `rounds`, it refuses overflow and underflow to zero."""
    if value != value:  # Unlike `math.isnan`, this accepts an integer of any size.
        return format.nan
    is_negative_zero = value == 0 and math.copysign(1, value) < 0 and not format.unsigned_zero
    if format.exponent_only and value <= 0:
        return None
    if abs(value) == math.inf:
        code = format.infinity
    elif value == 0:
        code = 0
    else:
        magnitude = abs(Fraction(value))
        code = format.nearest(magnitude)
        if code > format.largest:
            return None
        is_representable = code > 0 if rounds else format.value(code) == magnitude
        if not is_representable:
            return None
    if code is None:
        return None
    return code | format.sign_bit if value < 0 or is_negative_zero else code


def can_represent(wide: DType, narrow: DType) -> bool:
    """Return whether `wide` can represent every value of `narrow` exactly.

    A float of 8 bits or fewer is taken to hold no other type, except bool.
    """
    if wide is narrow or (narrow.family == "bool" and wide != "e8m0"):
        return True
    if wide.family == "complex":
        return (narrow.family == "complex" and narrow.bits < wide.bits) or can_represent(
            DTYPES[f"f{wide.bits // 2}"], narrow
        )
    if wide.is_integer and narrow.is_integer:
        wide_min, wide_max = integer_range(wide)
        narrow_min, narrow_max = integer_range(narrow)
        return wide_min <= narrow_min and narrow_max <= wide_max
    if wide.family != "float" or wide.bits <= 8 or narrow.family == "complex":
        return False
    if narrow.is_integer:
        return narrow.bits <= FORMATS[wide.name].mantissa_bits + 1
    return narrow.bits < wide.bits and largest(narrow) <= largest(wide)
