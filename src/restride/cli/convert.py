"""`restride convert`."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from restride.checkpoints.model import Model
from restride.checkpoints.rewriting import RewritePlan
from restride.cli import inputs
from restride.cli.inputs import (
    AllowTrailing,
    AsBytes,
    Fill,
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
from restride.cli.options import AsJson, Axes, Force, TargetFormat, TargetType
from restride.cli.output import print_json, progress_bar
from restride.dtypes import as_dtype
from restride.errors import LayoutError, using_flags
from restride.files.describing import Description, axes_of, layout_from_format, layout_of
from restride.files.dirty_padding import warn_of_dirty_padding
from restride.files.entry import Contents, TensorEntry
from restride.files.fill_arguments import check_fill_is_not_for_gaps, parse_fill
from restride.files.packing import plan_packing
from restride.files.pasted_lines import check_type_is_known, quantization_of
from restride.files.quantized import QUANTIZED_KEY
from restride.files.reading import contents_of, map_tensor, select_entry
from restride.files.writing import Job, write
from restride.support.atomic import check_free
from restride.support.texts import escaped

Rules = Annotated[list[str] | None, typer.Option(metavar="GLOB=FORMAT", help="Pack these tensors of a checkpoint.")]
ToPitch = Annotated[list[str] | None, inputs.pitch_option("output")]


def convert(
    file: Annotated[Path, typer.Argument(help="A tensor, a checkpoint, a model's folder, or a raw dump.")],
    output: Annotated[
        Path,
        typer.Option("-o", "--output", help="A .npy, a .safetensors, any other name for raw, or for a model a folder."),
    ],
    source: From = None,
    shape: Shape = None,
    dtype: StoredType = None,
    axes: Axes = None,
    pitch: Pitch = None,
    skip_bytes: SkipBytes = 0,
    allow_trailing: AllowTrailing = False,
    as_bytes: AsBytes = False,
    tensor: Name = None,
    scale: Scale = None,
    scale_tensor: ScaleTensor = None,
    scale_dtype: ScaleType = None,
    zero_point: ZeroPoint = None,
    target: TargetFormat = None,
    to_dtype: TargetType = None,
    to_pitch: ToPitch = None,
    to_scale: Annotated[str | None, typer.Option(metavar="N|FILE", help="Quantise: divide by this.")] = None,
    to_zero_point: Annotated[str | None, typer.Option(metavar="N|FILE", help="Add this after rounding.")] = None,
    scale_axis: ScaleAxis = None,
    group_shape: GroupShape = None,
    fill: Fill = None,
    pack: Rules = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Leave these tensors as they are.")] = None,
    unpack: Annotated[bool, typer.Option("--unpack", help="Make a checkpoint's packed tensors row-major.")] = False,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Convert a file to another layout and type, or pack the tensors of a checkpoint.

    \b
    Examples:
      restride convert out.bin --from 's8[1,85,20,20]:tensorrt:CHW32' --scale 0.02 -o out.npy
      restride convert model/ --tensor w --scale-tensor w_scale --group-shape 128,128 -o w.npy
      restride convert in.npy --to nChw16c -o in.bin
      restride convert rgb.npy --axes hwc --to-pitch h=1536 -o frame.bin
      restride convert m.safetensors -o p.safetensors --pack '*.conv*.weight=OIhw16i16o'
      restride convert packed-model/ -o model/ --unpack
    """
    said = inputs.description(source, shape, dtype, axes, pitch, skip_bytes, allow_trailing, as_bytes)
    contents = contents_of(file, said)
    is_whole = bool(pack or skip or (unpack and not contents.is_single_tensor))
    if not (is_whole and contents.shards):
        check_free(output, overwrite=force)
    terms = {"src_scale": scale, "src_zero_point": zero_point, "dst_scale": to_scale, "dst_zero_point": to_zero_point}
    numbers, metadata = inputs.Numbers(terms, scale_axis, group_shape, scale_tensor, scale_dtype), contents.metadata
    jobs: Job | dict[str, Job | TensorEntry]

    if is_whole:
        for_one = [source, shape, dtype, pitch, skip_bytes, allow_trailing, tensor, target, to_dtype, to_pitch]
        if any([*for_one, as_bytes, numbers.are_given]):
            raise LayoutError(
                "--pack, --skip and --unpack take a whole checkpoint. Leave out the flags for one tensor."
            )
        _check_checkpoints(file, contents, output, bool(pack or unpack))
        if not pack and (fill or axes):
            raise LayoutError("--fill and --axes describe what --pack writes, and --unpack drops both. Leave them out.")
        jobs = plan_packing(contents, list(map(_rule, pack or [])), skip or [], unpack=unpack, axes=axes, fill=fill)
        if not (pack or any(isinstance(job, Job) for job in jobs.values())):
            raise _nothing_to_unpack(file)
        if contents.shards and output.suffix.lower() != ".safetensors":
            return _rewrite(file, output, jobs, force, as_json)
    else:
        if unpack and target:
            raise LayoutError("--unpack means row-major, which contradicts --to. Give one of them.")
        entry = select_entry(contents, tensor, file)
        if len(contents.entries) > 1 and output.exists() and any(map(output.samefile, [file, *contents.shards])):
            raise LayoutError(
                f"Writing {entry.name!r} over {file} would delete its other tensors. Write elsewhere, or use --pack."
            )
        if unpack and entry.layout_metadata is None and source is None:
            raise _nothing_to_unpack(file)
        job = _job(file, entry, said, numbers, _Target(target, to_dtype, to_pitch, fill))
        jobs = replace(job, axes=None) if unpack else job
        metadata = metadata and ({key: text for key, text in metadata.items() if key != QUANTIZED_KEY} or None)
        warn_of_dirty_padding(entry, said, [job.options["fill"], job.options.get("src_zero_point")])

    keeps_name = not contents.is_single_tensor and output.suffix.lower() == ".safetensors"
    named = {entry.name: jobs} if isinstance(jobs, Job) and keeps_name else jobs
    with progress_bar("Converting") as progress:
        sources = [file, *contents.shards, *(Path(text) for text in terms.values() if text)]
        write(output, named, overwrite=force, sources=sources, metadata=metadata, progress=progress)
    return _report(output, jobs, contents, as_json)


class _Target(NamedTuple):
    """The flags that describe the output, as they were typed."""

    format: str | None
    dtype: str | None
    pitch: list[str] | None
    fill: str | None


def _job(file: Path, entry: TensorEntry, said: Description, numbers: inputs.Numbers, target: _Target) -> Job:
    """Plan the conversion of one tensor."""
    src = layout_of(entry, said)
    axes = axes_of(entry, said)
    if numbers.quantises and not target.dtype:
        raise LayoutError("--to-scale and --to-zero-point need the type to quantise to. Add --to-dtype, such as s8.")
    implied = "f32" if numbers.dequantises and src.dtype not in ("f64", "c64", "c128") else src.dtype
    with using_flags({"pitch=": "--to-pitch"}):
        dst = layout_from_format(
            target.format, src.shape, target.dtype or implied, axes, inputs.parse_pitch(target.pitch)
        )
    if target.dtype and as_dtype(target.dtype) is not dst.dtype:
        raise LayoutError(f"--to-dtype {target.dtype} contradicts --to {dst}. Give one of them.")
    if not target.dtype and dst.dtype != implied:
        raise LayoutError(f"--to {dst} changes the type from {implied}. If that is meant, add --to-dtype {dst.dtype}.")

    src_stated = quantization_of(said.format, src)
    dst_stated = quantization_of(target.format, dst)
    requantises = bool(src_stated and dst_stated and src_stated != dst_stated)
    reads_values = dst.dtype is not src.dtype or numbers.dequantises or numbers.quantises or requantises
    if reads_values:
        check_type_is_known(entry, said, src)
        is_between_integers = src.dtype.is_integer and dst.dtype.is_integer
        has_flags = numbers.dequantises or numbers.quantises
        if is_between_integers and bool(src_stated) != bool(dst_stated) and not has_flags:
            raise LayoutError(
                f"Only one of {src.dtype} and {dst.dtype} has a scale in its line, so either codes or real values may "
                "be meant. To convert the codes, delete qnt_type, zp and scale from the line. To convert the values, "
                f"give the other scale with {'--to-scale' if src_stated else '--scale'}, which may be 1."
            )
        numbers = numbers.with_stated("src", src_stated).with_stated("dst", dst_stated)

    options = numbers.options(file, entry, src, dst.dtype)
    options["fill"] = parse_fill(target.fill, dst.dtype)
    if options["fill"]:
        check_fill_is_not_for_gaps(dst)
    if target.fill is not None and not (target.format or target.pitch or said.format or src.is_padded):
        raise LayoutError("--fill is for padding, and a row-major output has none. Add --to, or leave --fill out.")
    return Job(functools.partial(map_tensor, entry, said), dst, options, axes=axes).check(src)


def _rewrite(model: Path, output: Path, jobs: dict[str, Job | TensorEntry], force: bool, as_json: bool) -> None:
    plan = RewritePlan(Model.open(model))
    for name, job in jobs.items():
        plan.add(plan.model.contents.entries[name], name, job)
    plan.check(output, overwrite=force)
    with progress_bar("Converting") as progress:
        plan.write(output, overwrite=force, progress=progress)
    _report(output, jobs, plan.model.contents, as_json)


def _nothing_to_unpack(file: Path) -> LayoutError:
    return LayoutError(
        f"No note in {file} names a tensor for --unpack. If another program packed it, or dropped the note, "
        "give a tensor's layout with --from."
    )


def _check_checkpoints(file: Path, contents: Contents, output: Path, has_work: bool) -> None:
    if len(contents.shards) > 1 and output.suffix.lower() == ".safetensors":
        raise LayoutError(
            f"{file} has {len(contents.shards)} shards, and so will the output. Give the name of a folder."
        )
    for path in contents.shards or (file, output):
        if path.suffix.lower() != ".safetensors":
            raise LayoutError(f"--pack and --unpack are for .safetensors files, not {path}. For one tensor, use --to.")
    if not has_work:
        raise LayoutError("--skip makes an exception to --pack or --unpack. Add one of them.")


def _rule(text: str) -> tuple[str, str]:
    pattern, _, format = text.strip("'\" ").partition("=")
    if not (pattern.strip() and format.strip()):
        raise LayoutError(f"--pack {text!r} is not a pattern and a format, as in '*.conv*.weight=OIhw16i16o'.")
    return pattern.strip(), format


def _report(output: Path, jobs: Job | dict[str, Job | TensorEntry], contents: Contents, as_json: bool) -> None:
    files = output.glob("*.safetensors") if output.is_dir() else [output]
    facts: dict[str, Any] = {"output": str(output), "bytes": sum(each.stat().st_size for each in files)}
    if isinstance(jobs, Job):
        facts["layout"] = summary = str(jobs.layout)
    else:
        facts["layouts"] = {name: str(job.layout) for name, job in jobs.items() if isinstance(job, Job)}
        facts["unchanged"] = len(contents.entries) - len(facts["layouts"])
        summary = f"{len(facts['layouts'])} tensors converted, {facts['unchanged']} unchanged"
    if as_json:
        print_json(facts)
    else:
        print(f"{escaped(output)}: {summary}, {facts['bytes']} bytes")
