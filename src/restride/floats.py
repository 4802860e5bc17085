"""The binary floating-point formats, and exact encoding of one number in any type.

Everything here is integer arithmetic. NumPy and `struct` would flush subnormals if the calling thread is in that mode.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from restride.dtypes import DTYPES, DType


class FloatFormat(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    largest: int  # the code of the largest finite value
    infinity: int | None
    nan: int | None
    plain_power: bool = False  # no sign, no zero and no subnormals: the code is only an exponent
    unsigned_zero: bool = False  # the code that would be -0 is the only NaN, and the bias is one more

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1 + self.unsigned_zero

    @property
    def sign(self) -> int:
        return 1 << self.exponent_bits + self.mantissa_bits

    def value(self, code: int) -> Fraction:
        """Of a finite code without a sign."""
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        if exponent or self.plain_power:
            mantissa += 1 << self.mantissa_bits
        else:
            exponent = 1
        return mantissa * Fraction(2) ** (exponent - self.bias - self.mantissa_bits)

    def nearest(self, magnitude: Fraction) -> int:
        """The code nearest to a positive number, ties to even. It is past `largest` if the number is too large."""
        exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
        exponent -= Fraction(2) ** exponent > magnitude
        if self.plain_power:
            return max(0, exponent + self.bias)
        exponent = max(exponent, 1 - self.bias)
        steps = round(magnitude / Fraction(2) ** (exponent - self.mantissa_bits))
        return (exponent + self.bias - 1 << self.mantissa_bits) + steps


def _ieee(exponent_bits: int, mantissa_bits: int) -> FloatFormat:
    infinity = (1 << exponent_bits) - 1 << mantissa_bits
    return FloatFormat(exponent_bits, mantissa_bits, infinity - 1, infinity, infinity | 1 << mantissa_bits - 1)


FORMATS = {
    "f64": _ieee(11, 52),
    "f32": _ieee(8, 23),
    "f16": _ieee(5, 10),
    "bf16": _ieee(8, 7),
    "f8_e5m2": _ieee(5, 2),
    "f8_e4m3": FloatFormat(4, 3, 0x7E, None, 0x7F),
    "f8_e4m3fnuz": FloatFormat(4, 3, 0x7F, None, 0x80, unsigned_zero=True),
    "f8_e5m2fnuz": FloatFormat(5, 2, 0x7F, None, 0x80, unsigned_zero=True),
    "f4_e2m1": FloatFormat(2, 1, 0x7, None, None),
    "e8m0": FloatFormat(8, 0, 0xFE, None, 0xFF, plain_power=True),
}
FORMATS |= {"c64": FORMATS["f32"], "c128": FORMATS["f64"]}  # of each part


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer or bool type."""
    bits = dtype.stored_as_bits.bits
    if dtype.family == "signed":
        return -(1 << bits - 1), (1 << bits - 1) - 1
    return 0, 1 if dtype.family == "bool" else (1 << bits) - 1


def has_nan(dtype: DType) -> bool:
    format = FORMATS.get(dtype.stored_as_bits.name)
    return format is not None and format.nan is not None


def largest(dtype: DType) -> float:
    """The largest finite value of a float type."""
    return float((format := FORMATS[dtype.name]).value(format.largest))


def rounded(value: int, dtype: DType) -> Fraction:
    """The value of a float type that is nearest to an integer."""
    format = FORMATS[dtype.name]
    return format.value(format.nearest(Fraction(abs(value)))) * (1 if value > 0 else -1) if value else Fraction(0)


def encode(value: complex, dtype: DType) -> int | None:
    """The bits of a number, or None if the type cannot hold it.

    Floats of 16 bits or more hold anything within their range, rounded. All other types hold only their exact values.

    >>> from restride.dtypes import as_dtype
    >>> hex(encode(-1.5, as_dtype("bf16"))), encode(-1, as_dtype("s4")), encode(0, as_dtype("e8m0"))
    ('0xbfc0', 15, None)
    """
    dtype = dtype.stored_as_bits
    if dtype.family == "complex":
        real, imag = (_encode_real(part, FORMATS[dtype.name], rounds=True) for part in (value.real, value.imag))
        return None if real is None or imag is None else real | imag << dtype.bits // 2
    if value.imag:
        return None
    if dtype.family == "float":
        return _encode_real(value.real, FORMATS[dtype.name], rounds=dtype.bits >= 16)
    least, greatest = integer_range(dtype)
    fits = least <= value.real <= greatest and value.real == int(value.real)
    return int(value.real) % (1 << dtype.bits) if fits else None


def _encode_real(value: float, format: FloatFormat, *, rounds: bool) -> int | None:
    if value != value:
        return format.nan
    negative = value < 0 or (value == 0 and math.copysign(1, value) < 0 and not format.unsigned_zero)
    if format.plain_power and value <= 0:
        return None
    if abs(value) == math.inf:
        code = format.infinity
    elif value == 0:
        code = 0
    else:
        magnitude = abs(Fraction(value))
        code = format.nearest(magnitude)
        if not (code <= format.largest and (code > 0 if rounds else format.value(code) == magnitude)):
            return None
    return None if code is None else code | format.sign * negative


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every number of one type is a number of the other. Floats of 8 bits or fewer hold only their own."""
    if wide is narrow or (narrow.family == "bool" and wide != "e8m0"):
        return True
    if wide.family == "complex":
        return (narrow.family == "complex" and narrow.bits < wide.bits) or holds(DTYPES[f"f{wide.bits // 2}"], narrow)
    if wide.is_integer and narrow.is_integer:
        (least, greatest), (lowest, highest) = integer_range(wide), integer_range(narrow)
        return least <= lowest and highest <= greatest
    if wide.family != "float" or wide.bits <= 8 or narrow.family == "complex":
        return False
    if narrow.is_integer:
        return narrow.bits <= FORMATS[wide.name].mantissa_bits + 1
    return narrow.bits < wide.bits and largest(narrow) <= largest(wide)
