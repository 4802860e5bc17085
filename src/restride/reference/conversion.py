"""Conversion between element types as the manual specifies it, in NumPy.

A float of fewer than 32 bits is rounded by searching a table of all its values.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from restride.arrays import Array, numpy_type
from restride.dtypes import DType
from restride.reference.memory import slot_type


def decode(bits: Array, dtype: DType) -> Array:
    """Return the exact values of raw bits, in a type that NumPy supports natively."""
    if dtype.family == "bool":
        return np.asarray(bits != 0, np.uint8)
    typed = np.asarray(bits).view(numpy_type(dtype))
    if dtype.family == "float" and dtype.bits < 32:
        return typed.astype(np.float32)
    return typed.astype(np.int8) if dtype.bits == 4 else typed


def convert(
    bits: Array,
    src: DType,
    dst: DType,
    *,
    old: Array | None = None,
    saturate: bool = True,
    rounding: str = "even",
    **parameters: Any,
) -> Array:
    """Convert raw bits of `src` to raw bits of `dst`.

    `parameters` are `beta`, the scales and the zero points, and each broadcasts to the elements. `old` holds the
    destination's previous bits, which `beta` multiplies.
    """
    if src is dst and not parameters:
        return bits
    with np.errstate(all="ignore"):
        x = decode(bits, src)
        if parameters:
            needs_f64 = any(dtype.name in ("f64", "c128", "s32", "u32", "s64", "u64") for dtype in (src, dst))
            working = np.float64 if needs_f64 else np.float32
            parameters = {name: np.asarray(value, working) for name, value in parameters.items()}
            previous = decode(old, dst) if old is not None and "beta" in parameters else np.zeros_like(x)
            real = _scale(x.real.astype(working), previous.real.astype(working), parameters)
            if dst.family == "complex":
                has_imag = src.family == "complex"
                imag = _scale(x.imag.astype(working), previous.imag.astype(working), parameters, has_source=has_imag)
                x = np.stack([real, imag], -1).view(np.result_type(working, np.complex64))[..., 0]
            else:
                x = real
        return np.asarray(encode(x, dst, saturate, rounding, parameters.get("dst_zero_point", 0)))


def _scale(x: Array, old: Array, parameters: dict[str, Array], *, has_source: bool = True) -> Array:
    """Apply every parameter except the addition of the destination's zero point, which comes after rounding.

    `has_source` is False for the imaginary part of a real source, which the source's parameters leave at 0.
    """
    if has_source:
        x = (x - parameters.get("src_zero_point", 0)) * parameters.get("src_scale", 1)
    dst_scale = parameters.get("dst_scale", 1)
    if "beta" in parameters:
        x = x + parameters["beta"] * dst_scale * (old - parameters.get("dst_zero_point", 0))
    return np.asarray(x / dst_scale)


def encode(x: Array, dtype: DType, saturate: bool = True, rounding: str = "even", zero_point: Any = 0) -> Array:
    """Round values to `dtype`, and return their raw bits.

    `saturate` applies only to 8-bit floats. `rounding` and `zero_point` apply only from a float to an integer.
    """
    if dtype.family == "bool":
        return np.asarray(x != 0, np.uint8)
    if dtype.is_integer:
        if x.dtype.kind not in "iu":
            x = np.asarray(_round_to_integer(x, rounding) + zero_point)
        return _encode_integers(x, dtype)
    if dtype.bits >= 32:
        return x.astype(dtype.long_name).view(slot_type(dtype))
    return _encode_small_floats(x, dtype, saturate)


def _round_to_integer(x: Array, rounding: str) -> Any:
    if rounding == "away":
        return np.where(np.abs(x - np.trunc(x)) >= 0.5, np.trunc(x) + np.sign(x), np.trunc(x))
    return np.rint(x) if rounding == "even" else np.trunc(x)


def _encode_integers(x: Array, dtype: DType) -> Array:
    """Clamp whole numbers to the type's range, and return their bits. NaN becomes 0."""
    least = -(2 ** (dtype.bits - 1)) if dtype.family == "signed" else 0
    greatest = least + 2**dtype.bits - 1
    wide_type = np.int64 if least else np.uint64
    if x.dtype.kind == "f":
        x = np.nan_to_num(x.astype(np.float64))
        too_low = x <= least
        too_high = x >= greatest  # As a float, `greatest` may round up to a value that is itself out of range.
    else:
        too_low = x < least
        too_high = x > greatest
    in_range = np.where(too_low | too_high, 0, x).astype(wide_type)
    clamped = np.where(too_low, wide_type(least), np.where(too_high, wide_type(greatest), in_range))
    return np.asarray(clamped.astype(np.uint64) & np.uint64(2**dtype.bits - 1)).astype(slot_type(dtype))


@functools.cache
def _magnitudes(dtype: DType) -> Array:
    """Return the value of every finite code with a clear sign bit, and then the value that would come next."""
    codes = np.arange(255 if dtype == "e8m0" else 2 ** (dtype.bits - 1)).astype(slot_type(dtype))
    values = decode(codes, dtype)
    finite = values[np.isfinite(values)].astype(np.float64)
    following = 2 * finite[-1] if dtype == "e8m0" else 2 * finite[-1] - finite[-2]
    return np.append(finite, following)


def _nearest_codes(x: Array, dtype: DType) -> Array:
    """Return the index in `_magnitudes` that is nearest to each `abs(x)`. Ties go to even, or upwards for e8m0."""
    table = _magnitudes(dtype)
    magnitude = np.abs(x.astype(np.float64))
    midpoints = (table[:-1] + table[1:]) / 2
    codes = np.array(np.searchsorted(midpoints, magnitude, side="left"))
    is_tie = np.array(midpoints[np.minimum(codes, len(midpoints) - 1)] == magnitude)
    if x.dtype.kind in "iu":  # A large integer may have become a tie only when it was rounded to f64.
        for index in map(tuple, np.argwhere(is_tie & (magnitude > 2**53))):
            excess = abs(int(x[index])) - int(magnitude[index])
            codes[index] += excess > 0
            is_tie[index] = excess == 0
    codes += is_tie if dtype == "e8m0" else is_tie & (codes % 2 == 1)
    return codes


def _encode_small_floats(x: Array, dtype: DType, saturate: bool) -> Array:
    codes = _nearest_codes(x, dtype)
    if dtype == "e8m0":
        return np.where(x > 0, codes, 255).astype(np.uint8)
    if dtype.bits == 4 or (dtype.bits == 8 and saturate):
        largest_finite_code = len(_magnitudes(dtype)) - 2
        codes = np.minimum(codes, largest_finite_code)
    sign_bit = 2 ** (dtype.bits - 1)
    signed_codes = codes + sign_bit * np.signbit(x)
    if dtype.name.endswith("fnuz"):  # These types have no -0. Its code is their NaN, which an overflow also gives.
        is_nan = np.isnan(x) | (codes == sign_bit)
        return np.where(is_nan, sign_bit, np.where(codes == 0, 0, signed_codes)).astype(np.uint8)
    nan_code = 0 if dtype.bits == 4 else sign_bit - 1
    return np.where(np.isnan(x), nan_code, signed_codes).astype(slot_type(dtype))


def same_values(got: Array, want: Array, dtype: DType) -> Array:
    """Return where two arrays of raw bits are equal, or are both NaN. A converted NaN may have any payload."""
    if dtype.family not in ("float", "complex"):
        return np.asarray(got == want)
    with np.errstate(invalid="ignore"):
        a = decode(got, dtype)
        b = decode(want, dtype)
    return np.asarray(_same_floats(a.real, b.real) & _same_floats(a.imag, b.imag))


def _same_floats(a: Array, b: Array) -> Any:
    return ((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b))


def expand_groups(parameter: Any, shape: tuple[int, ...], group_shape: tuple[int, ...] | None) -> Array:
    """Repeat a scale or a zero point that has one value for each group, so that it broadcasts to `shape`."""
    array = np.asarray(parameter)
    for axis, extent in enumerate(array.shape):
        if group_shape and extent not in (1, shape[axis]):
            array = array.take(np.arange(shape[axis]) // group_shape[axis], axis)
    return array
