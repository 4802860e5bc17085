"""AMD's Quark. Integer weights that are quantised in groups are stored as [in, out], and all others as [out, in]."""

from __future__ import annotations

from fnmatch import fnmatchcase

from restride.checkpoints.conventions.base import (
    FP8_TYPES,
    INPUT_SCALES,
    KV_SCALES,
    OUTPUT_SCALES,
    Convention,
    WeightTensors,
)
from restride.checkpoints.conventions.config import QuantConfig, unsupported_setting
from restride.checkpoints.packed_views import view_interleaved_columns, view_packed_columns
from restride.checkpoints.weights import Weight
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
# These algorithms change only the stored weights. That includes a rotation, unless it is applied at run time.
_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "autoround", "smooth", "autosmoothquant", "rotation")
_INTEGERS = {"int4": "s4", "uint4": "u4", "int8": "s8", "uint8": "u8"}


def convention(config: QuantConfig) -> Convention:
    config.allow_only(*_KEYS)
    export = config.section("export")
    export.allow_only(*_EXPORT_KEYS)
    export.choice("weight_format", ("real_quantized",), default="real_quantized")
    is_interleaved = export.choice("pack_method", ("reorder", "order"), default="reorder") == "reorder"
    for algorithm in config.section_list("algo_config"):
        algorithm.choice("name", _ALGORITHMS)
        algorithm.refuse("online_r1_rotation", "r3", "r4")
    configs_by_name = config.optional_section("layer_quant_config")
    configs_by_type = config.optional_section("layer_type_quant_config")
    kv_cache_configs = config.optional_section("kv_cache_quant_config")
    default = (
        configs_by_type.section("Linear") if configs_by_type.get("Linear") else config.section("global_quant_config")
    )

    def describe(tensors: WeightTensors) -> Weight:
        glob = next((glob for glob in configs_by_name if fnmatchcase(tensors.module, glob)), None)
        layer = default if glob is None else configs_by_name.section(glob)
        layer.allow_only(*_LAYER_KEYS)
        match layer.section_list("weight"):
            case [only]:
                return _describe_weight(tensors, only, is_interleaved=is_interleaved)
            case [first, second] if second.get("is_scale_quant") and second.get("qscheme") == "per_tensor":
                weight = _describe_weight(tensors, first, is_interleaved=is_interleaved)
                return weight._replace(global_scale=tensors.scalar("_scale_2"))
        raise unsupported_setting("weight", layer.get("weight"))

    layers = [default, *configs_by_name.all_sections(), *kv_cache_configs.all_sections()]
    activation_scales: tuple[str, ...] = ()
    if any(layer.get("input_tensors") for layer in layers):
        activation_scales += (*INPUT_SCALES, "*.input_scale_2")
    if any(layer.get("output_tensors") for layer in layers):
        activation_scales += (*OUTPUT_SCALES, *KV_SCALES)
    if config.get("softmax_quant_spec"):
        activation_scales += ("*.prob_output_scale",)
    return Convention({".weight_scale": ".weight"}, describe, activation_scales)


def _describe_weight(tensors: WeightTensors, spec: QuantConfig, *, is_interleaved: bool) -> Weight:
    dtype = spec.choice("dtype", ("fp8_e4m3", "fp8_e5m2", "fp4", *_INTEGERS))
    spec.allow_only(*_WEIGHT_KEYS)
    spec.choice("zero_point_type", ("int32",), default="int32")
    group_shape = _group_shape(spec)
    scale = tensors.tensor("_scale")
    if spec.choice("scale_format", ("float32", "e4m3", "e8m0"), default="float32") == "e8m0":
        scale = tensors.tensor("_scale", "u8", "e8m0").view("e8m0")
    if dtype == "fp4":
        return Weight(tensors.tensor("", "u8", rank=2).view("f4_e2m1"), scale, group_shape)
    if dtype not in _INTEGERS:
        return Weight(tensors.tensor("", *FP8_TYPES, rank=2), scale, group_shape)
    is_transposed = spec.get("qscheme") == "per_group"

    def read_integers(suffix: str) -> Tensor:
        is_packed = dtype.endswith("4")
        stored = tensors.tensor(suffix, "s32" if is_packed else _INTEGERS[dtype])
        stored = stored if stored.ndim == 2 else stored.reshape(1, -1)
        if is_packed:
            fields = view_interleaved_columns(stored) if is_interleaved else view_packed_columns(stored, 4)
            stored = fields.view(_INTEGERS[dtype])
        return stored.transpose() if is_transposed else stored

    has_zero_points = "_zero_point" in tensors or spec.get("symmetric") is False
    zero_points = ascontiguous(read_integers("_zero_point"), "s16").squeeze() if has_zero_points else 0
    return Weight(read_integers(""), scale.transpose() if is_transposed else scale, group_shape, zero_points)


def _group_shape(spec: QuantConfig) -> tuple[int, int]:
    match spec.choice("qscheme", ("per_tensor", "per_channel", "per_group", "per_block")):
        case "per_tensor":
            return -1, -1
        case "per_channel":
            spec.choice("ch_axis", (0, -2))
            return 1, -1
        case "per_block":
            return spec.matrix_shape("block_size")
    spec.choice("ch_axis", (1, -1))
    return 1, spec.group_size()
