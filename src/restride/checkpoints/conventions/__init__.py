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
from restride.checkpoints.model import Model
from restride.checkpoints.parts import Convention, Settings, not_understood

# The files in which some quantisers keep their config, and the method that each file implies.
SIDE_FILES = {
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


def quantization_of(model: Model) -> dict[str, Any] | None:
    """Return the model's quantisation config. A side file of the same method supplies the keys that it lacks."""
    config = model.settings() or {}
    if isinstance(of_mlx := config.get(MLX_KEY), dict) and of_mlx.keys() >= {"bits", "group_size"}:
        return of_mlx | {"quant_method": "mlx"}
    holders = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    found: Any = next((each[key] for each in holders for key in CONFIG_KEYS if each.get(key)), {})
    if not isinstance(found, dict):
        raise not_understood("quantization_config", found)
    for name, method in SIDE_FILES.items():
        if str(found.get("quant_method", method)).lower() == method and (side := model.settings(name)):
            found = {"quant_method": method} | side | found
    return found or None


def convention_for(config: Mapping[str, Any]) -> tuple[str, Convention]:
    """Return the name of the config's method, and its convention."""
    implied = "modelopt" if "quant_algo" in config else "bitsandbytes" if "load_in_8bit" in config else None
    method = Settings(config).choice("quant_method", tuple(_METHODS), implied)
    return method, _METHODS[method](Settings(config).without("quant_method"))
