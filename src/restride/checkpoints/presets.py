"""compressed-tensors' presets that need no calibration, as rows of data, and the config that names one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from restride.errors import LayoutError
from restride.notation.diagnostics import suggestion
from restride.problem.schemes import parse_scheme


class Preset(NamedTuple):
    name: str
    format: str
    scheme: str  # `{T}` is the weight's own type
    group_shape: tuple[int, int]
    words: str | None = None  # the type into which values are packed, if they are
    activations: str | None = None  # the strategy by which a server quantises them as it runs
    experts_load: bool = True  # whether transformers reads a mixture's experts in it

    @property
    def takes_group_size(self) -> bool:
        return self.format == "pack-quantized"

    @property
    def has_zero_points(self) -> bool:
        return "zero_point" in self.scheme

    @property
    def needs_bf16(self) -> bool:
        """Whether transformers decodes it to bf16 whatever the model's type, so that the model must run in bf16."""
        return "scale={T}" not in self.scheme

    def in_groups_of(self, size: int | None) -> Preset:
        return self._replace(group_shape=(1, size)) if size and self.takes_group_size else self


_ROWS = (1, -1)
PRESETS = {
    preset.name: preset
    for preset in (
        Preset("FP8_DYNAMIC", "float-quantized", "fp8,scale={T}", _ROWS, activations="token"),
        Preset("FP8_BLOCK", "float-quantized", "fp8,scale={T}", (128, 128), activations="group", experts_load=False),
        Preset("W8A8", "int-quantized", "int8,scale={T}", _ROWS, activations="token", experts_load=False),
        Preset("W8A16", "pack-quantized", "int8,scale={T}", (1, 128), "s32"),
        Preset("W4A16", "pack-quantized", "int4,scale={T}", (1, 128), "s32"),
        Preset("W4A16_ASYM", "pack-quantized", "int4,zero_point=1,scale={T}", (1, 128), "s32", experts_load=False),
        Preset("NVFP4A16", "nvfp4-pack-quantized", "nvfp4", (1, 16), "u8", experts_load=False),
        Preset("MXFP4A16", "mxfp4-pack-quantized", "mxfp4,rule=even", (1, 32), "u8"),
        Preset("MXFP8A16", "mxfp8-quantized", "mxfp8,rule=rceil", (1, 32), experts_load=False),
    )
}
_CALIBRATED = {"FP8": "FP8_DYNAMIC or FP8_BLOCK", "NVFP4": "NVFP4A16"}  # and the nearest that are not


def preset_named(text: str) -> Preset:
    name = text.strip().upper().replace("-", "_")
    if name in _CALIBRATED:
        raise LayoutError(
            f"{name} has scales for the activations, which take calibration on sample data. The nearest that needs "
            f"none is {_CALIBRATED[name]}."
        )
    if name not in PRESETS:
        raise LayoutError(
            f"There is no preset {text!r} here.{suggestion(name, PRESETS)} There are {', '.join(PRESETS)}."
        )
    return PRESETS[name]


def config_of(targets: Mapping[Preset, Sequence[str]], ignored: Sequence[str]) -> dict[str, Any]:
    """Build the `quantization_config` of a model's `config.json`, with a group for each preset."""
    formats = {preset.format for preset in targets}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": list(ignored),
        "config_groups": {f"group_{k}": _group_of(*each) for k, each in enumerate(targets.items())},
    }


def _group_of(preset: Preset, targets: Sequence[str]) -> dict[str, Any]:
    scheme, (rows, cols) = parse_scheme(preset.scheme.format(T="f32")), preset.group_shape
    numbers = {"num_bits": scheme.values.bits, "type": "int" if scheme.values.is_integer else "float"}
    weights: dict[str, Any] = numbers | {"symmetric": not scheme.finds_zero_point, "dynamic": False}
    if rows > 1:
        weights |= {"strategy": "block", "block_structure": [rows, cols]}
    elif cols < 0:
        weights |= {"strategy": "channel"}
    else:
        weights |= {"strategy": "tensor_group" if scheme.has_global_scale else "group", "group_size": cols}
    if scheme.scale.bits == 8:
        weights["scale_dtype"] = "torch.uint8" if scheme.scale == "e8m0" else f"torch.{scheme.scale.long_name}"
    activations = preset.activations and numbers | {"strategy": preset.activations, "symmetric": True, "dynamic": True}
    if activations and preset.activations == "group":
        activations["group_size"] = cols
    return {"targets": list(targets), "format": preset.format, "weights": weights, "input_activations": activations}
