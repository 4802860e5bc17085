"""The `fp8` method, which DeepSeek, transformers, AutoFP8 and GPTQModel all write.

The scales multiply, even where they are called `weight_scale_inv`. Only GPTQModel's divide, and its config says so.
DeepSeek V4 calls them `scale`, and stores its experts in MXFP4, two values to a byte.
"""

from __future__ import annotations

from restride.checkpoints.conventions import gptq
from restride.checkpoints.parts import F8, INPUT_SCALES, KV_SCALES, Convention, Parts, Settings
from restride.checkpoints.weights import Weight

_SCALES = ("_scale_inv", "_scale", ".qscale_weight", ".scale")
_KEYS = (
    *("weight_block_size", "fmt", "scale_fmt", "expert_dtype", "store_dtype", "weight_per_tensor"),
    *("activation_scheme", "act_per_tensor", "kv_cache_scheme", "dequantize", "is_checkpoint_fp8_serialized"),
    *("modules_to_convert", "modules_to_not_convert", "ignored_layers", "export"),
)
_KEYS_OF_GPTQMODEL = ("weight_scale_method", "weight_scale_semantics", "format", "checkpoint_format", "dynamic")


def convention(config: Settings) -> Convention:
    _check(config)
    settings_of = gptq.dynamic_settings(config, _check)

    def describe(parts: Parts) -> Weight:
        own = settings_of(parts.module)
        values = parts.tensor("", *F8, "f4_e2m1", "s8", *["u8"] * bool(own.get("store_dtype")))
        scale = parts.tensor(next(ending for ending in _SCALES if ending in parts))
        scale = scale.view("e8m0") if scale.dtype == "u8" else scale
        stacked = (1,) * (values.ndim - 2)
        if values.dtype not in F8:
            return Weight(values.view("f4_e2m1"), scale, (*stacked, 1, 32))
        divides = bool(own.get("weight_scale_semantics"))
        return Weight(values, scale, (*stacked, *_block(own)), scale_divides=divides)

    def selects(parts: Parts) -> bool:
        """Norms and routers also have parameters that are called `scale`."""
        return any(ending in parts for ending in _SCALES[:-1]) or parts.holds("", *F8, "f4_e2m1", "s8")

    dropped: tuple[str, ...] = ()
    if config.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static":
        dropped += (*INPUT_SCALES, "*.act_scale", "*.qscale_act", "*[._]activation_scale")
    if config.get("kv_cache_scheme"):
        dropped += (*KV_SCALES, "*.[qkv]_proj.output_scale")
    marks = {"_scale_inv": "", ".weight_scale": ".weight", ".qscale_weight": ".weight", ".scale": ".weight"}
    return Convention(marks, describe, dropped, selects)


def _check(config: Settings) -> None:
    config.allow_only(*_KEYS, *_KEYS_OF_GPTQMODEL, *gptq.COMMON_KEYS)
    config.choice("scale_fmt", ("float", "ue8m0"), "float")
    config.choice("expert_dtype", ("fp8", "fp4"), "fp8")
    config.choice("store_dtype", ("fp8", "mxfp4"), "fp8")
    config.choice("weight_scale_semantics", ("inverse",), "inverse")
    if config.get("export"):
        config.inner("export").choice("weight_format", ("real_quantized",), "real_quantized")


def _block(config: Settings) -> tuple[int, int]:
    """Return the shape of the block that shares a scale."""
    if config.get("weight_block_size"):
        return config.sizes("weight_block_size")
    return (1, -1) if config.choice("weight_scale_method", ("tensor", "row"), "tensor") == "row" else (-1, -1)
