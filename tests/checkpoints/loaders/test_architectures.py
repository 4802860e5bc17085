"""Every supported architecture, in every preset that is not refused, loads and runs in transformers."""

import pytest

import restride as rs
from architectures.trial import Original
from restride.checkpoints.architectures import architecture_of, model_types
from restride.checkpoints.presets import PRESETS

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("model_type", model_types())
def test_each_preset_loads_or_is_refused(model_type, tmp_path, record_property):
    original, loaded = Original(model_type, tmp_path), []
    architecture = architecture_of({"model_type": model_type})
    linears = [pattern for pattern, role in architecture.roles.items() if role == "linear"]
    loader = "transformers" if set(linears) <= set(architecture.plain_in_vllm) else None
    for preset in PRESETS:
        try:
            output = original.quantize(preset, loader)
        except rs.Error:
            continue
        original.check(output, preset)
        loaded.append(preset)
    record_property("presets", " ".join(loaded))
    assert "FP8_DYNAMIC" in loaded or "FP8_DYNAMIC" in architecture.fails_in_transformers or not linears
