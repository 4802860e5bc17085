"""AMD's Quark. It stores integers that are quantised in groups transposed, as [in, out], and all else as [out, in]."""

from __future__ import annotations

from fnmatch import fnmatchcase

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
from restride.checkpoints.weights import Weight, packed_along, packed_interleaved
from restride.ops.contiguous import ascontiguous
from restride.tensor import Tensor

_KEYS = (
    *("global_quant_config", "layer_quant_config", "layer_type_quant_config", "export", "algo_config", "exclude"),
    *("kv_cache_quant_config", "kv_cache_post_rope", "softmax_quant_spec", "quant_mode", "version"),
)
_EXPORT_KEYS = ("weight_format", "pack_method", "weight_merge_groups", "kv_cache_group", "min_kv_scale")
_LAYER_KEYS = ("weight", "input_tensors", "output_tensors", "target_device")
_WEIGHT_KEYS = (
    *("dtype", "qscheme", "ch_axis", "group_size", "block_size", "scale_format", "is_scale_quant", "symmetric"),
    *("is_dynamic", "round_method", "scale_type", "zero_point_type", "scale_calculation_mode", "observer_cls"),
    *("enable_buffer_reuse", "max_input_numel"),
)
# These leave all their work in the weights, and so does a rotation that is not applied as the model runs.
_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "autoround", "smooth", "autosmoothquant", "rotation")
_INTEGERS = {"int4": "s4", "uint4": "u4", "int8": "s8", "uint8": "u8"}


def convention(config: Settings) -> Convention:
    config.allow_only(*_KEYS)
    export = config.inner("export")
    export.allow_only(*_EXPORT_KEYS)
    export.choice("weight_format", ("real_quantized",), "real_quantized")
    is_interleaved = export.choice("pack_method", ("reorder", "order"), "reorder") == "reorder"
    for algorithm in config.each("algo_config"):
        algorithm.choice("name", _ALGORITHMS)
        algorithm.refuse("online_r1_rotation", "r3", "r4")
    by_name, by_type, of_cache = (
        config.inner(key) if config.get(key) else Settings({})
        for key in ("layer_quant_config", "layer_type_quant_config", "kv_cache_quant_config")
    )
    default = by_type.inner("Linear") if by_type.get("Linear") else config.inner("global_quant_config")

    def describe(parts: Parts) -> Weight:
        layer = next((by_name.inner(glob) for glob in by_name if fnmatchcase(parts.module, glob)), default)
        layer.allow_only(*_LAYER_KEYS)
        match layer.each("weight"):
            case [only]:
                return _weight(parts, only, is_interleaved=is_interleaved)
            case [first, second] if second.get("is_scale_quant") and second.get("qscheme") == "per_tensor":
                return _weight(parts, first, is_interleaved=is_interleaved)._replace(times=parts.number("_scale_2"))
        raise not_understood("weight", layer.get("weight"))

    layers = [default, *by_name.values(), *of_cache.values()]
    dropped: tuple[str, ...] = ()
    if any(layer.get("input_tensors") for layer in layers):
        dropped += (*INPUT_SCALES, "*.input_scale_2")
    if any(layer.get("output_tensors") for layer in layers):
        dropped += (*OUTPUT_SCALES, *KV_SCALES)
    if config.get("softmax_quant_spec"):
        dropped += ("*.prob_output_scale",)
    return Convention({".weight_scale": ".weight"}, describe, dropped)


def _weight(parts: Parts, spec: Settings, *, is_interleaved: bool) -> Weight:
    dtype = spec.choice("dtype", ("fp8_e4m3", "fp8_e5m2", "fp4", *_INTEGERS))
    spec.allow_only(*_WEIGHT_KEYS)
    spec.choice("zero_point_type", ("int32",), "int32")
    groups = _group_shape(spec)
    scale = parts.tensor("_scale")
    if spec.choice("scale_format", ("float32", "e4m3", "e8m0"), "float32") == "e8m0":
        scale = parts.tensor("_scale", "u8", "e8m0").view("e8m0")
    if dtype == "fp4":
        return Weight(parts.tensor("", "u8", rank=2).view("f4_e2m1"), scale, groups)
    if dtype not in _INTEGERS:
        return Weight(parts.tensor("", *F8, rank=2), scale, groups)
    is_transposed = spec.get("qscheme") == "per_group"

    def integers(ending: str) -> Tensor:
        is_packed = dtype.endswith("4")
        stored = parts.tensor(ending, "s32" if is_packed else _INTEGERS[dtype])
        stored = stored if stored.ndim == 2 else stored.reshape(1, -1)
        if is_packed:
            stored = (packed_interleaved(stored) if is_interleaved else packed_along(stored, 4)).view(_INTEGERS[dtype])
        return stored.transpose() if is_transposed else stored

    has_points = "_zero_point" in parts or spec.get("symmetric") is False
    points = ascontiguous(integers("_zero_point"), "s16").squeeze() if has_points else 0
    return Weight(integers(""), scale.transpose() if is_transposed else scale, groups, points)


def _group_shape(spec: Settings) -> tuple[int, int]:
    match spec.choice("qscheme", ("per_tensor", "per_channel", "per_group", "per_block")):
        case "per_tensor":
            return -1, -1
        case "per_channel":
            spec.choice("ch_axis", (0, -2))
            return 1, -1
        case "per_block":
            return spec.sizes("block_size")
    spec.choice("ch_axis", (1, -1))
    return 1, spec.size("group_size")
