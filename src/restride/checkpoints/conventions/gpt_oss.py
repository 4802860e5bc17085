"""gpt-oss's MXFP4 experts. A stack is stored as [experts, out, in], and transformers has it as [experts, in, out]."""

from __future__ import annotations

from restride.checkpoints.conventions.base import Convention, WeightTensors
from restride.checkpoints.conventions.config import QuantConfig
from restride.checkpoints.weights import Weight


def convention(config: QuantConfig) -> Convention:
    config.allow_only("modules_to_not_convert", "dequantize")
    return Convention({"_blocks": ""}, _describe, is_quantized=lambda tensors: tensors.has_dtype("_blocks", "u8"))


def _describe(tensors: WeightTensors) -> Weight:
    blocks = tensors.tensor("_blocks", "u8", rank=4)
    scales = tensors.tensor("_scales", "u8", "e8m0", rank=3).view("e8m0")
    experts, rows, groups, nbytes = blocks.shape
    values = blocks.view("f4_e2m1").reshape(experts, rows, 2 * groups * nbytes)
    return Weight(values.transpose(0, 2, 1), scales.transpose(0, 2, 1), (1, 32, 1))
