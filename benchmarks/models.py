"""Quantising a model of 4 GB, and getting it back, beside `cp` of it. It needs Linux, and 12 GB of disk and of memory.

python benchmarks/models.py [FOLDER]
"""

import compileall
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from files import timed

import restride as rs
from restride.checkpoints.presets import PRESETS

WIDTH, INNER, TOKENS, LAYERS, SHARDS = 3072, 8192, 32_000, 18, 3
LAYER = {f"self_attn.{name}_proj": (rows, WIDTH) for name, rows in zip("qkvo", (WIDTH, 1024, 1024, WIDTH), strict=True)}
LAYER |= {"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH), "mlp.down_proj": (WIDTH, INNER)}
LAYER |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}


def make(folder):
    """A Llama's shapes, in bf16."""
    shapes = {f"model.layers.{k}.{name}": shape for k in range(LAYERS) for name, shape in LAYER.items()}
    shapes = {"model.embed_tokens": (TOKENS, WIDTH), **shapes, "lm_head": (TOKENS, WIDTH)}
    noise = rs.ascontiguous(np.random.default_rng(0).standard_normal(TOKENS * WIDTH, np.float32) / 50, "bf16")
    homes = {
        name: f"model-{k * SHARDS // len(shapes) + 1:05}-of-{SHARDS:05}.safetensors" for k, name in enumerate(shapes)
    }
    folder.mkdir()
    for file in set(homes.values()):
        own = {name: shape for name, shape in shapes.items() if homes[name] == file}
        rs.save(
            folder / file, {f"{name}.weight": noise[: np.prod(shape)].reshape(shape) for name, shape in own.items()}
        )
    index = {"weight_map": {f"{name}.weight": file for name, file in homes.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": TOKENS}))


def main(folder):
    model, small, copy = (folder / name for name in ("model", "small", "copy"))
    restride = sys.executable, "-m", "restride"
    compileall.compile_dir(Path(rs.__file__).parent, quiet=1)  # as pip does when it installs
    make(model)
    nbytes = sum(each.stat().st_size for each in model.iterdir())
    print(f"{nbytes / 1e9:.1f} GB. Times over that of cp, and private memory:")
    for preset in PRESETS:
        commands = {
            "cp": (shutil.which("cp"), "-r", "--reflink=never", model, copy),
            "quantize": (*restride, "quantize", model, "--scheme", preset, "-o", small),
            "dequantize": (*restride, "dequantize", small, "-o", copy),
        }
        runs = {name: [] for name in commands}
        for name, command in 3 * list(commands.items()):
            shutil.rmtree(command[-1], ignore_errors=True)
            runs[name].append(timed(*command))
        seconds = min(runs.pop("cp"))[0]
        each = [
            f"{name} {min(own)[0] / seconds:.2f}x, {max(run[1] for run in own):3.0f} MB" for name, own in runs.items()
        ]
        print(f"{preset:12} cp {seconds:.2f} s | {' | '.join(each)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as name:
        main(Path(name))
