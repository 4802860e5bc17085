"""`restride dequantize`. The conventions are written out here in NumPy, element by element."""

import json
import os
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import restride as rs

from support import models
from support.models import write_gguf

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
CONFIG = {"model_type": "llama", "vocab_size": 50, "torch_dtype": "float16"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refusal(cli):
    def run(arguments):
        before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
        code, out, errors = cli(*arguments.split())
        assert (code, out) == (2, "")
        assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before
        return errors

    return run


def words(codes, bits, axis, width=32):
    codes = np.moveaxis(codes, axis, -1).astype(np.int64)
    shifted = codes.reshape(*codes.shape[:-1], -1, width // bits) << np.arange(0, width, bits)
    return np.moveaxis(shifted.sum(-1), -1, axis).astype(np.int32 if width == 32 else np.uint8)


def spread(scale, groups, shape):
    for axis, group in enumerate(groups):
        scale = np.repeat(scale, group, axis)
    return scale[tuple(map(slice, shape))]


def block_fp8(rng):
    values = rng.normal(size=(150, 200)).astype(ml_dtypes.float8_e4m3fn)
    scale = rng.random((2, 2), np.float32)
    tensors = {
        "a.weight": torch.from_numpy(values.view(np.uint8)).view(torch.float8_e4m3fn),
        "a.weight_scale_inv": scale,
    }
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return tensors, config, {"a.weight": values.astype(np.float32) * spread(scale, (128, 128), values.shape)}


def gpt_oss(rng):
    codes, scales = rng.integers(0, 16, (3, 10, 64)), rng.integers(120, 130, (3, 10, 2), np.uint8)
    tensors = {"e.down_proj_blocks": words(codes, 4, 2, 8).reshape(3, 10, 2, 16), "e.down_proj_scales": scales}
    want = E2M1[codes] * np.repeat(2.0 ** (scales.astype(int) - 127), 32, 2)
    return tensors, {"quant_method": "mxfp4"}, {"e.down_proj": want.transpose(0, 2, 1)}


def modelopt(rng):
    codes, scale = rng.integers(0, 16, (6, 48)), torch.tensor(rng.uniform(1, 400, (6, 3))).to(torch.float8_e4m3fn)
    tensors = {"a.weight": words(codes, 4, 1, 8), "a.weight_scale": scale, "a.weight_scale_2": torch.tensor(0.003)}
    tensors |= {"a.input_scale": torch.tensor(1.0), "a.k_scale": torch.tensor(1.0)}
    want = E2M1[codes] * np.repeat((scale.float() * tensors["a.weight_scale_2"]).numpy(), 16, 1)
    return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, {"a.weight": want}


def gptq(rng, bits=4, group=32, shuffled=False, **more):
    group_of = np.arange(96) // (96 if group < 0 else group)
    codes, points = rng.integers(0, 1 << bits, (96, 16)), rng.integers(0, 1 << bits, (group_of.max() + 1, 16))
    scales, less = rng.random(points.shape).astype(np.float16), "gptq_v2" not in more.values()
    points[0, :2] = 0, 1
    tensors = {
        "a.qweight": words(codes, bits, 0),
        "a.qzeros": words((points - less) % (1 << bits), bits, 1),
        "a.scales": scales,
    }
    tensors |= {"a.g_idx": (group_of := rng.permutation(group_of)).astype(np.int32)} if shuffled else {}
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": shuffled, **more}
    return tensors, config, {"a.weight": ((codes - points[group_of]) * scales[group_of].astype(np.float32)).T}


def awq(rng):
    codes, points, scales = (
        rng.integers(0, 16, (64, 24)),
        rng.integers(0, 16, (2, 24)),
        rng.random((2, 24)).astype(np.float16),
    )
    order = (np.arange(0, 24, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    tensors = {"a.qweight": words(codes[:, order], 4, 1), "a.qzeros": words(points[:, order], 4, 1), "a.scales": scales}
    want = (codes - points.repeat(32, 0)) * scales.astype(np.float32).repeat(32, 0)
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, {"a.weight": want.T}


def mixed(rng):
    """compressed-tensors, with a scheme for each module, ragged words, and an older file's shuffled groups."""
    codes, scale, group_of = rng.integers(0, 16, (5, 16)), rng.random((5, 3), np.float32), rng.permutation(12) // 4
    tensors = {"a.weight_packed": words(codes, 4, 1), "a.weight_scale": scale, "a.weight_shape": np.int64([5, 12])}
    tensors |= {"a.weight_g_idx": group_of.astype(np.int32), "b.weight": np.int8([[1, 2], [3, -4]])}
    tensors |= {"b.weight_scale": np.float32([0.5]), "b.weight_zero_point": np.int8([2])}
    groups = {
        "0": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "tensor", "symmetric": False}},
        "1": {"targets": ["re:a"], "format": "pack-quantized",
              "weights": {"num_bits": 4, "strategy": "group", "group_size": 4}},
    }  # fmt: skip
    config = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": groups,
        "sparsity_config": {},
    }
    return tensors, config, {"a.weight": (codes[:, :12] - 8) * scale[:, group_of], "b.weight": [[-0.5, 0], [0.5, -3]]}


def saved(make, change=None, folder="m", **settings):
    tensors, config, want = make(np.random.default_rng(0))
    tensors |= {"norm.weight": torch.tensor([1.0, 1 / 3]), "ids": torch.arange(3)[None]} | (change or {})
    tensors = {name: each for name, each in tensors.items() if each is not None}
    models.save(folder, tensors, CONFIG | {"quantization_config": config | settings}, shards=3)
    return want


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize(
    "make",
    [
        block_fp8,
        gpt_oss,
        modelopt,
        gptq,
        lambda rng: gptq(rng, 8, -1),
        lambda rng: gptq(rng, 4, 40, shuffled=True),
        lambda rng: gptq(rng, 8, checkpoint_format="gptq_v2", shuffled=True),
        awq,
        mixed,
    ],
)
def test_each_convention(cli, make, dtype):
    want, kind = saved(make) | {"norm.weight": [1, 1 / 3]}, getattr(torch, rs.Layout(1, dtype=dtype).dtype.long_name)
    assert cli("dequantize", "m", "-o", "out", "--dtype", dtype)[::2] == (0, "")
    got, config = models.load("out")
    assert (got.pop("ids").tolist(), config) == ([[0, 1, 2]], CONFIG | {"torch_dtype": str(kind)[6:]})
    assert got.keys() == want.keys()
    for name, each in want.items():
        assert torch.equal(got[name], torch.tensor(np.float32(each)).to(kind)), name


@pytest.mark.parametrize(
    ("make", "name", "side"),
    [
        (modelopt, "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        (gptq, "quantize_config.json", None),
    ],
)
def test_a_config_in_a_file_of_its_own(cli, make, name, side):
    want = saved(make)
    own = json.loads(Path("m/config.json").read_text())["quantization_config"]
    Path("m/config.json").write_text(json.dumps(CONFIG), "utf-16")
    Path("m", name).write_text(json.dumps(side or {key: own[key] for key in ("bits", "group_size")}))
    assert cli("dequantize", "m", "-o", "out", "--dtype", "f32")[0] == 0
    assert np.array_equal(models.load("out")[0]["a.weight"], np.float32(want["a.weight"]))
    assert not Path("out", name).exists()


@pytest.mark.parametrize(
    ("make", "change", "settings", "cause"),
    [
        (gptq, {}, {"bits": 3}, "Its bits is 3"),
        (gptq, {}, {"checkpoint_format": "marlin"}, "marlin"),
        (gptq, {}, {"rotation": "hadamard"}, "Its rotation"),
        (gptq, {}, {"desc_act": True}, "'a.g_idx' is missing"),
        (gptq, {}, {"group_size": 16}, "a.weight cannot be dequantised. Its scales have the shape"),
        (gptq, {"a.g_idx": np.full(96, 3, np.int32)}, {}, "g_idx"),
        (gptq, {"a.qzeros": None}, {}, "'a.qzeros' is missing"),
        (gptq, {"a.weight": np.float32([1])}, {}, "already has a tensor 'a.weight'"),
        (gptq, {}, {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (gptq, {}, {"quant_method": "fp8"}, "'a.q"),
        (awq, {}, {"version": "gemv"}, "gemv"),
        (block_fp8, {}, {"weight_block_size": None}, "Its scales have the shape"),
        (block_fp8, {}, {"weight_block_size": [128]}, "weight_block_size"),
        (block_fp8, {"a.weight_scale_inv": None}, {}, "'a.weight' in"),
        (block_fp8, {"b.weight": np.int8([[1]])}, {}, "'b.weight' in"),
        (modelopt, {"a.pre_quant_scale": np.float32([1])}, {}, "pre_quant_scale"),
        (modelopt, {}, {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (modelopt, {"a.weight_scale_2": np.float32([0])}, {}, "one finite number"),
        (gpt_oss, {"e.down_proj_blocks": None}, {}, "down_proj_scales"),
        (mixed, {}, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (mixed, {}, {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (mixed, {}, {"format": "marlin-24"}, "marlin-24"),
        (mixed, {"a.weight_shape": np.int64([5, 40])}, {}, "rows of 40 fields"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(refusal, make, change, settings, cause):
    saved(make, change, **settings)
    assert cause in refusal("dequantize m -o out")
    assert cause in refusal("dequantize m -o out --dry-run")


def test_gguf(cli, refusal):
    x, types = np.random.default_rng(0).normal(size=(2, 3, 256)).astype(np.float32), gguf.GGMLQuantizationType
    stored = {kind: gguf.quantize(x, types[kind]) for kind in ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0")}
    stored["Q6_K"] = np.random.default_rng(0).integers(0, 60, (3, 420), np.uint8)
    write_gguf("m.gguf", stored, **{kind: kind for kind in stored})
    Path("notes.txt").write_text("no part of the model")
    for out, file in [("out", "out/model.safetensors"), ("one.safetensors", "one.safetensors")]:
        assert cli("dequantize", "m.gguf", "-o", out)[0] == 0
        got = safetensors.torch.load_file(file)
        assert got.keys() == stored.keys()
        for kind, data in stored.items():
            assert torch.equal(got[kind], torch.tensor(gguf.dequantize(data, types[kind])).bfloat16()), kind
    assert os.listdir("out") == ["model.safetensors"]
    write_gguf("odd.gguf", {"w": np.zeros((1, 292), np.uint8)}, w="Q8_K")
    assert "is Q8_K" in refusal("dequantize odd.gguf -o no")


def test_tensors_that_were_never_quantised_lose_nothing_in_silence(cli, refusal):
    bias = torch.linspace(5, 5.02, 8)
    others = {"gate.e_score_correction_bias": bias, "attn.q_scale": bias.half(), "big.weight": torch.tensor([1e5])}
    saved(block_fp8, others)
    assert "big.weight overflows f16" in refusal("dequantize m -o out --dtype f16")
    saved(block_fp8, others | {"big.weight": torch.tensor([1e4, -torch.inf])}, folder="fits")
    code, out, errors = cli("dequantize", "fits", "-o", "out", "--dtype", "f16", "--json")
    assert (code, sorted(json.loads(out)["converted"])) == (0, ["big.weight", "norm.weight"])
    assert errors == ""
    got, _ = models.load("out")
    assert all(torch.equal(got[name], others[name]) for name in ("gate.e_score_correction_bias", "attn.q_scale"))


def test_a_format_that_only_the_side_file_names(cli):
    want = saved(lambda rng: gptq(rng, checkpoint_format="gptq_v2"))
    config = json.loads(Path("m/config.json").read_text())
    Path("m/quantize_config.json").write_text(json.dumps(config["quantization_config"]))
    del config["quantization_config"]["checkpoint_format"]
    Path("m/config.json").write_text(json.dumps(config))
    assert cli("dequantize", "m", "-o", "out", "--dtype", "f32")[0] == 0
    assert np.array_equal(models.load("out")[0]["a.weight"], np.float32(want["a.weight"]))
