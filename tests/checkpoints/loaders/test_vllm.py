"""SmolLM2 in vLLM on the CPU, beside transformers. `make test-models` runs this.

vLLM has an environment of its own, whose Python is in RESTRIDE_VLLM_PYTHON. Its CPU build has kernels for only some of
the presets, and for 4-bit integers only with AVX-512.
"""

import json
import math
import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from restride.cpu.target import host

pytestmark = pytest.mark.filterwarnings("ignore")

TEXT = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
# No usage statistics are sent, nothing is downloaded, and the process group listens on loopback alone.
ISOLATED = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
SMALL = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}

needs_avx512 = pytest.mark.skipif(not host().has("avx512f"), reason="vLLM's CPU kernel for int4 needs AVX-512")


@pytest.fixture(scope="module")
def source():
    names = "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
    return Path([hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in names][-1]).parent


@pytest.fixture(scope="module")
def tokens(source):
    return transformers.AutoTokenizer.from_pretrained(source)(TEXT).input_ids


@pytest.fixture(scope="module")
def unquantized(source, tokens):
    return perplexity_in_transformers(source, tokens)


def perplexity_in_transformers(folder, tokens):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    batch = torch.tensor([tokens])
    with torch.no_grad():
        return math.exp(model(batch, labels=batch).loss)


def perplexity_in_vllm(folder, tokens, scratch):
    (scratch / "tokens.json").write_text(json.dumps(tokens))
    script = Path(__file__).with_name("vllm_loss.py")
    python = os.path.abspath(os.environ["RESTRIDE_VLLM_PYTHON"])
    environment = os.environ | ISOLATED | SMALL | {"VLLM_CACHE_ROOT": str(scratch), "VLLM_CONFIG_ROOT": str(scratch)}
    command = [python, script, folder, "tokens.json", "loss.json"]
    done = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return math.exp(json.loads((scratch / "loss.json").read_text()))


@pytest.mark.parametrize(
    ("options", "most_growth"),
    [
        ("--scheme FP8_DYNAMIC", 1.1),
        ("--scheme W8A8", 1.2),
        ("--scheme FP8_DYNAMIC --scheme *.mlp.gate_proj=W8A8 --scheme *.mlp.up_proj=W8A8 --ignore *.0.self_attn", 1.2),
        pytest.param("--scheme W4A16 --group-size 64", 1.6, marks=needs_avx512),
        pytest.param("--scheme W4A16_ASYM --group-size 64", 1.6, marks=needs_avx512),
    ],
)
def test_vllm_agrees_with_transformers(cli, capsys, tmp_path, source, tokens, unquantized, options, most_growth):
    folder = tmp_path / "model"
    assert cli("quantize", source, "-o", folder, *options.split())[0] == 0
    want = perplexity_in_transformers(folder, tokens)
    got = perplexity_in_vllm(folder, tokens, tmp_path)
    with capsys.disabled():
        print(f"\n{options}: perplexity {got:.2f} in vLLM, {want:.2f} in transformers, {unquantized:.2f} unquantised")
    assert got == pytest.approx(want, rel=0.05)
    assert got < most_growth * unquantized
