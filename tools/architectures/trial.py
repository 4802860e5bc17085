"""Quantising a tiny model, loading it in transformers, and comparing it with the original."""

import contextlib
import functools
import io
import shutil

import torch
from transformers import PreTrainedModel

import restride as rs
from architectures import tiny
from restride.checkpoints.architectures import architecture_of
from restride.checkpoints.loaders import WillNotLoadError


class Original:
    """A tiny model that is saved in a folder, with its outputs and its weights."""

    def __init__(self, model_type, folder):
        self.folder = folder
        tiny.tiny_model(model_type).save_pretrained(folder / "plain")
        # Qwen2.5-Omni's own from_pretrained needs a file of voices, and cannot return the report of missing keys.
        self.load = functools.partial(PreTrainedModel.from_pretrained.__func__, tiny.main_class(model_type))
        model = self.load(folder / "plain")
        self.architecture = architecture_of(model.config.to_dict())
        self.outputs = tiny.outputs_of(model)
        self.weights = model.state_dict()

    def quantize(self, preset, loader=None):
        """Tiny models have some narrow matrices, so this leaves the modules that a refusal lists, as a user would."""
        output = self.folder / "quantized"
        shutil.rmtree(output, ignore_errors=True)
        try:
            rs.quantize_model(self.folder / "plain", output, preset, loader=loader)
        except WillNotLoadError as error:
            affected = {module for incompatibility in error.incompatibilities for module in incompatibility.modules}
            stored = rs.load(self.folder / "plain").keys()
            fused = {each for module in affected for each in self.architecture.fused_with(module)}
            ignore = [module for module in fused if f"{module}.weight" in stored]
            rs.quantize_model(self.folder / "plain", output, preset, loader=loader, ignore=ignore)
        return output

    def check(self, output, preset):
        """Raise unless the quantised model loads whole, with weights and outputs near the original's."""
        with contextlib.redirect_stderr(io.StringIO()):  # compressed-tensors' progress bars
            model, report = self.load(output, output_loading_info=True)
        assert not any(report.values()), report
        outputs = tiny.outputs_of(model)  # which also makes transformers decode the weights
        # Rounding a normal distribution to 4 bits leaves an error of about 0.12, and to an f8 of about 0.03.
        most_error = 0.16 if "4" in preset else 0.04
        loaded = model.state_dict()
        for name, weight in self.weights.items():
            is_unstacked = self.architecture.pattern_of(name) in self.architecture.unstacked
            if weight.is_floating_point() and weight.isfinite().all() and not is_unstacked:
                assert _error(loaded[name], weight) <= most_error, f"{name} is off by {_error(loaded[name], weight)}"
        assert _error(outputs, self.outputs) <= 4 * most_error, (
            f"The outputs are off by {_error(outputs, self.outputs)}"
        )


def _error(got, want):
    with torch.no_grad():
        return float((got.float() - want.float()).norm() / want.float().norm().clamp(min=1e-30))
