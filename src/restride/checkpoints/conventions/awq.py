"""AWQ in the `gemm` order, as AutoAWQ, GPTQModel, AutoRound and Quark write it."""

from __future__ import annotations

from restride.checkpoints.conventions import gptq
from restride.checkpoints.conventions.base import Convention, WeightTensors
from restride.checkpoints.conventions.config import QuantConfig, unsupported_setting
from restride.checkpoints.packed_views import view_interleaved_columns
from restride.checkpoints.weight_variants import DividedWeight
from restride.checkpoints.weights import Decodable, Weight
from restride.errors import LayoutError
from restride.ops.contiguous import ascontiguous

_KEYS = ("w_bit", "q_group_size", "zero_point", "version", "format", "checkpoint_format", "pack_method", "dynamic")
_FUSION_KEYS = ("do_fuse", "fuse_max_seq_len", "modules_to_fuse")
# In an MLP with no gate, AWQ divides the activation's output by `scales`. These are the modules that read that output.
_AFTER_ACTIVATION = ("dense_4h_to_h", "c_proj", "down_proj", "fc_out")
_ACTIVATION_SCALES = ("..act.scales", "..gelu_impl.scales")


def convention(config: QuantConfig) -> Convention:
    _check_config(config)
    config_for_module = gptq.per_module_config(config, _check_config)
    return Convention({".qweight": ".weight"}, lambda tensors: describe(tensors, config_for_module(tensors.module)))


def _check_config(config: QuantConfig) -> None:
    config.allow_only(*_KEYS, *_FUSION_KEYS, *gptq.COMMON_KEYS)
    for key in ("version", "format", "checkpoint_format"):
        config.choice(key, ("gemm",), default="gemm")
    config.choice("pack_method", ("reorder",), default="reorder")
    if str(config.get("backend")).replace("_", "-") == "llm-awq":
        raise unsupported_setting("backend", config.get("backend"))


def describe(tensors: WeightTensors, config: QuantConfig) -> Decodable:
    config.choice("bits" if config.get("bits") else "w_bit", (4,))
    group_size = config.group_size("group_size" if config.get("group_size") else "q_group_size")
    values = view_interleaved_columns(tensors.tensor(".qweight", "s32", rank=2)).transpose()
    zero_points = ascontiguous(view_interleaved_columns(tensors.tensor(".qzeros", "s32", rank=2)).transpose(), "uint8")
    if not config.choice("zero_point", (True, False), default=True) and (zero_points != 8).any():
        raise LayoutError('Its config says "zero_point": false, but its zero points are not all 8.')
    follows_activation = tensors.module.rpartition(".")[2] in _AFTER_ACTIVATION
    divisors = [
        tensors.tensor(suffix, rank=1) for suffix in _ACTIVATION_SCALES if follows_activation and suffix in tensors
    ]
    scale = tensors.tensor(".scales", rank=2).transpose()
    weight = Weight(values, scale, (1, group_size), zero_points)
    return DividedWeight(weight, column_divisor=divisors[0]) if divisors else weight
