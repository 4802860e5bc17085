"""Every bit, beside the library that each scheme is to match. A missing library is a failure."""

import importlib

import numpy as np
import pytest
import torch

import restride as rs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

RULES = ("floor", "ceil", "rceil", "even")


@pytest.fixture
def peer_for():
    return importlib.import_module("quantizers").peer_for


def weights(dtype):
    """Rows of many sizes, some of zeros and some full of ties."""
    draw = np.random.default_rng(0)
    x = np.where(draw.random((256, 1)) < 0.3, draw.integers(-30, 31, (256, 512)) / 4, draw.normal(size=(256, 512)))
    return torch.tensor(x * 2.0 ** draw.integers(-9, 9, (256, 1)) * (draw.random((256, 1)) < 0.95)).to(dtype)


def raw(x):
    return x.contiguous().reshape(-1).view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize(
    "scheme", ["nvfp4", *[f"{name},rule={rule}" for name in ("mxfp8", "mxfp8_e5m2", "mxfp4") for rule in RULES]]
)
def test_torchao(peer_for, scheme, swizzled, dtype):
    x, peer = weights(dtype), peer_for(scheme, swizzled=swizzled)
    q, theirs = rs.quantize(x, scheme, scale_to="nvidia:sf128x4" if swizzled else None), peer.quantize(x)
    assert [name for name, part in theirs.items() if not torch.equal(raw(getattr(q, name).data), raw(part))] == []
    assert torch.equal(rs.dequantize(q), peer.dequantize(theirs, torch.float32))


@pytest.mark.parametrize("groups", [(-1, -1), (1, -1), (1, 128), (128, 128)])
@pytest.mark.parametrize("scale", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("name", ["fp8", "int8", "int4", "int8,zero_point=1", "int4,zero_point=1"])
def test_compressed_tensors(peer_for, name, scale, groups):
    """It adds the zero point before it rounds, so on a tie, or what that addition makes one, it may be off by 1."""
    x, peer = weights(torch.float32), peer_for(scheme := f"{name},scale={scale}", groups)
    q, theirs = rs.quantize(x, scheme, group_shape=groups), peer.quantize(x)
    ours = {part: rs.ascontiguous(getattr(q, part), "f32") for part in theirs}
    differs = ours.pop("values") - theirs["values"].float()
    assert [part for part, each in ours.items() if not torch.equal(each, theirs[part].float())] == []
    if "zero_point" in name:
        scales = ours["scale"].repeat_interleave(q.group_shape[0], 0).repeat_interleave(q.group_shape[1], 1)
        differs[((x / scales % 1 - 0.5).abs() < 2e-5) & (differs.abs() == 1)] = 0
    else:
        assert torch.equal(rs.dequantize(q), peer.dequantize(theirs, torch.float32))
    assert not differs.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scheme", ["gguf:Q8_0", "gguf:Q4_0"])
def test_gguf(peer_for, scheme, dtype):
    x, peer = weights(dtype), peer_for(scheme)
    q, theirs = rs.quantize(x, scheme), peer.quantize(x)
    assert torch.equal(q.data, theirs["data"])
    assert torch.equal(raw(rs.dequantize(q)), raw(peer.dequantize(theirs, torch.float32)))
