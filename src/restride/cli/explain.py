"""`restride explain`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import typer

import restride as rs
from restride.atomic import replacing
from restride.cli.inputs import Name
from restride.cli.options import AsJson, Axes, Force
from restride.cli.output import print_json, print_table, wants_colour
from restride.files.entry import Contents
from restride.files.reading import Description, axes_of, check_described, contents_of, layout_of, pick
from restride.notation import is_whole
from restride.notation.text import parse_shape


def explain(
    layout: Annotated[
        str, typer.Argument(help="A layout such as 'f16[1,3,2,2]:tensorrt:CHW16', a whole XLA shape, or a file.")
    ],
    index: Annotated[str | None, typer.Option(help="Say where this index lies, such as 0,2,1,1.")] = None,
    offset: Annotated[int | None, typer.Option(help="Say what lies in this slot.")] = None,
    emit: Annotated[str | None, typer.Option(metavar="c|numpy|cute", help="Print only code for the offsets.")] = None,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the picture as SVG.")] = None,
    axes: Axes = None,
    tensor: Name = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Show a layout's shapes, bytes, formula and other names, and a picture of its memory.

    Example: restride explain 'f32[2,17,5,5]:nChw16c' --index 1,16,0,1
    """
    at = None if index is None else parse_shape(index.strip("()[] "))
    subject: str | rs.Layout = layout
    if os.path.exists(layout) or (Path(layout).suffix and not is_whole(layout)):
        contents = contents_of(Path(layout))
        if len(contents.entries) != 1 and all(each is None for each in (tensor, index, offset, emit, svg)):
            _list(contents, as_json)
            return
        entry, said = pick(contents, tensor, Path(layout)), Description(axes=axes)
        check_described(entry, "Give its layout in place of the file, as in 's8[1,85,20,20]:nchw'.")
        subject, axes = layout_of(entry, said), axes_of(entry, said)
    explanation = rs.explain(subject, index=at, offset=offset, axes=axes)
    code = None if emit is None else explanation.code(emit.lower())
    if svg is not None:
        with replacing(svg, overwrite=force) as file:
            file.write(explanation.svg().encode())
    if as_json:
        print_json(explanation.as_dict() | ({} if code is None else {"code": code}))
    else:
        print(explanation.text(colour=wants_colour()) if code is None else code)


def _list(contents: Contents, as_json: bool) -> None:
    layouts = {
        name: str(layout_of(entry, Description()) if entry.dtype else f"{entry.type_name}{list(entry.shape or ())}")
        for name, entry in contents.entries.items()
    }
    if as_json:
        print_json({"layouts": layouts})
    else:
        rows = [(name, layouts[name], str(entry.nbytes)) for name, entry in contents.entries.items()]
        print_table(("tensor", "layout", "bytes"), rows, text_columns=2)
