"""`restride check`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from restride.cli import inputs
from restride.cli.inputs import AllowTrailing, AsBytes, Fill, From, Name, Pitch, Shape, SkipBytes, StoredType
from restride.cli.options import AsJson, Axes
from restride.cli.output import Exit, print_json, with_progress
from restride.errors import FileError
from restride.files.describing import Description
from restride.files.entry import TensorEntry
from restride.files.fill_arguments import check_fill_is_not_for_gaps, parse_fill
from restride.files.reading import contents_of, map_tensor, select_entry
from restride.files.truncation import check_intact
from restride.ops.padding import PaddingReport, check_padding
from restride.support.texts import escaped


def check(
    file: Annotated[Path, typer.Argument(help="A packed file, or a raw dump with --from.")],
    source: From = None,
    shape: Shape = None,
    dtype: StoredType = None,
    axes: Axes = None,
    pitch: Pitch = None,
    skip_bytes: SkipBytes = 0,
    allow_trailing: AllowTrailing = False,
    as_bytes: AsBytes = False,
    tensor: Name = None,
    fill: Fill = None,
    as_json: AsJson = False,
) -> None:
    """Name the padding slots that do not hold the fill. Exit 1 if there are any.

    Example: restride check out.bin --from 'f16[1,24,1,1]:nChw16c'
    """
    said = inputs.description(source, shape, dtype, axes, pitch, skip_bytes, allow_trailing, as_bytes)
    contents = contents_of(file, said)
    one = (contents.is_single_tensor and not contents.quantized) or tensor is not None or said != Description()
    entries = (
        [select_entry(contents, tensor, file)]
        if one
        else [entry for entry in contents.entries.values() if entry.layout_metadata]
    )
    if one and entries[0].parts:
        entries, one = list(entries[0].parts.stored.values()), False
    if source is None and not any(entry.layout_metadata or entry.shape is None for entry in entries):
        raise FileError(
            f"{file} has no note of a layout, so it would pass for having no padding. Give one with --from."
        )
    reports = {entry.name: _checked(entry, said, fill) for entry in with_progress(entries, "Checking")}
    check_intact()
    dirty = [name for name, report in reports.items() if not report.ok]
    facts = {name: padding_facts(report) for name, report in reports.items()}
    if as_json:
        print_json(facts[entries[0].name] if one else {"ok": not dirty, "tensors": facts})
    elif one:
        print(reports[entries[0].name])
    else:
        for name in dirty:
            print(f"{escaped(name)}: {reports[name]}")
        print(f"{len(dirty) or 'None'} of the {len(reports)} packed tensors have dirty padding.")
    raise typer.Exit(Exit.FAILED if dirty else Exit.FINE)


def _checked(entry: TensorEntry, said: Description, fill: str | None) -> PaddingReport:
    tensor = map_tensor(entry, said).tensor
    if fill is not None and said.format is not None:
        check_fill_is_not_for_gaps(tensor.layout)
    if fill is None and entry.layout_metadata and not said.as_bytes:
        fill = entry.layout_metadata.fill
    return check_padding(tensor, parse_fill(fill, tensor.dtype))


def padding_facts(report: PaddingReport) -> dict[str, Any]:
    return {
        "ok": report.ok,
        "layout": str(report.layout),
        "slots": report.layout.padding_size,
        "count": report.count,
        "first": [{"index": at, "offset": offset, "bits": bits} for at, offset, bits in report.offenders],
    }
