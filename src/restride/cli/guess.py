"""`restride guess`."""

from __future__ import annotations

import contextlib
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import restride as rs
from restride.cli import inputs
from restride.cli.inputs import Atol, Name, SkipBytes, StoredType
from restride.cli.options import AsJson
from restride.cli.output import Exit, print_json
from restride.errors import FileError, LayoutError
from restride.files.describing import Description, layout_of
from restride.files.entry import TensorEntry
from restride.files.reading import contents_of, row_major_bytes_of, select_entry
from restride.files.scale_arguments import read_scalar_parameter
from restride.files.truncation import check_intact
from restride.inspect.search import Group, Match
from restride.support.texts import escaped


def guess(
    dump: Annotated[Path, typer.Argument(help="The file whose layout is unknown.")],
    ref: Annotated[Path, typer.Option(metavar="FILE", help="A file with the same values in a known layout.")],
    dtype: StoredType = None,
    scale: Annotated[str | None, typer.Option(metavar="N", help="Dequantise the dump: multiply by this.")] = None,
    zero_point: Annotated[str | None, typer.Option(metavar="N", help="Subtract this first.")] = None,
    atol: Atol = 0,
    skip_bytes: SkipBytes = 0,
    as_bytes: Annotated[
        bool, typer.Option("--as-bytes", help="Take it for raw bytes, even if it looks like text.")
    ] = False,
    ref_from: Annotated[str | None, typer.Option(metavar="LAYOUT", help="The reference's whole layout.")] = None,
    tensor: Name = None,
    as_json: AsJson = False,
) -> None:
    """Find a dump's layout from a reference. Exit 1 if none matches, and 3 if the values fit several.

    A quantised dump with no --scale has one fitted, with a zero point. If no layout matches, the nearest are ranked
    by correlation and marked as inexact, and the exit code is still 1.

    Example: restride guess out.bin --ref onnx.npy --scale 0.02 --zero-point -128 --atol 0.05
    """
    contents = contents_of(dump, Description(dtype=dtype, as_bytes=as_bytes, skip_bytes=skip_bytes))
    want, _ = inputs.reference(ref, tensor, ref_from, None, judged=contents)
    want = rs.dequantize(want) if isinstance(want, rs.Quantized) else inputs.real_values(want, ref_from)
    entry = select_entry(contents, None if contents.is_single_tensor else tensor, dump)
    if entry.type_name == "text" and not dtype:  # whole numbers may be codes
        for integers in ("s8", "u8", "s16", "s32"):
            with contextlib.suppress(FileError):
                entry, dtype = select_entry(contents_of(dump, Description(dtype=integers)), None, dump), integers
                break
    terms = {"scale": scale, "zero_point": zero_point}
    numbers = {
        k: read_scalar_parameter(text, "--" + k.replace("_", "-"), want.shape) for k, text in terms.items() if text
    }
    stored = None if entry.dtype == "u8" else entry.dtype
    if not 0 <= skip_bytes <= entry.nbytes:
        raise LayoutError(f"--skip-bytes {skip_bytes} does not fit {entry}, which has {entry.nbytes} bytes.")
    found = rs.guess(row_major_bytes_of(entry)[skip_bytes:], want, dtype=dtype or stored, atol=atol, **numbers)
    check_intact()
    found = found.with_matches(lambda match: _for_file(match.after(skip_bytes)._replace(as_bytes=as_bytes), entry))
    command = None
    if found.scale and found.best:
        member = [] if contents.is_single_tensor else ["--tensor", entry.name]
        command = f"{shlex.join(['restride', 'convert', str(dump), *member])} {found.best.flags} -o decoded.npy"
    if as_json:
        groups, nearest = list(map(_facts, found.groups)), found.nearest and _facts(found.nearest)
        facts = {"ok": bool(found), "ambiguous": found.ambiguous, "groups": groups, "nearest": nearest}
        facts["inexact"] = list(map(_facts, found.inexact))
        print_json(
            facts | ({"scale": found.scale, "zero_point": found.zero_point or 0, "command": command} if command else {})
        )
    else:
        purpose = "To decode it" if found else "To decode it by the nearest layout, which is inexact"
        print(found, *[f"{purpose}:\n  {escaped(command)}"] * bool(command), sep="\n")
    raise typer.Exit(Exit.AMBIGUOUS if found.ambiguous else Exit.FINE if found else Exit.FAILED)


def _for_file(match: Match, entry: TensorEntry) -> Match:
    """With --as-bytes, if the other commands would not take it without."""
    try:
        layout_of(entry, Description(match.layout, skip_bytes=match.skip_bytes, allow_trailing=match.allow_trailing))
    except LayoutError:
        return match._replace(as_bytes=True)
    return match


def _facts(group: Group) -> dict[str, Any]:
    matches = [match._asdict() | {"layout": str(match.layout), "flags": match.flags} for match in group.matches]
    return group._asdict() | {"matches": matches}
