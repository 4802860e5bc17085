"""Write src/restride/checkpoints/architectures.json. `make architectures` runs this, in about ten minutes.

    python tools/generate_architectures.py VLLM_FOLDER [MODEL_TYPE ...]

The first pass describes each architecture from transformers' models and from vLLM's source. The second quantises a tiny
model in every preset, and records the presets that transformers then fails on. An architecture whose tiny model does
not run even unquantised is left out. If model types are given, only their rows are replaced.
"""

import json
import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

import restride as rs
from architectures import modules, serving, tiny, trial, vllm_source
from restride.checkpoints import architectures
from restride.checkpoints.presets import PRESETS

TABLE = Path(architectures.__file__).with_suffix(".json")


def quieten():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    rs.set_threads(1)


def report(subject, error):
    print(f"{subject}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)


def described(model_type):
    try:
        assert tiny.outputs_of(tiny.tiny_model(model_type)).isfinite().all()
        return modules.describe(model_type)
    except Exception as error:
        return report(f"{model_type} is left out", error)


def failing_presets(model_type):
    with tempfile.TemporaryDirectory() as folder:
        try:
            original = trial.Original(model_type, Path(folder))
        except Exception as error:
            return report(f"{model_type} is left out", error)
        failing = []
        for preset in PRESETS:
            try:
                output = original.quantize(preset, "transformers")
            except rs.Error:
                continue  # a rule in the code refuses it already
            try:
                original.check(output, preset)
            except Exception as error:
                report(f"{model_type} fails in {preset}", error)
                failing.append(preset)
        return failing


def in_parallel(function, model_types):
    """Each pass starts new processes, which read the table as it then is."""
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), initializer=quieten) as pool:
        return dict(zip(model_types, pool.map(function, model_types), strict=True))


def write(rows):
    """One line for each architecture, without the fields that are empty."""
    lines = [
        f"  {json.dumps(name)}: {json.dumps({key: value for key, value in row.items() if value})}"
        for name, row in sorted(rows.items())
    ]
    TABLE.write_text('{"architectures": {\n' + ",\n".join(lines) + "\n}}\n")


def main(vllm_folder, *chosen):
    quieten()
    served = vllm_source.read(vllm_folder)
    rows = json.loads(TABLE.read_text())["architectures"] if chosen else {}
    new = {name: row for name, row in in_parallel(described, chosen or tiny.MODEL_TYPES).items() if row}
    rows |= {name: row | serving.describe(name, row, served) for name, row in new.items()}
    write(rows)
    for name, failing in in_parallel(failing_presets, list(new)).items():
        if failing is None:
            del rows[name]
        else:
            rows[name]["fails_in_transformers"] = failing
    write(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
