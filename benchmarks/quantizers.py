"""Each scheme as the peer that it matches does it, on a torch matrix. The slow tests compare bits with these too.

A peer quantises to a dict of its own tensors, which are named as the parts of a `Quantized` are, and back.
"""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle import forward
from compressed_tensors.quantization.utils import calculate_qparams
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
from torchao.prototype.mx_formats.utils import from_blocked, to_blocked

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


class Peer(NamedTuple):
    name: str
    quantize: Callable
    dequantize: Callable  # takes the parts and a type


def peer_for(scheme, groups=None, *, swizzled=False):
    name, *words = scheme.split(",")
    options = dict(word.split("=") for word in words)
    if name.startswith("gguf:"):
        return _gguf(gguf.GGMLQuantizationType[name.removeprefix("gguf:")])
    if name.startswith("mx"):
        return _microscaled(name, options.get("rule", "floor"), swizzled)
    return _nvfp4(swizzled) if name == "nvfp4" else _affine(name, options, groups)


def _gguf(kind):
    return Peer(
        "gguf",
        lambda x: {"data": torch.from_numpy(gguf.quantize(x.float().numpy(), kind))},
        lambda parts, dtype: torch.from_numpy(gguf.dequantize(parts["data"].numpy(), kind)).to(dtype),
    )


def _microscaled(name, rule, swizzled):
    element = {"mxfp8": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2, "mxfp4": torch.float4_e2m1fn_x2}[name]
    mode = mx_tensor.ScaleCalculationMode(rule)

    def quantize(x):
        scale, values = mx_tensor.to_mx(x.contiguous(), element, 32, mode)
        return {"values": values, "scale": to_blocked(scale) if swizzled else scale}

    def dequantize(parts, dtype):
        (rows, cols), scale = parts["values"].shape, parts["scale"]
        scale = from_blocked(scale, rows, cols // (16 if name == "mxfp4" else 32)) if swizzled else scale
        return mx_tensor.to_dtype(parts["values"], scale, element, 32, dtype)

    return Peer("torchao", quantize, dequantize)


def _nvfp4(swizzled):
    def quantize(x):
        overall = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
        q = nvfp4_tensor.NVFP4Tensor.to_nvfp4(x.contiguous(), per_tensor_scale=overall, is_swizzled_scales=swizzled)
        return {"values": q.qdata, "scale": q.scale, "global_scale": overall}

    def dequantize(parts, dtype):
        values, scale, overall = parts.values()
        return nvfp4_tensor.NVFP4Tensor(values, scale, 16, dtype, overall, None, swizzled).dequantize(dtype)

    return Peer("torchao", quantize, dequantize)


def _affine(name, options, groups):
    """Its integers take a byte each, which spares it the packing. The groups divide the matrix."""
    rows, cols = groups
    by = {"strategy": "group", "group_size": cols} if rows == 1 else {"strategy": "block", "block_structure": groups}
    by = {(-1, -1): {"strategy": "tensor"}, (1, -1): {"strategy": "channel"}}.get(groups, by)
    arguments = QuantizationArgs(
        num_bits=int(name[-1]), type="float" if name == "fp8" else "int", symmetric="zero_point" not in options,
        scale_dtype=TYPES[options.get("scale", "f32")], **by,
    )  # fmt: skip

    def quantize(x):
        cut = [n for size, group in zip(x.shape, groups, strict=True) for n in (-1, size if group < 0 else group)]
        cut[0] = x.shape[0] // cut[1]
        low, high = (extreme(x.reshape(cut), (1, 3)).float() for extreme in (torch.amin, torch.amax))
        scale, zero_point = calculate_qparams(low, high, arguments)
        parts = {"scale": scale} | ({} if arguments.symmetric else {"zero_point": zero_point})
        values = forward.quantize(x, scale, parts.get("zero_point"), arguments, arguments.pytorch_dtype())
        return {"values": values, **parts}

    def dequantize(parts, dtype):
        return forward.dequantize(*parts.values(), args=arguments).to(dtype)

    return Peer("compressed-tensors", quantize, dequantize)
