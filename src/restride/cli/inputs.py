"""The flags that say what a file holds, which several commands take alike."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer

from restride.dtypes import DType
from restride.errors import Flags, LayoutError, Option, using_flags
from restride.files.describing import Description, axes_of
from restride.files.entry import Contents, TensorEntry
from restride.files.pasted_lines import check_type_is_known, quantization_of
from restride.files.reading import contents_of, map_tensor_or_quantized, select_entry
from restride.files.scale_arguments import ScaleOptions, read_parameter
from restride.files.text_tables import parse_number
from restride.layout import Layout
from restride.notation.log_lines import Quantization
from restride.notation.text import parse_shape
from restride.ops.reorder import reorder
from restride.problem.parameters import checked_groups
from restride.quantized import Quantized
from restride.tensor import Tensor

FLAGS: Flags = {
    **{flag: flag for flag in ("--shape", "--dtype", "--axes")},
    **{f"{name}=": "--" + name.replace("_", "-") for name in ("axes", "pitch", "fill", "group_shape", "skip_bytes")},
    **{f"{name}=": "--" + name.replace("_", "-") for name in ("scheme", "group_size", "ignore", "targets", "loader")},
    "allow_trailing=True": "--allow-trailing",
    "as_bytes=True": "--as-bytes",
    "overwrite=True": "--force",
    "layout=": "--from",
    "name=": "--tensor",
    "restride.reorder": "--to-dtype",
    "src_scale": "--scale",
    "src_zero_point": "--zero-point",
    "dst_scale": "--to-scale",
    "dst_zero_point": "--to-zero-point",
}
"""For the options that errors name."""

_OF_REFERENCE: Flags = {
    "layout=": "--ref-from",
    **dict.fromkeys(["--shape", "--dtype", "allow_trailing=True", "as_bytes=True"]),
}


def pitch_option(whose: str) -> Any:
    return typer.Option(
        metavar="[DIM=]BYTES",
        help=f"Bytes from the start of one step along DIM to the start of the next, in the {whose}. With h=1536, rows "
        "start 1536 bytes apart. DIM is a letter or a number; by default h, or a matrix's slower dim.",
    )


From = Annotated[
    str | None,
    typer.Option("--from", metavar="LAYOUT", help="The file's whole layout, or its format with --shape and --dtype."),
]
Shape = Annotated[str | None, typer.Option(metavar="N,C,H,W", help="The logical shape.")]
StoredType = Annotated[str | None, typer.Option("--dtype", metavar="TYPE", help="The type that the file holds.")]
Pitch = Annotated[list[str] | None, pitch_option("file")]
SkipBytes = Annotated[int, typer.Option(metavar="N", help="Pass over a raw dump's header.")]
AllowTrailing = Annotated[bool, typer.Option("--allow-trailing", help="Ignore bytes after the tensor.")]
AsBytes = Annotated[bool, typer.Option("--as-bytes", help="Believe --from over the file's header and note.")]
Name = Annotated[str | None, typer.Option("--tensor", metavar="NAME", help="Which tensor of a checkpoint.")]
Scale = Annotated[str | None, typer.Option(metavar="N|FILE", help="Dequantise: multiply by this.")]
ScaleTensor = Annotated[
    str | None, typer.Option(metavar="NAME", help="Take the scales from this tensor of the checkpoint.")
]
ScaleType = Annotated[str | None, typer.Option(metavar="TYPE", help="What the scales' bytes are, such as e8m0.")]
ZeroPoint = Annotated[str | None, typer.Option(metavar="N|FILE", help="Subtract this first.")]
ScaleAxis = Annotated[int | None, typer.Option(metavar="DIM", help="The dim that a list of scales runs along.")]
GroupShape = Annotated[
    str | None, typer.Option(metavar="1,32", help="How many elements share a scale in each dim, or -1 for all.")
]
Fill = Annotated[
    str | None,
    typer.Option(metavar="N", help="The padding's value, or its bits in hex. [default: the vendor's, or zero bits]"),
]
Atol = Annotated[float, typer.Option(help="The absolute tolerance.")]


def description(
    source: str | None,
    shape: str | None,
    dtype: str | None,
    axes: str | None,
    pitch: list[str] | None,
    skip_bytes: int,
    allow_trailing: bool,
    as_bytes: bool,
) -> Description:
    sizes = None if shape is None else parse_shape(shape.strip("()[] "))
    return Description(source, sizes, dtype, axes, parse_pitch(pitch), skip_bytes, allow_trailing, as_bytes)


@using_flags(_OF_REFERENCE)
def reference(
    path: Path,
    name: str | None,
    layout: str | None,
    axes: str | None,
    *,
    judged: Contents,
    contents: Contents | None = None,
) -> tuple[Tensor | Quantized, str | None]:
    """Open the reference, and return it with the letters of its dims: those in its note, or else `axes`.

    `name` selects a tensor in whichever of the two files is a checkpoint, so at least one of them must be.
    """
    contents = contents or contents_of(path, Description(layout, axes=axes))
    entry = select_entry(contents, None if contents.is_single_tensor and not judged.is_single_tensor else name, path)
    axes = axes_of(entry, Description()) or axes
    said = Description(layout, axes=axes if layout else None)
    tensor = map_tensor_or_quantized(entry, said)
    if isinstance(tensor, Tensor):
        check_type_is_known(entry, said, tensor.layout)
    return tensor, axes


def real_values(reference: Tensor | Quantized, layout: str | None) -> Tensor | Quantized:
    """Dequantise a reference if `layout`, its --ref-from, is a line that states a scale."""
    if isinstance(reference, Quantized) or not (stated := quantization_of(layout, reference.layout)):
        return reference
    if stated.scale is None:
        raise LayoutError("The line of --ref-from is quantised, but lacks its numbers. Add scale= and zp= to it.")
    values: Tensor = reorder(reference, dtype="f32", src_scale=stated.scale, src_zero_point=stated.zero_point)
    return values


def parse_pitch(texts: list[str] | None) -> Any:
    pitch: dict[str | int, int] = {}
    for text in texts or []:
        for item in text.split(","):
            dim, _, nbytes = (word.strip() for word in item.rpartition("="))
            if not isinstance(step := parse_number(nbytes), int):
                raise LayoutError(f"A pitch is a number of bytes, with its dim as in h=1536 or 2=1536, not {text!r}.")
            pitch[int(dim) if dim.isdecimal() else dim] = step
    return pitch[""] if list(pitch) == [""] else pitch or None


class Numbers(NamedTuple):
    """The flags for scales and zero points, as they were typed."""

    texts: Mapping[str, str | None]  # under the names that `reorder` has for them
    axis: int | None
    group_shape: str | None
    scale_tensor: str | None
    scale_dtype: str | None

    @property
    def dequantises(self) -> bool:
        return bool(self.texts["src_scale"] or self.texts["src_zero_point"] or self.scale_tensor)

    @property
    def are_given(self) -> bool:
        return any(each is not None for each in (*self.texts.values(), *self[1:]))

    @property
    def quantises(self) -> bool:
        return bool(self.texts.get("dst_scale") or self.texts.get("dst_zero_point"))

    def with_stated(self, side: Literal["src", "dst"], stated: Quantization | None) -> Numbers:
        """Add the scale and the zero point of a pasted line. A flag overrides the line, which rounds its scale."""
        if stated is None:
            return self
        scale, zero_point = f"{side}_scale", f"{side}_zero_point"
        texts = dict(self.texts)
        if not (texts.get(scale) or (side == "src" and self.scale_tensor)):
            if stated.scale is None:
                raise LayoutError(
                    "The line says that the tensor is quantised, but does not give its numbers. Add ",
                    Option(scale),
                    " and any ",
                    Option(zero_point),
                    ".",
                )
            texts[scale] = repr(stated.scale)
        if stated.zero_point and not texts.get(zero_point):
            texts[zero_point] = repr(stated.zero_point)
        return self._replace(texts=texts)

    def options(self, file: Path, entry: TensorEntry, src: Layout, dst: DType | None = None) -> dict[str, Any]:
        """Those of `reorder`, for a member of `file`."""
        texts = {name: text for name, text in self.texts.items() if text is not None}
        if entry.parts and self.dequantises:
            raise LayoutError(f"{entry} is {entry.type_name}, which brings its own scales. Leave yours out.")
        if self.scale_tensor and parse_number(texts.setdefault("src_scale", os.path.join(".", file))) is not None:
            raise LayoutError("--scale-tensor contradicts a number for --scale. Give one of them.")
        if self.scale_dtype and not texts.keys() & {"src_scale", "dst_scale"}:
            raise LayoutError("--scale-dtype says what the scales are. Give them with --scale or --scale-tensor.")
        has_array = any(parse_number(text) is None for text in texts.values())
        for flag, value in (("--scale-axis", self.axis), ("--group-shape", self.group_shape)):
            if value is not None and not has_array:
                raise LayoutError(
                    f"{flag} describes an array of scales or zero points, and none was given. Give a file of them, "
                    f"as in --scale scales.npy, or leave {flag} out."
                )
        scalings = {
            "src_scale": ScaleOptions(src.dtype, self.scale_tensor, self.scale_dtype),
            "dst_scale": ScaleOptions(dst, None, None if "src_scale" in texts else self.scale_dtype),
        }
        options = {
            n: read_parameter(text, str(FLAGS[n]), src.shape, self.axis, scalings.get(n)) for n, text in texts.items()
        }
        if self.group_shape is not None:
            options["group_shape"] = checked_groups(parse_shape(self.group_shape, allows_whole_dim=True), src.shape)
        return options
