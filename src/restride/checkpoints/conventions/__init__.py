"""How each family of quantised checkpoints stores a weight, with one module for each family.

A family's function takes the model's quantisation config and returns a `Convention`. It refuses any setting that it
does not know to be harmless, because one unread key, such as a scale that divides, changes every weight.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from restride.checkpoints.conventions import (
    autoround,
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gpt_oss,
    gptq,
    mlx,
    modelopt,
    quark,
)
from restride.checkpoints.conventions.base import Convention
from restride.checkpoints.conventions.config import QuantConfig, unsupported_setting
from restride.checkpoints.model import Model, find_in_config

# The sidecar files in which some quantisers keep their config, and the method that each file implies.
SIDECAR_CONFIGS = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
}
CONFIG_KEYS = ("quantization_config", "compression_config")
MLX_KEY = "quantization"

_METHODS = {
    "compressed-tensors": compressed_tensors.convention,
    "fp8": fp8.convention,
    "mxfp8": fp8.convention,
    "mxfp4": gpt_oss.convention,
    "modelopt": modelopt.convention,
    "quark": quark.convention,
    "gptq": gptq.convention,
    "awq": awq.convention,
    "auto-round": autoround.convention,
    "intel/auto-round": autoround.convention,
    "bitsandbytes": bitsandbytes.convention,
    "mlx": mlx.convention,
}


def quantization_config(model: Model) -> dict[str, Any] | None:
    """Return the model's quantisation config, or None. A sidecar file of the same method supplies any missing keys."""
    config = model.read_json() or {}
    mlx_config = config.get(MLX_KEY)
    if isinstance(mlx_config, dict) and mlx_config.keys() >= {"bits", "group_size"}:
        return mlx_config | {"quant_method": "mlx"}
    quantization = find_in_config(config, CONFIG_KEYS) or {}
    if not isinstance(quantization, dict):
        raise unsupported_setting("quantization_config", quantization)
    for name, method in SIDECAR_CONFIGS.items():
        is_same_method = str(quantization.get("quant_method", method)).lower() == method
        if is_same_method and (sidecar := model.read_json(name)):
            quantization = {"quant_method": method} | sidecar | quantization
    return quantization or None


def convention_for(config: Mapping[str, Any]) -> tuple[str, Convention]:
    """Return the name of the config's method, and its convention."""
    implied_method = None
    if "quant_algo" in config:
        implied_method = "modelopt"
    elif "load_in_8bit" in config:
        implied_method = "bitsandbytes"
    method = QuantConfig(config).choice("quant_method", tuple(_METHODS), default=implied_method)
    return method, _METHODS[method](QuantConfig(config).without("quant_method"))
