"""AWQ in the `gemm` order, as AutoAWQ, GPTQModel, AutoRound and Quark write it."""

from __future__ import annotations

from restride.checkpoints.conventions import gptq
from restride.checkpoints.parts import Convention, Parts, Settings, not_understood
from restride.checkpoints.weights import Weight, packed_interleaved
from restride.errors import LayoutError
from restride.ops.contiguous import ascontiguous

_KEYS = ("w_bit", "q_group_size", "zero_point", "version", "format", "checkpoint_format", "pack_method", "dynamic")
_FUSION_KEYS = ("do_fuse", "fuse_max_seq_len", "modules_to_fuse")
# In an MLP with no gate, AWQ divides the activation's output by `scales`. These are the modules that read that output.
_AFTER_ACTIVATION = ("dense_4h_to_h", "c_proj", "down_proj", "fc_out")
_ACTIVATION_SCALES = ("..act.scales", "..gelu_impl.scales")


def convention(config: Settings) -> Convention:
    _check(config)
    settings_of = gptq.dynamic_settings(config, _check)
    return Convention({".qweight": ".weight"}, lambda parts: describe(parts, settings_of(parts.module)))


def _check(config: Settings) -> None:
    config.allow_only(*_KEYS, *_FUSION_KEYS, *gptq.COMMON_KEYS)
    for key in ("version", "format", "checkpoint_format"):
        config.choice(key, ("gemm",), "gemm")
    config.choice("pack_method", ("reorder",), "reorder")
    if str(config.get("backend")).replace("_", "-") == "llm-awq":
        raise not_understood("backend", config.get("backend"))


def describe(parts: Parts, config: Settings) -> Weight:
    config.choice("bits" if config.get("bits") else "w_bit", (4,))
    group = config.size("group_size" if config.get("group_size") else "q_group_size")
    values = packed_interleaved(parts.tensor(".qweight", "s32", rank=2)).transpose()
    points = ascontiguous(packed_interleaved(parts.tensor(".qzeros", "s32", rank=2)).transpose(), "uint8")
    if not config.choice("zero_point", (True, False), True) and (points != 8).any():
        raise LayoutError('Its config says "zero_point": false, but its zero points are not all 8.')
    follows_activation = parts.module.rpartition(".")[2] in _AFTER_ACTIVATION
    divisors = [parts.tensor(each, rank=1) for each in _ACTIVATION_SCALES if follows_activation and each in parts]
    scale = parts.tensor(".scales", rank=2).transpose()
    return Weight(values, scale, (1, group), points, column_divisor=next(iter(divisors), None))
