"""A model's Linear weights, quantised straight into the tensors of a compressed-tensors checkpoint."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from restride.blocks import ceil_div
from restride.checkpoints.architectures import Architecture, architecture_of, model_types
from restride.checkpoints.conventions import quantization_of
from restride.checkpoints.loaders import check_loads
from restride.checkpoints.model import CONFIG, Model, with_dtype
from restride.checkpoints.module_lists import ignore_list, listed
from restride.checkpoints.peaks import peak_of
from restride.checkpoints.presets import Preset, config_of
from restride.checkpoints.rewriting import Rewriting
from restride.checkpoints.selection import (
    IGNORE,
    TARGETS,
    Recipe,
    Selection,
    Shapes,
    check_selection,
    matrices_in,
    select,
)
from restride.checkpoints.sources import SourceTensor, source_tensors
from restride.checkpoints.weights import packed_down
from restride.dtypes import DTYPES, DType, as_dtype
from restride.errors import FileError, LayoutError, Option
from restride.files.describing import Description, layout_of
from restride.files.reading import MappedTensor
from restride.files.writing import Batch, Job
from restride.floats import largest
from restride.layout import Layout
from restride.ops.contiguous import ascontiguous
from restride.ops.padding import empty
from restride.ops.quantize import dequantize, quantize
from restride.ops.reorder import reorder
from restride.ops.slices import take
from restride.problem.quantizing import checked_groups, scale_shape
from restride.problem.schemes import LEAST_GLOBAL_SCALE, Scheme, parse_scheme
from restride.quantized import Quantized
from restride.support.texts import excerpt
from restride.tensor import Tensor

_SAMPLE = 1 << 18  # elements of a weight, in rows from all over it, on which its noise is measured


def quantizing(model: Model, recipe: Recipe) -> Rewriting:
    if (config := model.settings()) is None:
        raise FileError(
            f"{model.path} has no {CONFIG}, in which a loader would find the scheme. Give a model's folder."
        )
    if quantization_of(model) is not None or model.contents.quantized:
        raise LayoutError(f"{model.path} is already quantised. Get it back with 'restride dequantize' first.")
    architecture = _architecture(config, recipe)
    tensors = source_tensors(model.contents.entries, architecture)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    presets, left = selection = select(shapes, architecture, recipe)
    check_selection(shapes, architecture, recipe, selection)
    check_loads(shapes, architecture, recipe, selection)

    @functools.cache
    def peak(module: str) -> float:
        return peak_of(tensors[f"{module}.weight"].open())

    plan, sharing = Rewriting(model), _sharing_global_scales(presets, shapes, architecture)
    for name, tensor in tensors.items():
        if name in left:
            _keep(plan, name, tensor, left[name])
            continue
        module = name.removesuffix(".weight")
        peaks = functools.partial(map, peak, sharing[module])
        plan.add(tensor.entry, name, _batch(name, tensor, presets[module], peaks, plan.snr))
        plan.changed.append(name)
    if any(preset.needs_bf16 for preset in presets.values()):
        config = with_dtype(config, DTYPES["bf16"])
    plan.settings[CONFIG] = config | {"quantization_config": config_for(selection, shapes, architecture)}
    return plan


def _keep(plan: Rewriting, name: str, tensor: SourceTensor, reason: str) -> None:
    if tensor.window is None:
        plan.keep(tensor.entry, reason)
        return
    layout = Layout(tensor.shape, dtype=layout_of(tensor.entry, Description()).dtype)
    plan.add(tensor.entry, name, Job(lambda: MappedTensor(tensor.open()), layout))
    plan.left[name] = reason


def _architecture(config: Mapping[str, Any], recipe: Recipe) -> Architecture:
    if found := architecture_of(config):
        return found
    model_type = excerpt(str(config.get("model_type")))
    if not recipe.targets:
        with_text = " with this text_config" * (model_type in model_types())
        raise LayoutError(
            f"The architecture {model_type!r}{with_text} is unknown, and a checkpoint does not say which of its "
            "matrices belong to Linear modules. Name those with ",
            Option(TARGETS, "'*.q_proj'"),
            " and so on.",
        )
    return Architecture(model_type)


def _sharing_global_scales(
    presets: Mapping[str, Preset], shapes: Shapes, architecture: Architecture
) -> dict[str, list[str]]:
    """Map each module to those that a server may fuse it with. In an unknown architecture that is any sibling."""
    groups = defaultdict[object, list[str]](list)
    for module, preset in presets.items():
        if architecture.role_of(module):
            groups[architecture.fused_name(module) or module, preset].append(module)
        else:
            groups[module.rpartition(".")[0], shapes[f"{module}.weight"][1], preset].append(module)
    return {module: group for group in groups.values() for module in group}


def config_for(selection: Selection, shapes: Shapes, architecture: Architecture) -> dict[str, Any]:
    presets = selection.presets
    by_preset = defaultdict[Preset, list[str]](list)
    # transformers reads the experts by the first group that has an expression with the word "experts" in it.
    for module in sorted(presets, key=lambda module: architecture.role_of(module) != "expert"):
        by_preset[presets[module]].append(module)
    if len(by_preset) == 1 and architecture.roles:
        targets = {preset: ["Linear"] for preset in by_preset}
    else:
        matrices = matrices_in(shapes).keys()
        targets = {preset: listed(own, matrices - own, architecture) for preset, own in by_preset.items()}
    skipped = dict[str, None]()
    for name in selection.left:
        module = name.rpartition(".")[0]
        if len(shapes[name]) > 1 and architecture.role_of(module) == "stacked":
            skipped[module] = None
        elif len(shapes[name]) == 2:
            skipped[name.removesuffix(".weight")] = None
    return config_of(targets, ignore_list(skipped, presets, architecture))


def _batch(
    name: str, tensor: SourceTensor, preset: Preset, peaks: Callable[[], Iterable[float]], snr: dict[str, float]
) -> Batch:
    """`peaks` gives the largest magnitudes of the weights that share this one's global scale."""
    entry = tensor.entry
    source = layout_of(entry, Description())
    fix = " Leave it as it is with ", Option(IGNORE, repr(excerpt(name.removesuffix(".weight")))), "."
    if source.dtype not in ("f32", "bf16", "f16") or not source.size:
        raise LayoutError(f"{entry} is {source}, and no matrix of f32, bf16 or f16 to quantise.", *fix)
    scheme, groups, layouts = _storage(tensor.shape, source.dtype, preset)

    def run(outputs: Mapping[str, Tensor]) -> None:
        x, stored = tensor.open(), {suffix: outputs[name + suffix] for suffix in layouts}
        peak = float(np.max([*peaks()])) if scheme.has_global_scale else 0
        if not (math.isfinite(peak) and _is_finite(q := _quantized(x, scheme, groups, stored, peak))):
            raise FileError(f"{entry}, or a weight that is fused with it, holds NaN or infinity.", *fix)
        snr[name] = _snr(x, q)
        _finish(q, stored, preset)

    return Batch({name + suffix: layout for suffix, layout in layouts.items()}, run)


@functools.lru_cache  # A mixture has tens of thousands of weights, in a few shapes.
def _storage(
    shape: tuple[int, ...], dtype: DType, preset: Preset
) -> tuple[Scheme, tuple[int, ...], Mapping[str, Layout]]:
    """Return a weight's scheme, its group shape, and the layouts of its stored tensors by the suffix of their names."""
    scheme = parse_scheme(preset.scheme.format(T=dtype))
    groups = checked_groups(preset.group_shape, shape, scheme)
    extents = scale_shape(shape, groups)
    values = Layout(shape, dtype=scheme.values)
    layouts = {"_packed": values._reinterpreted(as_dtype(preset.words))} if preset.words else {"": values}
    layouts["_scale"] = Layout(extents, dtype="u8" if scheme.scale == "e8m0" else scheme.scale)
    if preset.words == "s32":
        layouts["_shape"] = Layout(2, dtype="s64")
    if scheme.finds_zero_point:
        layouts["_zero_point"] = Layout((ceil_div(shape[0] * scheme.values.bits, 32), extents[1]), dtype="s32")
    if scheme.has_global_scale:
        layouts["_global_scale"] = Layout(1)
    return scheme, groups, layouts


def _quantized(
    x: Tensor, scheme: Scheme, groups: tuple[int, ...], stored: Mapping[str, Tensor], peak: float
) -> Quantized:
    """Its values and scales are views of the stored tensors."""
    values, scale = (stored.get("_packed") or stored[""]).view(scheme.values), stored["_scale"].view(scheme.scale)
    points = empty(Layout(scale.shape, dtype=scheme.values)) if scheme.finds_zero_point else None
    overall = None
    if scheme.has_global_scale:
        overall = float(np.float32(peak) / np.float32(scheme.reach * largest(scheme.scale)))
        overall = max(overall, LEAST_GLOBAL_SCALE) if peak else 1
    out = Quantized(values, scale, scheme.text, group_shape=groups, zero_point=points, global_scale=overall)
    return quantize(x, scheme.text, global_scale=overall, out=out)


def _is_finite(q: Quantized) -> bool:
    """A group that holds NaN or infinity has a scale that is NaN, or too large to decode."""
    top, scheme = float(ascontiguous(q.scale, "f32").max()), parse_scheme(q.scheme)
    return top * scheme.reach <= largest(DTYPES["f32"])


def _finish(q: Quantized, stored: Mapping[str, Tensor], preset: Preset) -> None:
    """Packed integers are stored with half their range added, which flips the top bit of each."""
    bits = q.values.dtype.bits
    if preset.words == "s32":
        stored["_shape"].data[:] = q.shape
        stored["_packed"].view("u8").data[:] ^= 0x88 if bits == 4 else 0x80
    if q.zero_point is not None:
        reorder(q.zero_point, out=packed_down(stored["_zero_point"], bits, q.shape[0]), dst_zero_point=1 << bits - 1)
    if q.global_scale is not None:
        stored["_global_scale"].data[:] = np.float32(1) / q.global_scale.unpack()


def _snr(x: Tensor, q: Quantized) -> float:
    """In dB."""
    (count, cols), (height, width) = x.shape, q.group_shape
    rows = np.linspace(0, count - 1, min(count, ceil_div(_SAMPLE, cols))).round().astype(np.int64)
    scale, points = (part and take(part, rows // height) for part in (q.scale, q.zero_point))
    sample = Quantized(
        take(q.values, rows), scale, q.scheme, group_shape=(1, width), zero_point=points, global_scale=q.global_scale
    )
    want = take(x, rows, dtype="f32").data
    with np.errstate(all="ignore"):
        signal, noise = (np.square(each).sum(dtype=np.float64) for each in (want, dequantize(sample) - want))
        return float(10 * np.log10(signal / noise)) if noise else math.inf
