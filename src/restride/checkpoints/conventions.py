"""How each kind of quantised checkpoint stores a weight.

A convention is given the model's quantisation config, and refuses one that it does not understand. It gives the ending
of the name by which a weight is found, and a function that describes that weight by views of its tensors.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from restride.arrays import Array
from restride.checkpoints.model import Model
from restride.checkpoints.modules import is_embedding
from restride.checkpoints.parts import Parts, Settings, not_understood
from restride.checkpoints.weights import Weight, packed_along, packed_down
from restride.ops.contiguous import ascontiguous
from restride.tensor import Tensor

_F8 = ("f8_e4m3", "f8_e5m2", "f8_e4m3fnuz", "f8_e5m2fnuz")
# Where older checkpoints keep their config, and the method that each file means.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
CONFIG_KEYS = ("quantization_config", "compression_config")


class Convention(NamedTuple):
    marks: Mapping[str, str]  # each ending of a tensor that shows a weight, and the ending of that weight's own name
    describe: Callable[[Parts], Weight]


def quantization_of(model: Model) -> dict[str, Any] | None:
    """From the model's config. A side file of the same method gives what that leaves out."""
    config = model.settings() or {}
    holders = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    found: Any = next((each[key] for each in holders for key in CONFIG_KEYS if each.get(key)), {})
    if not isinstance(found, dict):
        raise not_understood("quantization_config", found)
    for name, method in SIDE_FILES.items():
        if str(found.get("quant_method", method)).lower() == method and (side := model.settings(name)):
            found = {"quant_method": method} | side | found
    return found or None


def convention_for(config: Mapping[str, Any]) -> tuple[str, Convention]:
    method = Settings(config).choice("quant_method", tuple(_METHODS), "modelopt" if "quant_algo" in config else None)
    return method, _METHODS[method](Settings(config))


def _block_fp8(config: Settings) -> Convention:
    """DeepSeek's. Its scales multiply, whatever they are called. With no block size there is one for each weight."""
    block = config.sizes("weight_block_size") if config.get("weight_block_size") else (-1, -1)

    def describe(parts: Parts) -> Weight:
        values, scale = parts.tensor("", *_F8), parts.tensor("_scale_inv" if "_scale_inv" in parts else "_scale")
        is_exponents = scale.dtype == "u8" and config.get("scale_fmt") == "ue8m0"
        return Weight(values, scale.view("e8m0") if is_exponents else scale, (*[1] * (values.ndim - 2), *block))

    return Convention({"_scale_inv": "", ".weight_scale": ".weight"}, describe)


def _gpt_oss(config: Settings) -> Convention:
    def describe(parts: Parts) -> Weight:
        blocks, scales = parts.tensor("_blocks", "u8", rank=4), parts.tensor("_scales", "u8", "e8m0", rank=3)
        values = blocks.view("f4_e2m1").reshape(*blocks.shape[:2], 2 * blocks.shape[2] * blocks.shape[3])
        return Weight(values.transpose(0, 2, 1), scales.view("e8m0").transpose(0, 2, 1), (1, 32, 1))

    return Convention({"_blocks": ""}, describe)


def _modelopt(config: Settings) -> Convention:
    config = config.inner("quantization") if config.get("quantization") else config
    config.choice("quant_algo", ("nvfp4",))
    config.refuse("pre_quant_scale")
    groups = 1, config.choice("group_size", (16,), 16)

    def describe(parts: Parts) -> Weight:
        values, scale = parts.tensor("", "u8", rank=2).view("f4_e2m1"), parts.tensor("_scale", "f8_e4m3")
        return Weight(values, scale, groups, times=parts.number("_scale_2"))

    return Convention({".weight_scale": ".weight"}, describe)


def _gptq(config: Settings) -> Convention:
    """Its first format stores one less than each zero point, and so all ones for 0.

    With 4 bits, the word 0x...A3 of `qweight` holds 3 and 10 for an output's first two inputs. If its field of
    `qzeros` is 7, the zero point is 8, and they are -5 and 2 times the scale.
    """
    bits, group = config.choice("bits", (4, 8)), config.size("group_size")
    formats = {config.choice(key, ("gptq", "gptq_v2")) for key in ("checkpoint_format", "format") if config.get(key)}
    if len(formats) > 1:
        raise not_understood("format", sorted(formats))
    if any(not str(key).startswith("-:") for key in config.get("dynamic") or ()):  # "-:" only leaves modules out
        raise not_understood("dynamic", config.get("dynamic"))
    config.refuse("is_marlin_format", "rotation")
    shortfall, mask = 0 if "gptq_v2" in formats else 1, (1 << bits) - 1

    def describe(parts: Parts) -> Weight:
        values = packed_down(parts.tensor(".qweight", "s32", rank=2), bits).transpose()
        stored = packed_along(parts.tensor(".qzeros", "s32", rank=2), bits, values.shape[0]).transpose()
        points = (ascontiguous(stored, "s16") + shortfall) & mask
        has_groups = ".g_idx" in parts or config.get("desc_act")
        group_of = parts.tensor(".g_idx", "s32", "s64").unpack() if has_groups else None
        return Weight(values, parts.tensor(".scales", rank=2).transpose(), (1, group), points, group_of=group_of)

    return Convention({".qweight": ".weight"}, describe)


def _awq(config: Settings) -> Convention:
    config.choice("w_bit" if config.get("w_bit") else "bits", (4,))
    for key in ("version", "format"):
        config.choice(key, ("gemm",), "gemm")
    config.choice("zero_point", (True,), True)
    if str(config.get("backend")).replace("_", "-") == "llm-awq":
        raise not_understood("backend", config.get("backend"))
    group = config.size("q_group_size" if config.get("q_group_size") else "group_size")

    def by_output(words: Tensor) -> Tensor:
        """A word holds the outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
        rows, count = words.shape
        return words.view("u4").reshape(rows, count, 2, 4).transpose(1, 3, 2, 0).reshape(8 * count, rows)

    def describe(parts: Parts) -> Weight:
        values, points = (by_output(parts.tensor(name, "s32", rank=2)) for name in (".qweight", ".qzeros"))
        return Weight(values, parts.tensor(".scales", rank=2).transpose(), (1, group), ascontiguous(points, "uint8"))

    return Convention({".qweight": ".weight"}, describe)


def _compressed_tensors(config: Settings) -> Convention:
    config.refuse("sparsity_config", "transform_config")
    groups = [each for each in config.inner("config_groups").values() if each.get("weights")]

    def describe(parts: Parts) -> Weight:
        group = _group_for(parts.name.removesuffix(".weight"), groups)
        format = (group if group.get("format") else config).choice("format", tuple(_FORMATS))
        weights, scale = group.inner("weights"), parts.tensor("_scale")
        if is_symmetric := weights.choice("symmetric", (True, False), True):
            parts.pass_over("_zero_point")
        values, points = _FORMATS[format](parts, weights, is_symmetric)
        scale = scale.view("e8m0") if format.startswith("mx") and scale.dtype == "u8" else scale
        over = parts.number("_global_scale") if format.startswith("nvfp4") else None
        group_of = parts.tensor("_g_idx", "s32", "s64").unpack() if "_g_idx" in parts else None
        is_unset = group_of is None or (group_of == -1).all()
        return Weight(values, scale, _group_shape(weights), points, over=over, group_of=None if is_unset else group_of)

    return Convention({".weight_scale": ".weight"}, describe)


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
    return parts.tensor("", "s8", *_F8, rank=2), 0 if is_symmetric else parts.tensor("_zero_point", "s8").unpack()


def _packed_floats(parts: Parts, weights: Settings, is_symmetric: bool) -> tuple[Tensor, Array | int]:
    return parts.tensor("_packed", "u8", rank=2).view("f4_e2m1"), 0


def _packed_integers(parts: Parts, weights: Settings, is_symmetric: bool) -> tuple[Tensor, Array | int]:
    """All that is packed has half its range added."""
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


# Each of compressed-tensors' formats, and what gives its values and zero points.
_FORMATS = {
    **dict.fromkeys(("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized"), _whole_bytes),
    **dict.fromkeys(("nvfp4-pack-quantized", "mxfp4-pack-quantized"), _packed_floats),
    "pack-quantized": _packed_integers,
}


def _group_for(module: str, groups: list[Settings]) -> Settings:
    """A target is a module's own name, a regular expression or a class, and they count in that order."""
    kind = "Embedding" if is_embedding(module) else "Linear"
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


_METHODS = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _block_fp8,
    "mxfp4": _gpt_oss,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
}
