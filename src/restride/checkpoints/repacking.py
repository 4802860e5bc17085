"""The plan that rewrites a GPTQ or AWQ checkpoint as compressed-tensors, with the same codes, scales and zero points.

All three formats compute `(code - zero_point) * scale` from unsigned codes, and differ only in where those lie:

                        codes                                       zero points
    GPTQ                [in / 8, out], 8 inputs to a word           [groups, out / 8], less 1 in the first format
    AWQ                 [in, out / 8], 8 interleaved outputs        [groups, out / 8], interleaved
    compressed-tensors  [out, in / 8], 8 inputs to a word           [out / 8, groups], left out if all are 8

The conventions give each weight as views, so repacking is one reorder for each tensor.

GPTQ lets the last group of a row be short, and compressed-tensors does not. Such groups are split, and each part keeps
its group's scale: 576 columns in groups of 128 become 9 groups of 64.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from restride.blocks import ceil_div
from restride.checkpoints.architectures import Architecture, Role, architecture_of
from restride.checkpoints.conventions import quantization_of
from restride.checkpoints.dequantizing import dequantizing
from restride.checkpoints.loaders import Fault, known_faults
from restride.checkpoints.model import CONFIG, Model
from restride.checkpoints.presets import PRESETS, Preset
from restride.checkpoints.quantizing import config_for
from restride.checkpoints.rewriting import Rewriting
from restride.checkpoints.selection import LOADER, Loader, Recipe, Selection
from restride.checkpoints.stored import StoredWeight, stored_weights
from restride.checkpoints.weights import Weight, packed_along, packed_down
from restride.dtypes import DType
from restride.errors import FileError, Option
from restride.files.writing import Batch
from restride.layout import Layout
from restride.ops.reorder import reorder
from restride.ops.slices import take
from restride.tensor import Tensor

_LEAST_SPLIT_GROUP = 32  # Servers have no kernels for smaller groups.
_PRESETS = {  # by the number of bits, and whether there are zero points
    (4, False): PRESETS["W4A16"],
    (4, True): PRESETS["W4A16_ASYM"],
    (8, False): PRESETS["W8A16"],
    (8, True): PRESETS["W4A16_ASYM"]._replace(name="W8A16_ASYM", scheme="int8,zero_point=1,scale={T}"),
}
_NOT_LINEAR: dict[Role | None, str] = {
    "conv1d": "a Conv1D",
    "embedding": "an embedding",
    "router": "a router of experts",
    "stacked": "experts that are stacked in one tensor",
    "other": "a module that is not a plain Linear",
}
_INSTEAD = "Serve the model as it is, or use 'restride dequantize' and then 'restride quantize', which rounds again."


class _Stored(NamedTuple):
    """How one weight is quantised."""

    rows: int
    cols: int
    bits: int
    group: int
    has_zero_points: bool
    scale_type: DType


def repacking(model: Model, loader: Loader | None) -> tuple[str, Rewriting]:
    """Return the name of the model's method of quantisation, and the plan that repacks it for `loader`, or for both."""
    if (config := model.settings()) is None:
        raise FileError(f"{model.path} has no {CONFIG}, which says how it is quantised. Give a model's folder.")
    weights = {weight.name.removesuffix(".weight"): weight for weight in stored_weights(model)}
    if not weights or not all(f"{module}.qweight" in weight.tensors for module, weight in weights.items()):
        fix = _INSTEAD if weights else "For a model in plain floats, use 'restride quantize'."
        raise FileError(f"{model.path} is not packed as GPTQ or AWQ, and only those can be repacked. {fix}")
    method, decoding = dequantizing(model, None)  # This refuses any tensor that the method does not account for.
    if decoding.dropped or _quantizes_activations(quantization_of(model) or {}):
        raise FileError(f"{model.path} quantises its activations too, which cannot be carried over. {_INSTEAD}")

    architecture = architecture_of(config) or Architecture(str(config.get("model_type")))
    stored = _described(model, weights, architecture)
    presets = _presets_for(model, stored)
    used = {name for weight in weights.values() for name in weight.tensors}
    plan = Rewriting(model, settings=dict(decoding.settings))
    shapes: dict[str, tuple[int, ...]] = {f"{module}.weight": (each.rows, each.cols) for module, each in stored.items()}
    for name, entry in model.contents.members.items():
        module, _, leaf = name.rpartition(".")
        if name not in used:
            plan.keep(entry, "not quantised")
            shapes[name] = entry.shape or ()
        elif leaf == "qweight":
            plan.add(entry, f"{module}.weight", _batch(weights[module], stored[module], presets[module]))
            plan.changed.append(f"{module}.weight")

    selection = Selection(presets, plan.left)
    stacked = sorted(module for module in presets if f"{module}.weight" not in decoding.changed)

    def faults_in(loader: Loader | None) -> list[Fault]:
        recipe = Recipe(None, loader=loader)
        faults = known_faults(shapes, architecture, recipe, selection)
        if stacked and recipe.serves("transformers"):
            faults.append(Fault("transformers needs these experts stacked in one tensor", stacked))
        return faults

    if faults := faults_in(loader):
        loaders: list[Loader] = ["transformers", "vllm"] if architecture.runs_in_vllm else ["transformers"]
        sound = next((each for each in loaders if not faults_in(each)), None)
        raise _refusal(model, faults, [f"For {sound} alone, use ", Option(LOADER, sound), "."] if sound else _INSTEAD)
    quantization = _with_heads(config_for(selection, shapes, architecture), presets)
    plan.settings[CONFIG] = {**(decoding.settings[CONFIG] or {}), "quantization_config": quantization}
    return method, plan


def _quantizes_activations(quantization: Mapping[str, Any]) -> bool:
    """These are the keys of GPTQModel and of AutoRound."""
    return bool(quantization.get("activation")) or quantization.get("act_bits") not in (None, 16, 32)


def _described(model: Model, weights: Mapping[str, StoredWeight], architecture: Architecture) -> dict[str, _Stored]:
    """Describe each module's weight, or refuse all those that compressed-tensors cannot hold."""
    is_tied = bool((model.settings() or {}).get("tie_word_embeddings"))
    stored = dict[str, _Stored]()
    obstacles = defaultdict[str, list[str]](list)
    for module, each in weights.items():
        weight = each.open()
        if (role := architecture.role_of(module)) in _NOT_LINEAR:
            obstacles[f"The loaders cannot read {_NOT_LINEAR[role]} in compressed-tensors"].append(module)
        elif is_tied and _is_output_head(module):
            obstacles["The output head is quantised, but the config ties it to the embedding"].append(module)
        elif obstacle := _obstacle_in(weight):
            obstacles[obstacle].append(module)
        else:
            assert isinstance(weight, Weight)
            bits = weight.values.dtype.bits
            has_zero_points = bool(np.any(weight.zero_point != 1 << (bits - 1)))
            rows, cols = weight.shape
            stored[module] = _Stored(rows, cols, bits, weight.groups[1], has_zero_points, weight.scale.dtype)
    if obstacles:
        raise _refusal(model, [*map(Fault._make, obstacles.items())], _INSTEAD)
    return stored


def _obstacle_in(weight: object) -> str | None:
    if not isinstance(weight, Weight) or weight.values.dtype not in ("u4", "u8") or weight.groups[0] != 1:
        return "compressed-tensors holds only 4-bit and 8-bit codes whose groups lie along the inputs"
    if weight.scale.dtype not in ("f16", "bf16", "f32"):
        return f"The loaders do not take scales in {weight.scale.dtype}"
    if weight.column_divisor is not None:
        return "compressed-tensors has no place for AWQ's scales of the activation (act.scales)"
    if weight.group_of is not None:
        return "compressed-tensors and vLLM no longer read groups in activation order (desc_act, with a shuffled g_idx)"
    return None


def _presets_for(model: Model, stored: Mapping[str, _Stored]) -> dict[str, Preset]:
    """Give one preset to all the weights that have the same bits and group size, since a server fuses some of them."""
    grouped = {(each.bits, each.group) for each in stored.values() if each.group < each.cols}
    families = defaultdict[tuple[int, int], list[str]](list)
    for module, each in stored.items():
        family = each.bits, each.group
        families[family if family in grouped else (each.bits, -1)].append(module)
    presets = dict[str, Preset]()
    for (bits, group), modules in families.items():
        split = group if group < 0 else math.gcd(group, *(stored[module].cols for module in modules))
        if split < min(group, _LEAST_SPLIT_GROUP):
            cause = (
                f"Groups of {group} leave a short last group, and no split of {_LEAST_SPLIT_GROUP} or more avoids it"
            )
            raise _refusal(model, [Fault(cause, [each for each in modules if stored[each].cols % group])], _INSTEAD)
        has_zero_points = any(stored[module].has_zero_points for module in modules)
        presets |= dict.fromkeys(modules, _PRESETS[bits, has_zero_points].in_groups_of(split))
    return presets


def _refusal(model: Model, faults: list[Fault], fix: object) -> FileError:
    return FileError(f"{model.path} cannot be repacked.\n", *[f"{fault}\n" for fault in faults], fix)


def _is_output_head(module: str) -> bool:
    return module.rpartition(".")[2] in ("lm_head", "embed_out")


def _with_heads(quantization: dict[str, Any], presets: Mapping[str, Preset]) -> dict[str, Any]:
    """Take a quantised output head out of `ignore`, and name it as a target, since vLLM's head is not a Linear."""
    if heads := list(filter(_is_output_head, presets)):
        quantization["ignore"] = [entry for entry in quantization["ignore"] if not _is_output_head(entry)]
        for group in quantization["config_groups"].values():
            group["targets"] += heads if group["targets"] == ["Linear"] else []
    return quantization


def _batch(source: StoredWeight, stored: _Stored, preset: Preset) -> Batch:
    rows, cols, bits = stored.rows, stored.cols, stored.bits
    width = preset.group_shape[1] if preset.group_shape[1] > 0 else cols
    source_groups = np.arange(0, cols, width) // stored.group  # for each new group, the one that it is a part of
    layouts = {
        "_packed": Layout((rows, ceil_div(cols * bits, 32)), dtype="s32"),
        "_scale": Layout((rows, len(source_groups)), dtype=stored.scale_type),
        "_shape": Layout(2, dtype="s64"),
    }
    if preset.has_zero_points:
        layouts["_zero_point"] = Layout((ceil_div(rows * bits, 32), len(source_groups)), dtype="s32")

    def run(outputs: Mapping[str, Tensor]) -> None:
        weight = source.open()
        assert isinstance(weight, Weight)
        out = {suffix: outputs[source.name + suffix] for suffix in layouts}
        reorder(weight.values, out=packed_along(out["_packed"], bits, cols))
        reorder(take(weight.scale, source_groups, axis=1), out=out["_scale"])
        out["_shape"].data[:] = rows, cols
        if preset.has_zero_points:
            points = np.broadcast_to(weight.zero_point, weight.scale.shape)[:, source_groups]
            reorder(points, out=packed_down(out["_zero_point"], bits, rows))

    return Batch({source.name + suffix: layout for suffix, layout in layouts.items()}, run)
