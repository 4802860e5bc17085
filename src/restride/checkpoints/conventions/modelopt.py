"""NVIDIA's ModelOpt. Llama 4's and gpt-oss's experts stay in their stacks, which are [experts, in, out]."""

from __future__ import annotations

from collections.abc import Callable

from restride.checkpoints.conventions.base import INPUT_SCALES, KV_SCALES, Convention, WeightTensors
from restride.checkpoints.conventions.config import QuantConfig
from restride.checkpoints.packed_views import view_packed_rows
from restride.checkpoints.weights import Weight
from restride.errors import LayoutError

_LAYER_KEYS = ("quant_algo", "group_size", "has_zero_point", "pre_quant_scale")
_KV_KEYS = ("kv_cache_quant_algo", "kv_cache_scheme", "kv_cache_quantized_layers")
_KEYS = (
    *("quantization", "quantized_layers", "config_groups", "exclude_modules", "ignore", "producer", "quant_library"),
    *("kv_cache_schema_version", "kv_cache_deployment_supported", *_KV_KEYS, *_LAYER_KEYS),
)
_MIXED = "mixed_precision"


def convention(config: QuantConfig) -> Convention:
    config = config.updated(config.section("quantization")) if config.get("quantization") else config
    is_mixed = config.choice("quant_algo", (*_ALGORITHMS, _MIXED)) == _MIXED
    config.refuse("has_zero_point", "pre_quant_scale")
    config.allow_only(*_KEYS)

    def describe(tensors: WeightTensors) -> Weight:
        module_config = _layer_config(tensors.module, config.section("quantized_layers")) if is_mixed else config
        return _ALGORITHMS[module_config.choice("quant_algo", tuple(_ALGORITHMS))](tensors, module_config)

    activation_scales: tuple[str, ...] = (*INPUT_SCALES, "*_proj_input_scale", "*_quantizer._amax")
    if any(map(config.get, _KV_KEYS)):
        activation_scales += (*KV_SCALES, "*.k_proj.k_bias", "*.v_proj.v_bias", "*.[kv]_proj.output_scale")
    return Convention({".weight_scale": ".weight", "_weight_scale": ""}, describe, activation_scales)


def _layer_config(module: str, layers: QuantConfig) -> QuantConfig:
    """Return the config of a module or of its nearest ancestor, trying both spellings of a language model's prefix."""
    spellings = (
        module,
        module.replace("language_model.model.", "model.language_model."),
        module.replace("model.language_model.", "language_model.model."),
    )
    for name in spellings:
        while name and not layers.get(name):
            name = name.rpartition(".")[0]
        if name:
            layer = layers.section(name)
            layer.refuse("has_zero_point", "pre_quant_scale")
            layer.allow_only(*_LAYER_KEYS)
            return layer
    raise LayoutError("The config's quantized_layers does not list it. Add its module there, with its quant_algo.")


def _per_tensor(tensors: WeightTensors, config: QuantConfig) -> Weight:
    values = tensors.tensor("", "f8_e4m3")
    scale = tensors.tensor(".weight_scale" if tensors.is_module_weight else "_weight_scale")
    return Weight(values, scale, (-1,) * values.ndim)


def _per_channel(tensors: WeightTensors, config: QuantConfig) -> Weight:
    return Weight(tensors.tensor("", "f8_e4m3", "s8", rank=2), tensors.tensor("_scale"), (1, -1))


def _per_block(tensors: WeightTensors, config: QuantConfig) -> Weight:
    size = config.group_size() if config.get("group_size") else 128
    return Weight(tensors.tensor("", "f8_e4m3", rank=2), tensors.tensor("_scale"), (size, size))


def _mx(tensors: WeightTensors, config: QuantConfig) -> Weight:
    values = tensors.tensor("", "f8_e4m3", "u8", rank=2)
    values = values.view("f4_e2m1") if values.dtype == "u8" else values
    scale = tensors.tensor("_scale", "u8", "e8m0").view("e8m0")
    return Weight(values, scale, (1, config.choice("group_size", (32,), default=32)))


def _nvfp4(tensors: WeightTensors, config: QuantConfig) -> Weight:
    size = config.choice("group_size", (16, 32), default=16)
    if tensors.is_module_weight:
        values = tensors.tensor("", "u8", rank=2).view("f4_e2m1")
        return Weight(values, tensors.tensor("_scale", "f8_e4m3"), (1, size), global_scale=tensors.scalar("_scale_2"))
    stack = tensors.tensor("", "u8", rank=3)
    experts, pairs, outputs = stack.shape
    values = view_packed_rows(stack.reshape(experts * pairs, outputs), 4).reshape(experts, 2 * pairs, outputs)
    scale = tensors.tensor("_weight_scale", "f8_e4m3", rank=3)
    return Weight(values.view("f4_e2m1"), scale, (1, size, 1), global_scale=tensors.scalar("_weight_scale_2"))


_ALGORITHMS: dict[str, Callable[[WeightTensors, QuantConfig], Weight]] = {
    "fp8": _per_tensor,
    "fp8_pb_wo": _per_block,
    **dict.fromkeys(("fp8_per_channel_per_token", "w8a16"), _per_channel),
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8"), _nvfp4),
    **dict.fromkeys(("mxfp8", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"), _mx),
}
