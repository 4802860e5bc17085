"""What the generator of the table of architectures reads from the source of the installed vLLM."""

import os
import subprocess

import pytest

from architectures import vllm_source


@pytest.fixture(scope="module")
def served():
    code = "import importlib.util; print(*importlib.util.find_spec('vllm').submodule_search_locations)"
    folder = subprocess.check_output([os.environ["RESTRIDE_VLLM_PYTHON"], "-c", code], text=True)
    return vllm_source.read(folder.strip())


@pytest.mark.parametrize(
    ("architecture", "parts", "whole"),
    [
        ("LlamaForCausalLM", "q_proj k_proj v_proj", "qkv_proj"),
        ("LlamaBidirectionalModel", "gate_proj up_proj", "gate_up_proj"),
        ("BertModel", "query key value", "qkv_proj"),
        ("Qwen3_5ForConditionalGeneration", "in_proj_qkv in_proj_z", "in_proj_qkvz"),
        ("ExaoneForCausalLM", "c_fc_0 c_fc_1", "gate_up_proj"),
        ("DeepseekV3ForCausalLM", "q_a_proj kv_a_proj_with_mqa", "fused_qkv_a_proj"),
        ("MixtralForCausalLM", "w1 w3", "w13"),
        ("SmolLM3ForCausalLM", "q_proj k_proj v_proj", "qkv_proj"),
    ],
)
def test_fused_groups(served, architecture, parts, whole):
    assert served[architecture].fused[tuple(sorted(parts.split()))] == whole


@pytest.mark.parametrize(
    ("architecture", "plain", "quantized"),
    [
        ("BertForSequenceClassification", "bert.pooler.dense", "bert.encoder.layer.0.output.dense"),
        ("BertForMaskedLM", "cls.predictions.transform.dense", "bert.encoder.layer.0.attention.self.query"),
        ("Qwen3MoeForCausalLM", "model.layers.0.mlp.shared_expert_gate", "model.layers.0.mlp.gate_proj"),
        ("JambaForCausalLM", "model.layers.0.mamba.in_proj", "model.layers.4.self_attn.q_proj"),
        (
            "Mistral3ForConditionalGeneration",
            "multi_modal_projector.patch_merger.merging_layer",
            "multi_modal_projector.linear_1",
        ),
    ],
)
def test_linears_that_have_no_parameter_for_a_scale(served, architecture, plain, quantized):
    assert [served[architecture].never_quantizes(module) for module in (plain, quantized)] == [True, False]
