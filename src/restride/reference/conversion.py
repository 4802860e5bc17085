"""Conversion as the manual states it, in NumPy. Small floats are rounded by searching the list of all their values."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from restride.arrays import Array, numpy_type
from restride.dtypes import DType
from restride.reference.memory import slot_type


def decode(bits: Array, dtype: DType) -> Array:
    """The numbers that raw bits stand for, exactly, in one of NumPy's own types."""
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
    **terms: Any,
) -> Array:
    """Raw bits to raw bits. `terms` are `beta` and the scales and zero points, as what broadcasts to the elements."""
    if src is dst and not terms:
        return bits
    with np.errstate(all="ignore"):
        x = decode(bits, src)
        if terms:
            wide = any(t.name in ("f64", "c128", "s32", "u32", "s64", "u64") for t in (src, dst))
            given = {name: np.asarray(term, np.float64 if wide else np.float32) for name, term in terms.items()}
            previous = decode(old, dst) if old is not None and "beta" in terms else np.zeros_like(x)
            working = next(iter(given.values())).dtype
            real = _scaled(x.real.astype(working), previous.real.astype(working), given)
            if dst.family == "complex":
                imag = _scaled(x.imag.astype(working), previous.imag.astype(working), given, src.family == "complex")
                x = np.stack([real, imag], -1).view(np.result_type(working, np.complex64))[..., 0]
            else:
                x = real
            terms = given
        return np.asarray(encode(x, dst, saturate, rounding, terms.get("dst_zero_point", 0)))


def _scaled(x: Array, old: Array, terms: dict[str, Array], has_source: bool = True) -> Array:
    if has_source:
        x = (x - terms.get("src_zero_point", 0)) * terms.get("src_scale", 1)
    if "beta" in terms:
        x = x + terms["beta"] * terms.get("dst_scale", 1) * (old - terms.get("dst_zero_point", 0))
    return np.asarray(x / terms.get("dst_scale", 1))


def encode(x: Array, dtype: DType, saturate: bool = True, rounding: str = "even", zero_point: Any = 0) -> Array:
    if dtype.family == "bool":
        return np.asarray(x != 0, np.uint8)
    if dtype.is_integer:
        return _to_integers(x if x.dtype.kind in "iu" else np.asarray(_whole(x, rounding) + zero_point), dtype)
    if dtype.bits >= 32:
        return x.astype(dtype.long_name).view(slot_type(dtype))
    return _to_small_floats(x, dtype, saturate)


def _whole(x: Array, rounding: str) -> Any:
    if rounding == "away":
        return np.where(np.abs(x - np.trunc(x)) >= 0.5, np.trunc(x) + np.sign(x), np.trunc(x))
    return np.rint(x) if rounding == "even" else np.trunc(x)


def _to_integers(x: Array, dtype: DType) -> Array:
    least = -(2 ** (dtype.bits - 1)) if dtype.family == "signed" else 0
    greatest = least + 2**dtype.bits - 1
    wide = np.int64 if least else np.uint64
    if x.dtype.kind == "f":
        x = np.nan_to_num(x.astype(np.float64))
        low, high = x <= least, x >= greatest  # as a float, the greatest may be one too many: also out of range
    else:
        low, high = x < least, x > greatest
    result = np.where(low, wide(least), np.where(high, wide(greatest), np.where(low | high, 0, x).astype(wide)))
    return np.asarray(result.astype(np.uint64) & np.uint64(2**dtype.bits - 1)).astype(slot_type(dtype))


@functools.cache
def _magnitudes(dtype: DType) -> Array:
    """The value of each code with no sign, up to the largest finite one, and then the value that would come next."""
    codes = np.arange(255 if dtype == "e8m0" else 2 ** (dtype.bits - 1)).astype(slot_type(dtype))
    finite = decode(codes, dtype)
    finite = finite[np.isfinite(finite)].astype(np.float64)
    return np.append(finite, 2 * finite[-1] - (0 if dtype == "e8m0" else finite[-2]))


def _to_small_floats(x: Array, dtype: DType, saturate: bool) -> Array:
    table, size = _magnitudes(dtype), np.abs(x.astype(np.float64))
    middles = (table[:-1] + table[1:]) / 2
    code = np.array(np.searchsorted(middles, size, side="left"))
    tied = np.array(middles[np.minimum(code, len(middles) - 1)] == size)
    if x.dtype.kind in "iu":  # a large integer may only have become a tie on its way to f64
        for at in map(tuple, np.argwhere(tied & (size > 2**53))):
            excess = abs(int(x[at])) - int(size[at])
            code[at] += excess > 0
            tied[at] = excess == 0
    code += tied & (True if dtype == "e8m0" else code % 2 == 1)
    if dtype == "e8m0":
        return np.where(x > 0, code, 255).astype(np.uint8)
    if dtype.bits == 4 or (dtype.bits == 8 and saturate):
        code = np.minimum(code, len(table) - 2)
    sign = 2 ** (dtype.bits - 1)
    if dtype.name.endswith("fnuz"):  # there is no -0, and NaN has its code
        signed = np.where(code == 0, 0, code + sign * np.signbit(x))
        return np.where(np.isnan(x) | (code == sign), sign, signed).astype(np.uint8)
    return np.where(np.isnan(x), 0 if dtype.bits == 4 else sign - 1, code + sign * np.signbit(x)).astype(
        slot_type(dtype)
    )


def same_values(got: Array, want: Array, dtype: DType) -> Array:
    """Equal bits, or both NaN: the payload of a converted NaN is not promised."""
    if dtype.family not in ("float", "complex"):
        return np.asarray(got == want)
    with np.errstate(invalid="ignore"):
        a, b = decode(got, dtype), decode(want, dtype)
    parts = [(a.real, b.real), (a.imag, b.imag)]
    alike = [((p == q) & (np.signbit(p) == np.signbit(q))) | (np.isnan(p) & np.isnan(q)) for p, q in parts]
    return np.asarray(alike[0] & alike[1])


def expand_groups(parameter: Any, shape: tuple[int, ...], group_shape: tuple[int, ...] | None) -> Array:
    """A scale or zero point with one value for each group, as one that broadcasts to the elements."""
    array = np.asarray(parameter)
    for axis, extent in enumerate(array.shape):
        if group_shape and extent not in (1, shape[axis]):
            array = array.take(np.arange(shape[axis]) // group_shape[axis], axis)
    return array
