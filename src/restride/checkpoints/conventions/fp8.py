"""The `fp8` method, which DeepSeek, transformers, AutoFP8 and GPTQModel all write.

The scales multiply, even where they are called `weight_scale_inv`. Only GPTQModel's divide, and its config says so.
DeepSeek V4 calls them `scale`, and stores its experts in MXFP4, two values to a byte.
"""

from __future__ import annotations

from restride.checkpoints.conventions import gptq
from restride.checkpoints.conventions.base import FP8_TYPES, INPUT_SCALES, KV_SCALES, Convention, WeightTensors
from restride.checkpoints.conventions.config import QuantConfig
from restride.checkpoints.weight_variants import DividedWeight
from restride.checkpoints.weights import Decodable, Weight

_SCALE_SUFFIXES = ("_scale_inv", "_scale", ".qscale_weight", ".scale")
_KEYS = (
    *("weight_block_size", "fmt", "scale_fmt", "expert_dtype", "store_dtype", "weight_per_tensor"),
    *("activation_scheme", "act_per_tensor", "kv_cache_scheme", "dequantize", "is_checkpoint_fp8_serialized"),
    *("modules_to_convert", "modules_to_not_convert", "ignored_layers", "export"),
)
_GPTQMODEL_KEYS = ("weight_scale_method", "weight_scale_semantics", "format", "checkpoint_format", "dynamic")


def convention(config: QuantConfig) -> Convention:
    _check_config(config)
    config_for_module = gptq.per_module_config(config, _check_config)

    def describe(tensors: WeightTensors) -> Decodable:
        module_config = config_for_module(tensors.module)
        dtypes = [*FP8_TYPES, "f4_e2m1", "s8"]
        if module_config.get("store_dtype"):
            dtypes.append("u8")
        values = tensors.tensor("", *dtypes)
        scale = tensors.tensor(next(suffix for suffix in _SCALE_SUFFIXES if suffix in tensors))
        scale = scale.view("e8m0") if scale.dtype == "u8" else scale
        expert_dims = (1,) * (values.ndim - 2)
        if values.dtype not in FP8_TYPES:
            return Weight(values.view("f4_e2m1"), scale, (*expert_dims, 1, 32))
        weight = Weight(values, scale, (*expert_dims, *_block_shape(module_config)))
        return DividedWeight(weight, scale_divides=True) if module_config.get("weight_scale_semantics") else weight

    def is_quantized(tensors: WeightTensors) -> bool:
        # The suffix ".scale" alone proves nothing, because norms and routers also have parameters of that name.
        has_weight_scale = any(suffix in tensors for suffix in _SCALE_SUFFIXES if suffix != ".scale")
        return has_weight_scale or tensors.has_dtype("", *FP8_TYPES, "f4_e2m1", "s8")

    activation_scales: tuple[str, ...] = ()
    if config.choice("activation_scheme", ("dynamic", "static"), default="dynamic") == "static":
        activation_scales += (*INPUT_SCALES, "*.act_scale", "*.qscale_act", "*[._]activation_scale")
    if config.get("kv_cache_scheme"):
        activation_scales += (*KV_SCALES, "*.[qkv]_proj.output_scale")
    marker_suffixes = {"_scale_inv": "", ".weight_scale": ".weight", ".qscale_weight": ".weight", ".scale": ".weight"}
    return Convention(marker_suffixes, describe, activation_scales, is_quantized)


def _check_config(config: QuantConfig) -> None:
    config.allow_only(*_KEYS, *_GPTQMODEL_KEYS, *gptq.COMMON_KEYS)
    config.choice("scale_fmt", ("float", "ue8m0"), default="float")
    config.choice("expert_dtype", ("fp8", "fp4"), default="fp8")
    config.choice("store_dtype", ("fp8", "mxfp4"), default="fp8")
    config.choice("weight_scale_semantics", ("inverse",), default="inverse")
    if config.get("export"):
        config.section("export").choice("weight_format", ("real_quantized",), default="real_quantized")


def _block_shape(config: QuantConfig) -> tuple[int, int]:
    """Return the shape of the block that shares a scale."""
    if config.get("weight_block_size"):
        return config.matrix_shape("weight_block_size")
    return (1, -1) if config.choice("weight_scale_method", ("tensor", "row"), default="tensor") == "row" else (-1, -1)
