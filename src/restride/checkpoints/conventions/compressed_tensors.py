"""compressed-tensors, which llm-compressor and `restride quantize` write."""

from __future__ import annotations

import re
from collections.abc import Callable

from restride.arrays import Array
from restride.checkpoints.parts import (
    F8,
    INPUT_SCALES,
    KV_SCALES,
    OUTPUT_SCALES,
    Convention,
    Parts,
    Settings,
    not_understood,
)
from restride.checkpoints.weights import Weight, packed_along, packed_down
from restride.ops.contiguous import ascontiguous
from restride.tensor import Tensor

_KEYS = (
    *("config_groups", "format", "ignore", "kv_cache_scheme", "sparsity_config", "quantization_status", "version"),
    *("global_compression_ratio", "run_compressed", "dequantize", "use_optimized_inference", "producer", "provider"),
)
_GROUP_KEYS = ("targets", "weights", "input_activations", "output_activations", "format")
_WEIGHT_KEYS = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder", "dynamic"),
    *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
)


def convention(config: Settings) -> Convention:
    config.refuse("transform_config", "moe_sparsity_config")
    config.allow_only(*_KEYS)
    if config.get("sparsity_config") and config.inner("sparsity_config").get("format") != "dense":
        raise not_understood("sparsity_config", config.get("sparsity_config"))
    every_group = config.inner("config_groups").values()
    groups = [group for group in every_group if group.get("weights")]
    for group in groups:
        group.allow_only(*_GROUP_KEYS)
        group.inner("weights").allow_only(*_WEIGHT_KEYS)

    def describe(parts: Parts) -> Weight:
        group = _group_for(parts, groups)
        format = (group if group.get("format") else config).choice("format", tuple(_FORMATS))
        weights = group.inner("weights")
        if is_symmetric := weights.choice("symmetric", (True, False), True):
            parts.pass_over("_zero_point")
        values, points = _FORMATS[format](parts, weights, is_symmetric)
        scale = parts.tensor("_scale")
        scale = scale.view("e8m0") if format.startswith("mx") and scale.dtype == "u8" else scale
        over = parts.number("_global_scale") if format.startswith("nvfp4") else None
        has_groups = "_g_idx" in parts or weights.get("actorder") == "group"
        group_of = parts.tensor("_g_idx", "s32", "s64").unpack() if has_groups else None
        is_unset = group_of is None or (group_of == -1).all()
        return Weight(values, scale, _group_shape(weights), points, over=over, group_of=None if is_unset else group_of)

    dropped: tuple[str, ...] = ()
    if any(group.get("input_activations") for group in every_group):
        dropped += INPUT_SCALES
    if any(group.get("output_activations") for group in every_group):
        dropped += OUTPUT_SCALES
    quantizes_attention = any(group.get("input_activations") and not group.get("weights") for group in every_group)
    if config.get("kv_cache_scheme") or quantizes_attention:
        dropped += KV_SCALES
    return Convention({".weight_scale": ".weight"}, describe, dropped, transposes_conv1d=False)


def _group_shape(weights: Settings) -> tuple[int, int]:
    match weights.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block")):
        case "tensor":
            return -1, -1
        case "channel":
            return 1, -1
        case "block":
            return weights.sizes("block_structure")
    return 1, weights.size("group_size")


def _whole_bytes(parts: Parts, weights: Settings, is_symmetric: bool) -> tuple[Tensor, Array | int]:
    return parts.tensor("", "s8", *F8, rank=2), 0 if is_symmetric else parts.tensor("_zero_point", "s8").unpack()


def _packed_floats(parts: Parts, weights: Settings, is_symmetric: bool) -> tuple[Tensor, Array | int]:
    return parts.tensor("_packed", "u8", rank=2).view("f4_e2m1"), 0


def _packed_integers(parts: Parts, weights: Settings, is_symmetric: bool) -> tuple[Tensor, Array | int]:
    """Packed values and zero points are stored with half their range added."""
    bits, words = weights.choice("num_bits", (4, 8)), parts.tensor("_packed", "s32", rank=2)
    rows, cols = parts.sizes("_shape")
    if rows != words.shape[0]:
        raise not_understood("weight_shape", [rows, cols])
    values, half = packed_along(words, bits, cols), 1 << (bits - 1)
    if is_symmetric:
        return values, half
    if (stored := parts.tensor("_zero_point", "s32", "s8")).dtype == "s8":
        return values, ascontiguous(stored, "s16") + half
    return values, ascontiguous(packed_down(parts.tensor("_zero_point", rank=2), bits, rows), "uint8")


# Each of compressed-tensors' formats, and the function that reads its values and zero points.
_FORMATS = {
    **dict.fromkeys(("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized"), _whole_bytes),
    **dict.fromkeys(("nvfp4-pack-quantized", "mxfp4-pack-quantized"), _packed_floats),
    "pack-quantized": _packed_integers,
}


def _group_for(parts: Parts, groups: list[Settings]) -> Settings:
    """A target is a module's own name, a regular expression or a class, and they count in that order."""
    module = parts.module
    kind = "Embedding" if parts.role == "embedding" else "Linear"
    tests: list[Callable[[str], object]] = [
        module.__eq__,
        lambda target: target.startswith("re:") and re.match(target[3:], module),
        kind.__eq__,
        lambda target: len(groups) == 1,
    ]
    try:
        return next(group for test in tests for group in groups if any(map(test, map(str, group.get("targets") or ()))))
    except (StopIteration, re.error, TypeError):
        raise not_understood("targets", [group.get("targets") for group in groups]) from None
