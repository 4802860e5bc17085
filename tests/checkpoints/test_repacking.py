"""`restride repack`. The inputs are packed and the outputs unpacked with NumPy, from each format's description."""

import importlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from support import models
from support.marks import slow_but
from support.packed import Linear

LAYER = "model.layers.0"
SHAPES = {
    **{f"self_attn.{name}_proj": (128, 128) for name in "qo"},
    **{f"self_attn.{name}_proj": (64, 128) for name in "kv"},
    **{f"mlp.{name}_proj": (192, 128) for name in ("gate", "up")},
    "mlp.down_proj": (128, 192),
}
UP, DOWN = f"{LAYER}.mlp.up_proj", f"{LAYER}.mlp.down_proj"
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "float16",
    "tie_word_embeddings": False,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 1,
    "vocab_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
AUTOROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}
EIGHT_BIT_DOWN = {"dynamic": {r"+:.*down_proj": {"bits": 8, "group_size": 64}}}

# Each case has the config, and how the modules whose names end so differ from it. None leaves a module in floats.
CASES = {
    "gptq": (GPTQ, {}),
    "gptq, symmetric": (GPTQ | {"sym": True}, {}),
    "gptq, 8 bits": (GPTQ | {"bits": 8}, {}),
    "gptq, 8 bits, symmetric": (GPTQ | {"bits": 8, "sym": True}, {}),
    "gptq, second format": (GPTQ | {"checkpoint_format": "gptq_v2"}, {}),
    "gptq, whole rows": (GPTQ | {"group_size": -1}, {}),
    "gptq, short last group": (GPTQ | {"group_size": 128}, {}),
    "gptq, static groups": (GPTQ | {"desc_act": True, "static_groups": True}, {}),
    "gptq, mixed": (GPTQ | EIGHT_BIT_DOWN, {"down_proj": {"bits": 8, "group": 64}}),
    "gptq, one left alone": (GPTQ, {"o_proj": None}),
    "gptq, one symmetric": (GPTQ, {"k_proj": {"symmetric": True}}),
    "gptq, with its head": (GPTQ | {"lm_head": True}, {"lm_head": {}}),
    "awq": (AWQ, {}),
    "autoround as gptq": (AUTOROUND | {"packing_format": "auto_round:auto_gptq"}, {}),
    "autoround as awq": (AUTOROUND | {"packing_format": "auto_round:auto_awq"}, {}),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refusal(cli):
    def run(*arguments):
        code, out, errors = cli("repack", "m", "-o", "out", *arguments)
        assert (code, out, os.listdir()) == (2, "", ["m"])
        return errors

    return run


def packed(linear, module, quantization):
    if "awq" in quantization["quant_method"] + quantization.get("packing_format", ""):
        return linear.as_awq(module)
    return linear.as_gptq(module, version=2 if quantization.get("checkpoint_format") == "gptq_v2" else 1)


def save_llama(quantization, differences=(), *, more=(), config=()):
    """Write the folder `m`. Return its quantised modules and its plain tensors."""
    rng = np.random.default_rng(0)
    usual = {"bits": quantization["bits"], "group": quantization["group_size"], "symmetric": quantization.get("sym")}
    norms = "model.norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"
    plain = {f"{name}.weight": np.ones(128, np.float16) for name in norms}
    shapes = {f"{LAYER}.{name}": shape for name, shape in SHAPES.items()}
    linears = {}
    for module, shape in (shapes | {"lm_head": (96, 128), "model.embed_tokens": (96, 128)}).items():
        own = dict(differences).get(module.rpartition(".")[2], {} if module in shapes else None)
        if own is None:
            plain[f"{module}.weight"] = rng.normal(0, 0.05, shape).astype(np.float16)
        else:
            linears[module] = Linear.random(rng, *shape, **usual | own)
    tensors = {name: x for module, each in linears.items() for name, x in packed(each, module, quantization).items()}
    models.save("m", plain | tensors | dict(more), LLAMA | dict(config) | {"quantization_config": quantization})
    return linears, plain


def fields(words, bits):
    shifted = words.view(np.uint32)[..., None] >> np.arange(0, 32, bits, dtype=np.uint32)
    return (shifted & (1 << bits) - 1).reshape(len(words), -1)


def weights_config(quantization, module):
    groups = quantization["config_groups"].values()
    (group,) = [each for each in groups if {module, "Linear"} & {*each["targets"]}]
    assert (group["format"], group["input_activations"], group["weights"]["type"]) == ("pack-quantized", None, "int")
    return group["weights"]


@pytest.mark.parametrize("case", slow_but(CASES, *list(CASES)[::3]))
def test_codes_scales_and_zero_points_are_the_same(cli, case):
    linears, plain = save_llama(*CASES[case])
    assert cli("repack", "m", "-o", "out")[0] == 0
    tensors, config = models.load("out")
    quantization = config.pop("quantization_config")
    assert config == LLAMA
    for module, linear in linears.items():
        stated = weights_config(quantization, module)
        rows, cols = tensors.pop(f"{module}.weight_shape").tolist()
        width = cols if stated["strategy"] == "channel" else stated["group_size"]
        codes = fields(tensors.pop(f"{module}.weight_packed").numpy(), stated["num_bits"])
        scales = tensors.pop(f"{module}.weight_scale").numpy()
        points = np.full(scales.shape, 1 << linear.bits - 1)
        if not stated["symmetric"]:
            points = fields(tensors.pop(f"{module}.weight_zero_point").numpy().T, stated["num_bits"]).T
        assert (rows, cols, scales.dtype, module in quantization["ignore"]) == (*linear.codes.shape, np.float16, False)
        np.testing.assert_array_equal(codes, linear.codes)
        np.testing.assert_array_equal(scales.repeat(width, 1), linear.scales[:, linear.group_of])
        np.testing.assert_array_equal(points.repeat(width, 1), linear.points[:, linear.group_of])
        assert stated["symmetric"] == bool(CASES[case][0].get("sym"))
    np.testing.assert_equal({name: each.numpy() for name, each in tensors.items()}, plain)
    assert all(name[:-7] in quantization["ignore"] for name in plain if name.endswith(("proj.weight", "head.weight")))

    want = {f"{module}.weight": linear.weight.tobytes() for module, linear in linears.items()}
    for folder in ("m", "out"):
        assert cli("dequantize", folder, "-o", f"{folder}-plain", "--dtype", "f32")[0] == 0
        decoded, _ = models.load(f"{folder}-plain")
        assert {name: decoded[name].numpy().tobytes() for name in want} == want
    assert cli("diff", "out", "m")[0] == 0


def test_a_dry_run_a_summary_force_and_other_files(cli):
    linears, plain = save_llama(GPTQ)
    Path("m/quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    Path("m/tokenizer.json").write_text("{}")
    code, out, _ = cli("repack", "m", "-o", "out", "--dry-run")
    assert (code, os.listdir()) == (0, ["m"])
    assert out.startswith("out: 7 weights would be repacked from gptq to compressed-tensors")
    summary = json.loads(cli("repack", "m", "-o", "out", "--json")[1])
    assert (summary["method"], summary["copied"], summary["left_alone"].keys()) == (
        "gptq",
        ["tokenizer.json"],
        {*plain},
    )
    assert sorted(summary["changed"]) == sorted(f"{module}.weight" for module in linears)
    assert not Path("out/quantize_config.json").exists()
    assert [cli("repack", "m", "-o", "out", *flags)[0] for flags in ([], ["--force"])] == [2, 0]
    assert cli("repack", "m", "-o", "m", "--force")[0] == cli("repack", "m", "-o", "one.safetensors")[0] == 2
    assert "not packed as GPTQ or AWQ" in cli("repack", "out", "-o", "again")[2]


SHUFFLED = {f"{DOWN}.g_idx": np.arange(192, dtype=np.int32) % 6}


@pytest.mark.parametrize(
    ("quantization", "changes", "cause"),
    [
        (
            GPTQ | {"desc_act": True},
            {"more": SHUFFLED},
            "shuffled g_idx). That affects 1 module:\n  model.layers.*.mlp",
        ),
        (AWQ, {"more": {f"{LAYER}.mlp.act.scales": np.full(192, 2, np.float16)}}, "act.scales"),
        (GPTQ, {"differences": {"embed_tokens": {}}}, "an embedding"),
        (GPTQ, {"differences": {"lm_head": {}}, "config": {"tie_word_embeddings": True}}, "ties it"),
        (GPTQ | {"group_size": 80}, {}, "short last group"),
        (GPTQ, {"more": {f"{UP}.lora_A": np.ones((4, 128), np.float16)}}, "lora_A"),
        (GPTQ | {"novel_setting": 1}, {}, "novel_setting"),
        (AUTOROUND | {"act_bits": 8}, {}, "activations"),
    ],
)
def test_what_cannot_be_carried_writes_nothing(refusal, quantization, changes, cause):
    save_llama(quantization, **changes)
    assert cause in refusal()


def test_conv1d_and_plain_models_are_refused(refusal):
    tensors = Linear.random(np.random.default_rng(0), 96, 32).as_gptq("transformer.h.0.attn.c_attn")
    models.save("m", tensors, {"model_type": "gpt2", "quantization_config": GPTQ})
    assert "a Conv1D" in refusal()
    Path("m/config.json").write_text(json.dumps(LLAMA))
    assert "use 'restride quantize'" in refusal()


def test_a_fused_group_in_two_precisions_is_for_transformers_alone(cli, refusal):
    save_llama(GPTQ | {"dynamic": {r".*v_proj": {"bits": 8}}}, {"v_proj": {"bits": 8}})
    assert "vLLM fuses" in refusal("--loader", "vllm")
    assert "For transformers alone, use --loader transformers." in refusal()
    assert "--loader" in refusal("--loader", "onnx")
    assert cli("repack", "m", "-o", "out", "--loader", "transformers")[0] == 0


def test_experts_with_zero_points_are_for_vllm_alone(cli, refusal):
    rng = np.random.default_rng(0)
    tensors = {f"{LAYER}.mlp.gate.weight": np.ones((2, 128), np.float16)}
    for module in (f"{LAYER}.mlp.experts.{k}.{name}_proj" for k in range(2) for name in ("gate", "up", "down")):
        tensors |= Linear.random(rng, 128, 128).as_awq(module)
    models.save("m", tensors, {"model_type": "qwen3_moe", "quantization_config": AWQ})
    assert "For vllm alone, use --loader vllm." in refusal()
    assert cli("repack", "m", "-o", "out", "--loader", "vllm")[0] == 0
    assert f"{LAYER}.mlp.gate" in models.load("out")[1]["quantization_config"]["ignore"]


def test_an_unknown_architecture_lists_its_modules(cli):
    linears, _ = save_llama(GPTQ, config={"model_type": "novel"})
    assert cli("repack", "m", "-o", "out")[0] == 0
    (group,) = models.load("out")[1]["quantization_config"]["config_groups"].values()
    assert {target for target in group["targets"] if not target.startswith("re:")} == {*linears}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_transformers_gives_the_logits_of_the_same_weights(cli, case):
    transformers = importlib.import_module("transformers")
    linears, plain = save_llama(*CASES[case])
    weights = {f"{module}.weight": linear.weight.astype(np.float16) for module, linear in linears.items()}
    models.save("plain", plain | weights, LLAMA)
    assert cli("repack", "m", "-o", "out")[0] == 0
    logits = []
    for folder in ("plain", "out"):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        with torch.no_grad():
            logits.append(model(torch.arange(3, 35)[None]).logits)
    assert logits[0].isfinite().all()
    assert torch.equal(*logits)
