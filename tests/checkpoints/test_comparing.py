"""`restride diff` of two models."""

import json
import sys
import tempfile
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pytest

from restride.checkpoints.comparing import decode_models
from restride.files.reading import contents_of, map_tensor_or_quantized

from support import models
from support.packed import Linear

UP, DOWN, NORM = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj", "model.norm.weight"
LLAMA = {"model_type": "llama"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
ONES = np.ones(8, np.float32)


@pytest.fixture(autouse=True)
def linears(tmp_path, monkeypatch):
    """Write a GPTQ model, `q`, and the weights that it stands for, `exact`."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    made = {module: Linear.random(rng, 16, 64) for module in (UP, DOWN)}
    tensors = {NORM: ONES} | made[UP].as_gptq(UP) | made[DOWN].as_gptq(DOWN)
    models.save("q", tensors, LLAMA | {"quantization_config": GPTQ})
    models.save("exact", {NORM: ONES} | {f"{module}.weight": each.weight for module, each in made.items()}, LLAMA)
    return made


def snr(got, want):
    return 10 * np.log10(np.square(want, dtype=float).sum() / np.square(got - want, dtype=float).sum())


def test_a_model_equals_the_weights_that_it_stands_for(cli):
    for pair in (("q", "exact"), ("exact", "q"), ("q", "q"), ("q/model.safetensors.index.json", "exact")):
        assert cli("diff", *pair)[:2] == (0, "All 3 tensors agree.\n")


def test_each_tensor_has_a_line_and_the_worst_is_first(cli, linears):
    rng = np.random.default_rng(1)
    noise = {UP: 1e-4, DOWN: 1e-2}
    source = {f"{m}.weight": each.weight + rng.normal(0, noise[m], (16, 64)).astype("f") for m, each in linears.items()}
    models.save("source", source | {NORM: ONES}, LLAMA)
    want = {f"{module}.weight": snr(linears[module].weight, source[f"{module}.weight"]) for module in (DOWN, UP)}

    code, out, _ = cli("diff", "q", "source")
    assert code == 1
    assert [line.split()[:3] for line in out.splitlines()] == [
        *([f"{decibels:.1f}", "dB", f"{name}:"] for name, decibels in want.items()),
        ["inf", "dB", f"{NORM}:"],
        ["2", "of", "3"],
    ]
    found = json.loads(cli("diff", "q", "source", "--json")[1])["tensors"]
    assert [(name, each["snr"]) for name, each in found.items()] == [
        *((name, pytest.approx(decibels)) for name, decibels in want.items()),
        (NORM, "inf"),
    ]
    assert cli("diff", "q", "source", "--atol", 1e-3)[1].endswith("1 of 3 tensors differ.\n")
    code, out, _ = cli("diff", "q", "source", "--atol", 0.1)
    assert (code, out.count("within the tolerance")) == (0, 2)


def test_tensors_that_cannot_be_compared_and_nan_come_first(cli, linears):
    spoilt = linears[UP].weight
    spoilt[3, 5] = np.nan
    models.save("other", {"extra": ONES, f"{UP}.weight": spoilt, f"{DOWN}.weight": linears[DOWN].weight.T}, LLAMA)
    code, out, _ = cli("diff", "q", "other", "--atol", 100)
    lines = [line.strip() for line in out.splitlines()]
    assert code == 1
    assert set(lines[:3]) == {
        f"{NORM}: It is only in q.",
        "extra: It is only in other.",
        f"{DOWN}.weight: The shapes differ: got (16, 64), want (64, 16).",
    }
    assert lines[3:] == [f"-inf dB  {UP}.weight: 1 of 1024 differ, by up to inf", "4 of 4 tensors differ."]


def test_fp8_is_compared_with_its_scales(cli, linears):
    """Its codes have the weight's own name and shape."""
    assert cli("quantize", "exact", "-o", "fp8", "--scheme", "FP8_DYNAMIC")[0] == 0
    stored, _ = models.load("fp8")
    name = f"{UP}.weight"
    want = snr((stored[name].float() * stored[f"{name}_scale"]).numpy(), linears[UP].weight)
    assert json.loads(cli("diff", "fp8", "exact", "--json")[1])["tensors"][name]["snr"] == pytest.approx(want)
    assert json.loads(cli("diff", "fp8", "exact", "--json", "--tensor", name)[1])["snr"] == pytest.approx(want)


def test_one_weight_or_one_stored_tensor(cli, linears):
    np.save("up.npy", linears[UP].weight)
    np.save("scales.npy", linears[UP].scales.T)
    for pair in (("q", "up.npy"), ("up.npy", "q"), ("exact", "q")):
        assert cli("diff", *pair, "--tensor", f"{UP}.weight")[:2] == (0, "All 1024 elements are equal.\n")
    assert cli("diff", "q", "scales.npy", "--tensor", f"{UP}.scales")[0] == 0


def test_an_unknown_method_is_compared_only_with_itself(cli):
    Path("q/config.json").write_text(json.dumps(LLAMA | {"quantization_config": {"quant_method": "novel"}}))
    assert cli("diff", "q", "q")[:2] == (0, "All 9 tensors agree.\n")
    code, _, errors = cli("diff", "q", "exact")
    assert (code, "novel" in errors) == (2, True)


def test_a_decoded_weight_is_not_held_in_memory_or_left_on_disk(cli, monkeypatch):
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "scratch")
    rows, cols = 2048, 4096
    tensors = {
        f"{UP}.qweight": np.zeros((cols // 8, rows), np.int32),
        f"{UP}.qzeros": np.zeros((cols // 32, rows // 8), np.int32),
        f"{UP}.scales": np.ones((cols // 32, rows), np.float16),
    }
    models.save("large", tensors, LLAMA | {"quantization_config": GPTQ})
    assert cli("diff", "large", "large")[0] == 0
    (contents,) = decode_models((Path("large"), contents_of(Path("large"))))
    tracemalloc.start()
    try:
        assert map_tensor_or_quantized(contents.members[f"{UP}.weight"]).shape == (rows, cols)
        assert tracemalloc.get_traced_memory()[1] < rows * cols
    finally:
        tracemalloc.stop()
    assert not list(Path("scratch").iterdir())


def test_the_reference_for_a_model_may_be_a_hub_id(cli, monkeypatch):
    asked = []
    hub = types.SimpleNamespace(snapshot_download=lambda name, **_: asked.append(name) or "exact")
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert cli("diff", "q", "maker/model")[:2] == (0, "All 3 tensors agree.\n")
    np.save("ones.npy", ONES)
    assert cli("diff", "ones.npy", "mistyped/ones.npy")[0] == cli("diff", "q", "./maker/model")[0] == 2
    assert asked == ["maker/model"]
