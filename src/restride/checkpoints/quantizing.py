"""A model's Linear weights, quantised straight into the tensors of a compressed-tensors checkpoint."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from restride.blocks import ceil_div
from restride.checkpoints import loaders, modules
from restride.checkpoints.conventions import quantization_of
from restride.checkpoints.model import CONFIG, Model
from restride.checkpoints.peaks import peak_of
from restride.checkpoints.presets import Preset, config_of
from restride.checkpoints.rewriting import Rewriting
from restride.checkpoints.weights import packed_down
from restride.dtypes import DTYPES, as_dtype
from restride.errors import FileError, LayoutError
from restride.files.describing import Description, layout_of
from restride.files.entry import Entry
from restride.files.reading import source_of
from restride.files.writing import Batch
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
from restride.tensor import Tensor
from restride.texts import excerpt

_SAMPLE = 1 << 18  # elements of a weight, in rows from all over it, on which its noise is measured


def quantizing(model: Model, preset: Preset, ignore: Sequence[str]) -> Rewriting:
    if (config := model.settings()) is None:
        raise FileError(
            f"{model.path} has no {CONFIG}, in which a loader would find the scheme. Give a model's folder."
        )
    if quantization_of(model) is not None or model.contents.quantized:
        raise LayoutError(f"{model.path} is already quantised. Get it back with 'restride dequantize' first.")
    plan, entries, skipped = Rewriting(model), model.contents.entries, list[str]()
    ignored, chosen = modules.matched(ignore, entries), dict[str, Entry]()
    for name, entry in entries.items():
        module, _, leaf = name.rpartition(".")
        shape = entry.note.layout.shape if entry.note else entry.shape or ()
        if leaf != "weight" or len(shape) != 2 or not module:
            plan.keep(entry, "not a Linear's weight" if len(shape) > 1 else "a vector or a number")
        elif reason := "ignored" if name in ignored else modules.reason_to_leave(module, shape[0], config):
            plan.keep(entry, reason)
            skipped.append(module)
        else:
            chosen[module] = entry
    if not chosen:
        reasons = ", ".join(dict.fromkeys(plan.left.values()))
        raise LayoutError(f"{model.path} has no Linear weight to quantise. Each of its tensors is: {reasons}.")

    @functools.cache
    def peak(module: str) -> float:
        return peak_of(source_of(chosen[module]).tensor)

    for module, entry in chosen.items():
        fused = [each for each in modules.fused_with(module) if each in chosen]
        plan.add(entry, entry.name, _batch(entry, preset, functools.partial(map, peak, fused), plan.snr))
        plan.changed.append(entry.name)
    plan.settings[CONFIG] = config | {"quantization_config": config_of(preset, loaders.ignore_list(skipped, chosen))}
    loaders.warn_of_transformers(preset, skipped, chosen, all(entry.dtype == "bf16" for entry in chosen.values()))
    return plan


def _batch(entry: Entry, preset: Preset, peaks: Callable[[], Iterable[float]], snr: dict[str, float]) -> Batch:
    """`peaks` gives the largest magnitudes of the weights that share this one's global scale."""
    source, name = layout_of(entry, Description()), entry.name
    mend = f"Leave it as it is with --ignore '{excerpt(name.removesuffix('.weight'))}'"
    if source.dtype not in ("f32", "bf16", "f16") or not source.size:
        raise LayoutError(f"{entry} is {source}, and no matrix of f32, bf16 or f16 to quantise. {mend}.")
    scheme, (rows, cols) = parse_scheme(preset.scheme.format(T=source.dtype)), source.shape
    if preset.group_shape[0] == 1 and cols % preset.group_shape[1]:
        raise LayoutError(
            f"{entry} has {cols} columns, which the groups of {preset.group_shape[1]} in {preset.name} do not divide, "
            f"so no loader would take it. {mend}, or choose another preset, such as FP8_DYNAMIC."
        )
    groups = checked_groups(preset.group_shape, source.shape, scheme)
    extents, values = scale_shape(source.shape, groups), Layout(source.shape, dtype=scheme.values)
    layouts = {"_packed": values._viewed(as_dtype(preset.words))} if preset.words else {"": values}
    layouts["_scale"] = Layout(extents, dtype="u8" if scheme.scale == "e8m0" else scheme.scale)
    if preset.words == "s32":
        layouts["_shape"] = Layout(2, dtype="s64")
    if scheme.finds_zero_point:
        layouts["_zero_point"] = Layout((ceil_div(rows * scheme.values.bits, 32), extents[1]), dtype="s32")
    if scheme.has_global_scale:
        layouts["_global_scale"] = Layout(1)

    def run(outputs: Mapping[str, Tensor]) -> None:
        x, stored = source_of(entry).tensor, {suffix: outputs[name + suffix] for suffix in layouts}
        peak = float(np.max([*peaks()])) if scheme.has_global_scale else 0
        if not (math.isfinite(peak) and _is_finite(q := _quantized(x, scheme, groups, stored, peak))):
            raise FileError(f"{entry}, or a weight that is fused with it, holds NaN or infinity. {mend}.")
        snr[name] = _snr(x, q)
        _finish(q, stored, preset)

    return Batch({name + suffix: layout for suffix, layout in layouts.items()}, run)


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
