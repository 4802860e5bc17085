"""`restride diff`."""

from __future__ import annotations

import dataclasses
import math
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from restride.checkpoints.comparing import decode_models
from restride.checkpoints.hub import resolve_model_path
from restride.checkpoints.model import CONFIG
from restride.cli import inputs
from restride.cli.check import padding_facts
from restride.cli.inputs import (
    AllowTrailing,
    AsBytes,
    Atol,
    From,
    GroupShape,
    Name,
    Pitch,
    Scale,
    ScaleAxis,
    ScaleTensor,
    ScaleType,
    Shape,
    SkipBytes,
    StoredType,
    ZeroPoint,
)
from restride.cli.options import AsJson, Axes
from restride.cli.output import Exit, print_json, progress_bar, with_progress
from restride.errors import FileError, LayoutError
from restride.files.describing import Description, axes_of, layout_of
from restride.files.entry import TensorEntry
from restride.files.pasted_lines import check_type_is_known, quantization_of
from restride.files.reading import bytes_of, contents_of, map_tensor_or_quantized, select_entry
from restride.files.truncation import check_intact
from restride.inspect.diff import Difference, Mismatch, compare
from restride.layout import Layout
from restride.notation import is_full_layout
from restride.notation.tags import LETTERS
from restride.quantized import Quantized
from restride.support.texts import escaped
from restride.tensor import Tensor


def diff(
    got: Annotated[Path, typer.Argument(help="The file to judge.")],
    ref: Annotated[str, typer.Argument(help="The reference. For a model's folder, it may be a Hugging Face id.")],
    source: From = None,
    shape: Shape = None,
    dtype: StoredType = None,
    axes: Axes = None,
    pitch: Pitch = None,
    skip_bytes: SkipBytes = 0,
    allow_trailing: AllowTrailing = False,
    as_bytes: AsBytes = False,
    scale: Scale = None,
    scale_tensor: ScaleTensor = None,
    scale_dtype: ScaleType = None,
    zero_point: ZeroPoint = None,
    scale_axis: ScaleAxis = None,
    group_shape: GroupShape = None,
    ref_from: Annotated[str | None, typer.Option(metavar="LAYOUT", help="The reference's whole layout.")] = None,
    tensor: Name = None,
    atol: Atol = 0,
    rtol: Annotated[float, typer.Option(help="The tolerance relative to the reference's value.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Compare two files by logical index, whatever their layouts and types. Exit 1 if they differ.

    Two checkpoints are compared tensor by tensor. Quantised weights are decoded first, and the report on two models
    has a line for each tensor with its signal-to-noise ratio, worst first.

    Example: restride diff out.bin ref.npy --from 'f16[1,85,20,20]:tensorrt:CHW16' --atol 1e-3
    """
    ref_path = resolve_model_path(ref) if os.path.exists(got / CONFIG) else Path(ref)
    said = inputs.description(source, shape, dtype, axes, pitch, skip_bytes, allow_trailing, as_bytes)
    terms = {"src_scale": scale, "src_zero_point": zero_point}
    numbers = inputs.Numbers(terms, scale_axis, group_shape, scale_tensor, scale_dtype)
    ours = contents_of(got, said if shape or not source or is_full_layout(source) else Description(as_bytes=as_bytes))
    is_described = ref_from or numbers.are_given or said != Description()
    theirs = contents_of(ref_path, Description(ref_from, axes=axes))
    models = None if is_described else decode_models((got, ours), (ref_path, theirs))
    ours, theirs = models or (ours, theirs)
    if not (is_described or tensor is not None or ours.is_single_tensor or theirs.is_single_tensor):
        results = _compare_checkpoints([(got, ours.members), (ref_path, theirs.members)], atol, rtol)
        raise typer.Exit(_report(results, are_models=models is not None, as_json=as_json))
    name = None if ours.is_single_tensor else tensor
    entry = select_entry(ours, name, got)
    reference = inputs.reference(ref_path, tensor, ref_from, axes, judged=ours, contents=theirs)
    want = _in_order(*reference, axes_of(entry, said))
    if (
        said.shape is None
        and entry.layout_metadata is None
        and (entry.shape is None or (source and not is_full_layout(source)))
    ):
        said = dataclasses.replace(said, shape=want.shape)  # the two must have one shape anyway
        entry = select_entry(contents_of(got, said), name, got)
    elif entry.type_name == "text" and not source and entry.shape != want.shape:
        raise LayoutError(
            f"{entry} is numbers in text, which do not say how they lie in the shape {want.shape}. Give a format with "
            f"--from, such as {LETTERS[: len(want.shape)]} for row-major."
        )
    layout = layout_of(entry, said)
    check_type_is_known(entry, said, layout)
    if numbers.dequantises or not _are_codes_alike(layout, source, want, ref_from):
        numbers = numbers.with_stated("src", quantization_of(source, layout))
        want = inputs.real_values(want, ref_from)
    judged, options = map_tensor_or_quantized(entry, said), numbers.options(got, entry, layout)
    with progress_bar("Comparing") as progress:
        found = compare(judged, want, atol, rtol, options, progress)
    check_intact()
    if not found.size:
        raise _nothing_compared(got, ref_path)
    if as_json:
        print_json(_facts(found))
    else:
        print(found)
    raise typer.Exit(Exit.FINE if found.ok else Exit.FAILED)


def _are_codes_alike(got: Layout, source: str | None, want: Tensor | Quantized, ref_from: str | None) -> bool:
    """Whether both files hold one type, and no pasted lines give them different scales or zero points."""
    if isinstance(want, Quantized) or want.dtype is not got.dtype:
        return False
    return len({quantization_of(source, got), quantization_of(ref_from, want.layout)} - {None}) < 2


def _nothing_compared(got: Path, ref: Path, reason: str = "") -> FileError:
    reason = reason or "Neither holds a tensor with any elements. Check that they are the files you meant."
    return FileError(f"Nothing in {got} was compared with {ref}. {reason}")


def _in_order(want: Tensor | Quantized, own: str | None, axes: str | None) -> Tensor | Quantized:
    """The reference, whose dims are called `own`, with them in the order of `axes`."""
    if own is None or axes is None or isinstance(want, Quantized):
        return want
    if sorted(own) != sorted(axes):
        raise LayoutError(f"The dims are called {axes!r}, but those of the reference {own!r}. Use the same letters.")
    return Tensor(want._memory, want.layout.transpose([own.index(letter) for letter in axes]), exact=False)


def _compared(entries: list[TensorEntry], atol: float, rtol: float) -> Difference | str:
    if refusal := entries[0].refusal or entries[1].refusal:
        return refusal
    if not all(entry.dtype for entry in entries):  # of a type that we lack, only the bytes can be compared
        got, want = (f"{entry.type_name}{list(entry.shape or ())}" for entry in entries)
        if got != want:
            return f"The types differ: got {got}, want {want}."
        return compare(bytes_of(entries[0]), bytes_of(entries[1]), 0, 0, {})
    a = map_tensor_or_quantized(entries[0])
    b = _in_order(
        map_tensor_or_quantized(entries[1]), axes_of(entries[1], Description()), axes_of(entries[0], Description())
    )
    return compare(a, b, atol, rtol, {}) if a.shape == b.shape else f"The shapes differ: got {a.shape}, want {b.shape}."


def _compare_checkpoints(
    sides: list[tuple[Path, dict[str, TensorEntry]]], atol: float, rtol: float
) -> dict[str, Difference | str]:
    """Map each tensor's name to its difference, or to the reason why it cannot be compared."""

    def compared(name: str) -> Difference | str:
        if len(having := [path for path, members in sides if name in members]) == 1:
            return f"It is only in {escaped(having[0])}."
        return _compared([members[name] for _, members in sides], atol, rtol)

    names = list(dict.fromkeys(name for _, members in sides for name in members))
    entries = [entry for _, members in sides for entry in members.values()]
    if not any(entry.nbytes and not entry.refusal for entry in entries):
        refusal = next((entry.refusal for entry in entries if entry.refusal), "")
        raise _nothing_compared(sides[0][0], sides[1][0], refusal)
    results = {name: compared(name) for name in with_progress(names, "Comparing")}
    check_intact()
    return results


def _report(results: dict[str, Difference | str], *, are_models: bool, as_json: bool) -> Exit:
    if are_models:
        results = dict(sorted(results.items(), key=lambda item: _rank(item[1])))
    bad = [name for name, found in results.items() if isinstance(found, str) or not found.ok]
    if as_json:
        each = {name: {"ok": False, "reason": r} if isinstance(r, str) else _facts(r) for name, r in results.items()}
        print_json({"ok": not bad, "tensors": each})
        return Exit.FAILED if bad else Exit.FINE
    are_identical = all(isinstance(found, Difference) and not found.worst for found in results.values())
    if are_models and not are_identical:
        print(*(_line(name, found) for name, found in results.items()), sep="\n")
    else:
        for name in bad:
            print(f"{escaped(name)}: {results[name]}")
    print(f"{len(bad)} of {len(results)} tensors differ." if bad else f"All {len(results)} tensors agree.")
    return Exit.FAILED if bad else Exit.FINE


def _rank(found: Difference | str) -> tuple[bool, float]:
    """Order from worst to best: tensors that cannot be compared, then by signal-to-noise ratio with NaN first."""
    if isinstance(found, str):
        return False, 0
    return True, -math.inf if math.isnan(found.snr) else found.snr


def _line(name: str, found: Difference | str) -> str:
    if isinstance(found, str):
        return f"{'':9}  {escaped(name)}: {found}"
    if not found.worst:
        verdict = "equal"
    elif found.ok:
        verdict = f"within the tolerance, off by up to {found.max_error:.3g}"
    else:
        verdict = f"{found.count} of {found.size} differ, by up to {found.max_error:.3g}"
    return f"{found.snr:6.1f} dB  {escaped(name)}: {verdict}"


def _facts(found: Difference) -> dict[str, Any]:
    def told(mismatch: Mismatch) -> dict[str, Any]:
        return {"index": mismatch.at, "got": mismatch.got, "want": mismatch.want, "error": mismatch.error}

    return {
        "ok": found.ok,
        "size": found.size,
        "count": found.count,
        "max_error": found.max_error,
        "cosine": found.cosine,
        "snr": found.snr,
        "worst": found.worst and told(found.worst),
        "first": list(map(told, found.first)),
        "padding": {side: padding_facts(report) for side, report in found.padding.items()},
    }
