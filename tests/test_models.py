"""`restride quantize` and `dequantize`. The conventions are written out here in NumPy, element by element."""

import errno
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import restride as rs
from restride.checkpoints.presets import PRESETS
from restride.files import writing

from support import models
from support.models import write_gguf

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
CONFIG = {"model_type": "llama", "vocab_size": 50, "torch_dtype": "float16"}
LAYER = "model.layers.0"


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


def llama(dtype=torch.bfloat16):
    shapes = {
        f"{LAYER}.self_attn.{name}_proj.weight": (rows, 256)
        for name, rows in zip("qkvo", (140, 20, 20, 9), strict=True)
    }
    shapes |= {
        "model.embed_tokens.weight": (50, 256),
        f"{LAYER}.mlp.gate.weight": (4, 256),
        "model.norm.weight": (256,),
    }
    generator = torch.Generator().manual_seed(0)
    return {
        name: (torch.randn(shape, generator=generator) * k).to(dtype)
        for k, (name, shape) in enumerate(shapes.items(), 1)
    }


def fields(words, bits, axis):
    """Each word's, lowest first, along an axis."""
    words = np.moveaxis(np.asarray(words), axis, -1).astype(np.int64)
    shifts = np.arange(0, 32 if bits == 8 or words.max() > 255 or words.min() < 0 else 8, bits)
    return np.moveaxis((words[..., None] >> shifts & (1 << bits) - 1).reshape(*words.shape[:-1], -1), -1, axis)


def words(codes, bits, axis, width=32):
    codes = np.moveaxis(codes, axis, -1).astype(np.int64)
    shifted = codes.reshape(*codes.shape[:-1], -1, width // bits) << np.arange(0, width, bits)
    return np.moveaxis(shifted.sum(-1), -1, axis).astype(np.int32 if width == 32 else np.uint8)


def spread(scale, groups, shape):
    for axis, group in enumerate(groups):
        scale = np.repeat(scale, group, axis)
    return scale[tuple(map(slice, shape))]


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_stores_what_quantize_gives_and_comes_back(cli, preset):
    models.save("m", source := llama(), CONFIG)
    Path("blob").write_text("tokens")
    Path("m/tokenizer.json").symlink_to("../blob")
    Path("m/pytorch_model.bin").write_text("stale")
    code, out, _ = cli("quantize", "m", "-o", "q", "--scheme", preset.lower(), "--ignore", "*.o_proj", "--json")
    (stored, config), report, row = models.load("q"), json.loads(out), PRESETS[preset]
    assert (code, report["copied"], report["not_copied"]) == (0, ["tokenizer.json"], ["pytorch_model.bin"])
    assert (Path("q/tokenizer.json").is_symlink(), Path("q/tokenizer.json").read_text()) == (False, "tokens")
    ignored = ["lm_head", "model.embed_tokens", f"{LAYER}.mlp.gate", f"{LAYER}.self_attn.o_proj"]
    assert (config.pop("quantization_config")["ignore"][:4], config) == (ignored, CONFIG)
    assert all(torch.equal(stored[name], source[name]) for name in report["left_alone"])
    assert cli("dequantize", "q", "-o", "back", "--dtype", "f32")[0] == 0
    back, config = models.load("back")
    assert (back.keys(), config) == (source.keys(), CONFIG | {"torch_dtype": "float32"})

    peak = max(source[name].abs().max().float() for name in report["changed"])
    overall = {"global_scale": (peak / 2688).item()} if "NVFP4" in preset else {}
    assert len(report["changed"]) == 3
    for name in report["changed"]:
        q = rs.quantize(source[name], row.scheme.format(T="bf16"), group_shape=row.group_shape, **overall)
        values, bits = stored.get(f"{name}_packed", stored.get(name)), q.values.dtype.bits
        if values.dtype == torch.int32:
            assert np.array_equal(fields(values, bits, 1) - (1 << bits - 1), rs.ascontiguous(q.values, "s8"))
            assert stored[f"{name}_shape"].tolist() == list(q.shape)
        else:
            assert values.view(torch.uint8).numpy().tobytes() == q.values.view("u8").data.numpy().tobytes()
        assert torch.equal(stored[f"{name}_scale"].view(torch.uint8), q.scale.view("u8").unpack())
        if q.zero_point is not None:
            points = fields(stored[f"{name}_zero_point"], 4, 0)
            assert np.array_equal(points[: q.shape[0]] - 8, rs.ascontiguous(q.zero_point, "s8"))
            assert not points[q.shape[0] :].any()
        torch.testing.assert_close(back[name], rs.dequantize(q), rtol=3e-7 * bool(overall), atol=0)
        assert report["snr"][name] == pytest.approx(rs.diff(q, source[name]).snr, abs=0.01)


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


def saved(make, change=None, **settings):
    tensors, config, want = make(np.random.default_rng(0))
    tensors |= {"norm.weight": torch.tensor([1.0, 1 / 3]), "ids": torch.arange(3)[None]} | (change or {})
    tensors = {name: each for name, each in tensors.items() if each is not None}
    models.save("m", tensors, CONFIG | {"quantization_config": config | settings}, shards=3)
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


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("m -o q --scheme FP8", "FP8_DYNAMIC"),
        ("m -o q --scheme NVFP4", "NVFP4A16"),
        ("m -o q --scheme W4A17", "Did you mean W4A16"),
        ("m -o q --scheme W8A8 --ignore *.qq_proj", "matches no module"),
        ("m -o q --scheme W8A8 --ignore re:.*o_proj", "no regular expression"),
        ("m -o q --scheme W8A8 --ignore model.layers", "no Linear weight"),
        ("m -o m --scheme W8A8 --force", "which is the source"),
        ("m -o link --scheme W8A8 --force", "which is the source"),
        ("m -o . --scheme W8A8 --force", "which is the source"),
        ("m -o m/original --scheme W8A8 --force", "in the source's folder"),
        ("m -o q.gguf --scheme W8A8", "would be a folder"),
        ("m -o q --scheme W8A8 --ignore o_proj", "Did you mean '*.o_proj'"),
        ("maker/model -o q --scheme W8A8", "that you have downloaded"),
        ("m -o old --scheme W8A8", "--force"),
        ("m -o old/kept --scheme W8A8 --force", "is a file"),
        ("m -o no/q --scheme W8A8", "does not exist"),
        ("m -o q.safetensors --scheme W8A8", "name of a folder"),
        ("m/model-00001-of-00002.safetensors -o q --scheme W8A8", "only a part"),
        ("old -o q --scheme W8A8", "no model.safetensors"),
        ("odd -o q --scheme W4A16 --ignore c", "'b.weight' in odd/model-00002-of-00002.safetensors has 576 columns"),
        ("odd -o q --scheme W8A8 --ignore b", "'c.weight'"),
        ("odd -o q --scheme W8A8 --ignore c", "NaN or infinity"),
        ("odd -o q --scheme MXFP4A16 --ignore c", "NaN or infinity"),
        ("odd -o q --scheme NVFP4A16 --ignore c", "NaN or infinity"),
        ("done -o q --scheme W8A8", "already quantised"),
    ],
)
def test_what_cannot_be_quantised_writes_nothing(refusal, arguments, cause):
    models.save("m", llama(), CONFIG)
    odd = {
        "a.weight": torch.ones(2, 128),
        "b.weight": torch.ones(2, 576),
        "c.weight": torch.ones(2, 128, dtype=torch.int8),
    }
    odd["b.weight"][1, 5] = torch.inf
    models.save("odd", odd, CONFIG)
    models.save("done", llama(), CONFIG | {"quantization_config": {"quant_method": "gptq"}})
    os.mkdir("m/original"), Path("m/original/consolidated.pth").write_text("")
    os.symlink("m", "link"), os.mkdir("old"), Path("old/kept").write_text("mine")
    assert cause in refusal(f"quantize {arguments}")


def test_an_index_cannot_lead_outside(refusal):
    models.save("m", llama(), CONFIG)
    os.rename("m/model-00001-of-00002.safetensors", "victim.safetensors")
    index = Path("m/model.safetensors.index.json")
    index.write_text(index.read_text().replace("model-00001-of-00002", "../victim"))
    assert "no shard beside it" in refusal("quantize m -o q --scheme W8A8")


def test_a_dry_run_a_summary_and_force(cli):
    models.save("m", llama(torch.float32), CONFIG, shards=1)
    code, out, _ = cli("quantize", "m", "-o", "m/q", "--scheme", "W4A16", "--ignore", "lm_head", "--dry-run")
    assert (code, "4 weights would be quantised to W4A16" in out, Path("m/q").exists()) == (0, True, False)
    assert f"as a router of experts: {LAYER}.mlp.gate.weight" in out
    os.mkdir("q"), Path("q/stale").write_text("")
    assert "dB  model.layers.0" in cli("quantize", "m", "-o", "q", "--scheme", "W4A16", "--force")[1]
    assert sorted(map(str, Path().rglob("*"))) == [
        *("m", "m/config.json", "m/model.safetensors", "q", "q/config.json", "q/model.safetensors")
    ]


def test_what_is_skipped_stays_ignored_when_a_loader_renames_it(cli):
    renamed = {
        "tower.vision_model.layers.0.q_proj": "model.tower.layers.0.q_proj",
        "text.model.layers.0.q_proj": "model.text.layers.0.q_proj",
        "text.model.layers.1.q_proj": "model.text.layers.1.q_proj",
        "text.model.layers.11.q_proj": "model.text.layers.11.q_proj",
        "text.model.layers.1.output": "model.text.layers.1.output",
    }
    models.save("m", {f"{name}.weight": torch.ones(2, 4) for name in renamed}, CONFIG)
    assert cli("quantize", "m", "-o", "q", "--scheme", "W8A8", "--ignore", "tower", "--ignore", "*.1.q_proj")[0] == 0
    ignore = models.load("q")[1]["quantization_config"]["ignore"]
    patterns = [each[3:] for each in ignore if each.startswith("re:")]
    names = [*renamed.values(), "proj_out", "cls.predictions.decoder"]
    assert [any(re.match(each, name) for each in patterns) for name in names] == [1, 0, 1, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ("NVFP4A16", "experts rightly in NVFP4A16. It does in FP8_DYNAMIC"),
        ("FP8_DYNAMIC --ignore *.experts", "if experts are left alone"),
        ("MXFP4A16", "dtype=torch.bfloat16"),
        ("FP8_DYNAMIC --ignore model.up", "model.up is left alone, but"),
    ],
)
def test_what_a_loader_would_get_wrong_is_a_warning(cli, arguments, warning):
    names = "model.up", "eye.up", "model.mlp.experts.0.w2"
    models.save("m", {f"{name}.weight": torch.ones(2, 32).half() for name in names}, CONFIG)
    code, _, errors = cli("quantize", "m", "-o", "q", "--scheme", *arguments.split())
    assert (code, errors.count(warning)) == (0, 1)


def test_tensors_that_were_never_quantised_lose_nothing_in_silence(cli):
    bias = torch.linspace(5, 5.02, 8)
    others = {"gate.e_score_correction_bias": bias, "attn.q_scale": bias.half(), "big.weight": torch.tensor([1e5])}
    saved(block_fp8, others)
    code, out, errors = cli("dequantize", "m", "-o", "out", "--dtype", "f16", "--json")
    assert (code, sorted(json.loads(out)["converted"])) == (0, ["big.weight", "norm.weight"])
    assert errors == "warning: big.weight holds infinity in f16. Use --dtype bf16 or f32.\n"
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


def test_a_model_that_torch_saved(cli):
    os.mkdir("m"), Path("m/config.json").write_text(json.dumps(CONFIG))
    torch.save(
        {name: each.T.contiguous().T if each.ndim > 1 else each for name, each in llama().items()},
        "m/pytorch_model.bin",
    )
    models.save("same", llama(), CONFIG)
    for name in ("m", "same"):
        assert cli("quantize", name, "-o", f"{name}-q", "--scheme", "NVFP4A16")[0] == 0
    assert (cli("diff", "m-q", "same-q")[0], sorted(os.listdir("m-q"))) == (0, ["config.json", "model.safetensors"])


def test_a_full_disk_leaves_the_old_model(refusal, monkeypatch):
    models.save("m", llama(), CONFIG), models.save("q", llama(), CONFIG)
    calls = []

    def reserve(file, nbytes, honest=writing.reserve):
        if calls.append(nbytes) or len(calls) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        honest(file, nbytes)

    monkeypatch.setattr(writing, "reserve", reserve)
    assert refusal("quantize m -o q --scheme W8A8 --force") == "error: q: No space left on device.\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_old_model(number):
    models.save("m", llama(), CONFIG), models.save("q", llama(), CONFIG)
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    code = "import os, signal\nfrom restride.files import writing\nfrom restride.cli import main\n"
    code += "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # which a background job starts without
    code += f"writing.check_intact = lambda: os.kill(os.getpid(), {number:d})\nmain()"
    arguments = ["quantize", "m", "-o", "q", "--scheme", "W8A8", "--force"]
    assert subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True).returncode == 128 + number
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


def test_it_needs_no_torch(python):
    models.save("m", llama(), CONFIG)
    code = """
import contextlib, sys
from restride.cli import main
for sys.argv[1:] in ("quantize m -o q --scheme W4A16_ASYM".split(), "dequantize q -o back".split()):
    with contextlib.suppress(SystemExit):
        main()
print("torch" in sys.modules)
"""
    assert (python(code).splitlines()[-1], Path("back/config.json").exists()) == ("False", True)


def test_convert_packs_and_unpacks_shards(cli, refusal):
    models.save("m", llama(), CONFIG)
    assert cli("convert", "m", "-o", "p", "--pack", "*_proj.weight=AB16a32b", "--skip", "*.o_proj.*")[0] == 0
    assert models.load("p")[0][f"{LAYER}.self_attn.q_proj.weight"].shape == (9, 8, 16, 32)
    assert (cli("check", "p")[0], cli("diff", "p", "m")[0]) == (0, 0)
    assert cli("convert", "p/model.safetensors.index.json", "-o", "u", "--unpack")[0] == 0
    (tensors, config), index = models.load("u"), json.loads(Path("u/model.safetensors.index.json").read_text())
    assert all(torch.equal(tensors[name], each) for name, each in llama().items())
    assert (config, index["metadata"]["total_parameters"]) == (CONFIG, 7)
    assert "name of a folder" in refusal("convert m -o p.safetensors --pack *.q_proj.weight=ba")
    assert "--force" in refusal("convert m -o p --pack *.q_proj.weight=ba")
