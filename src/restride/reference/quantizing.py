"""Quantising as the manual states it, in NumPy. Every step is rounded to f32, and nothing is fused.

It reads a scheme's text for itself, so that a wrong row in the table of schemes cannot agree with it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from restride.arrays import Array
from restride.dtypes import DTYPES, DType
from restride.reference.conversion import decode, encode, expand_groups

Shape = tuple[int, ...]
F32 = np.float32

_TYPES = {"mxfp8": "f8_e4m3", "mxfp8_e5m2": "f8_e5m2", "mxfp4": "f4_e2m1", "nvfp4": "f4_e2m1", "fp8": "f8_e4m3"}
_TYPES |= {"int8": "s8", "int4": "s4", "gguf:Q8_0": "s8", "gguf:Q4_0": "u4"}
_LARGEST = {"f8_e4m3": 448, "f8_e5m2": 57344, "f8_e4m3fnuz": 240, "f8_e5m2fnuz": 57344, "f4_e2m1": 6}
_INSTEAD_OF_ZERO = {"f32": 2**-23, "bf16": 2**-7, "f16": 2**-10}


def quantize(x: Array, scheme: str, groups: Shape, global_scale: float | None = None) -> dict[str, Array]:
    """The raw bits of each part. `scheme` is in its usual spelling. A group with a NaN may have any values."""
    name, *words = scheme.split(",")
    options = dict(word.split("=") for word in words)
    dtype = DTYPES[options.get("dtype", _TYPES[name])]
    with np.errstate(all="ignore"):
        x = x.astype(F32)
        amax = _over_groups(np.maximum, np.abs(x), groups)
        if name.startswith("mx"):
            parts = _microscaled(x, amax, groups, dtype, options.get("rule", "floor"))
        elif name == "nvfp4":
            parts = _nvfp4(x, amax, groups, global_scale)
        elif name.startswith("gguf"):
            parts = _ggml(x, amax, groups, dtype)
        else:
            parts = _affine(x, amax, groups, dtype, options.get("scale", "f32"), "zero_point" in options)
    return {name: np.asarray(bits) for name, bits in parts.items()}


def dequantize(parts: Mapping[str, Array], groups: Shape) -> Array:
    """From the numbers that the parts hold, in f32."""
    numbers = {name: np.asarray(part).astype(F32) for name, part in parts.items()}
    with np.errstate(all="ignore"):
        scale = numbers.get("global_scale", F32(1)) * numbers["scale"]
        scale, zero = (
            expand_groups(each, numbers["values"].shape, groups) for each in (scale, numbers.get("zero_point", F32(0)))
        )
        return np.asarray((numbers["values"] - zero) * scale)


def compensation(weights: Array, shape: Shape, table: str) -> Array:
    """Return a table of this shape for s8 weights. Its entries wrap."""
    summed = tuple(axis for axis, extent in enumerate(shape) if extent == 1)
    sums = weights.astype(np.int64).sum(summed, keepdims=True)
    return np.asarray(sums * (-128 if table == "s8s8" else -1)).astype(np.int32)


def _over_groups(combine: Any, x: Array, groups: Shape) -> Array:
    if not x.size:
        return np.zeros([-(-size // group) for size, group in zip(x.shape, groups, strict=True)], F32)
    for axis, group in enumerate(groups):
        x = combine.reduceat(x, np.arange(0, x.shape[axis], group), axis)
    return np.asarray(x)


def _microscaled(x: Array, amax: Array, groups: Shape, dtype: DType, rule: str) -> dict[str, Any]:
    (significand, exponent), (top_significand, top) = np.frexp(amax.astype(np.float64)), np.frexp(_LARGEST[dtype.name])
    mantissa_bits = int(dtype.name.partition("m")[2][0])
    carries = {
        "floor": False,
        "ceil": significand > 0.5,
        "even": significand >= 1 - 2.0 ** -(mantissa_bits + 2),
        "rceil": significand > top_significand,
    }[rule]
    power = np.where(amax == 0, -127, exponent + carries - top)
    power = np.clip(np.where(np.isinf(amax), 127 if rule == "rceil" else 129 - top, power), -127, 127)
    quotient = x / expand_groups(np.ldexp(1.0, power).astype(F32), x.shape, groups)
    return {"values": encode(quotient, dtype), "scale": np.where(np.isnan(amax), 255, power + 127).astype(np.uint8)}


def _nvfp4(x: Array, amax: Array, groups: Shape, given: float | None) -> dict[str, Any]:
    top = np.abs(x[np.isfinite(x)]).max(initial=0)
    found = max(top / F32(2688), F32(2**-121)) if top else 1
    overall = F32(found if given is None else given)
    codes = encode(np.asarray(np.clip(amax / F32(6) / overall, F32(2**-6), F32(448))), DTYPES["f8_e4m3"])
    factor = F32(1) / overall / decode(codes, DTYPES["f8_e4m3"])
    codes = np.where(np.isfinite(amax) & np.isfinite(factor), codes, np.uint8(0x7F))
    factor = expand_groups(np.asarray(factor), x.shape, groups)
    bits = np.asarray(overall).view(np.uint32)
    return {"values": encode(np.asarray(x * factor), DTYPES["f4_e2m1"]), "scale": codes, "global_scale": bits}


def _affine(x: Array, amax: Array, groups: Shape, dtype: DType, stored: str, has_zero: bool) -> dict[str, Any]:
    steps, parts, zero = F32(2**dtype.bits - 1), dict[str, Any](), np.zeros_like(amax)
    scale = amax / (steps / F32(2) if dtype.is_integer else F32(_LARGEST[dtype.name]))
    if dtype.family == "unsigned":
        zero = zero + F32(2 ** (dtype.bits - 1))
    if has_zero:
        low = np.minimum(_over_groups(np.minimum, x, groups), F32(0))
        scale = (np.maximum(_over_groups(np.maximum, x, groups), F32(0)) - low) / steps
        least = F32(-(2 ** (dtype.bits - 1)) if dtype.family == "signed" else 0)
        zero = np.nan_to_num(np.where(scale == 0, F32(0), np.rint(np.clip(least - low / scale, least, least + steps))))
        parts["zero_point"] = encode(np.asarray(zero), dtype)
    overflows = np.isinf(decode(encode(np.asarray(scale), DTYPES[stored]), DTYPES[stored]))
    bits = encode(np.where(overflows, F32(np.nan), np.abs(scale)), DTYPES[stored])
    bits = np.where(bits == 0, encode(np.asarray(F32(_INSTEAD_OF_ZERO[stored])), DTYPES[stored]), bits)
    quotient = np.asarray(x / expand_groups(decode(bits, DTYPES[stored]), x.shape, groups))
    return {"values": encode(quotient, dtype, zero_point=expand_groups(zero, x.shape, groups)), "scale": bits, **parts}


def _ggml(x: Array, amax: Array, groups: Shape, dtype: DType) -> dict[str, Any]:
    scale = amax / F32(127)
    if dtype.bits == 4:
        blocks = x.reshape(*amax.shape, 32)
        scale = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)[..., 0] / F32(-8)
    scaled = x * expand_groups(np.where(scale == 0, F32(0), F32(1) / scale), x.shape, groups)
    codes = (
        encode(scaled + F32(8.5), dtype, rounding="trunc")
        if dtype.bits == 4
        else encode(scaled, dtype, rounding="away")
    )
    return {"values": codes, "scale": encode(scale, DTYPES["f16"])}
