"""`.safetensors` files, with the note in their metadata.

The safetensors library checks a file for us. It cannot hand over bf16 or f8 without torch, nor write a file that is not
wholly in memory, so we take the offsets from the header ourselves, and write our own.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from restride.dtypes import DTYPES
from restride.errors import DTypeError, FileError, LayoutError
from restride.files.containers.libraries import blaming, library
from restride.files.entry import (
    Contents,
    Note,
    TensorEntry,
    as_note,
    check_note,
    is_plain,
    note_text,
    parse_note,
    stored_as,
)
from restride.files.quantized import QUANTIZED_KEY, gathered
from restride.layout import Layout

MOST_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_NOTE, _METADATA = "restride", "__metadata__"
_TABLES = {"layout": "layouts", "axes": "axes", "fill": "fills"}  # for each field of a `Note`, its values by name
_NAMES = {name: name.upper() for name in ("f64", "f32", "f16", "bf16", "f8_e4m3", "f8_e5m2", "c64", "bool")}
_NAMES |= {name: name.upper() for name in ("f8_e4m3fnuz", "f8_e5m2fnuz")}
_NAMES |= {f"{ours}{bits}": f"{theirs}{bits}" for ours, theirs in ("sI", "uU") for bits in (8, 16, 32, 64)}
_NAMES |= {"e8m0": "F8_E8M0", "f4_e2m1": "F4"}
_TYPES = {theirs: DTYPES[ours] for ours, theirs in _NAMES.items()}


def read(path: Path) -> Contents:
    safetensors = library("safetensors", path)
    with open(path, "rb") as file:
        if MOST_HEADER_BYTES < (length := int.from_bytes(file.read(8), "little")) <= path.stat().st_size:
            raise FileError(
                f"The header of {path} has {length} bytes, and the most is {MOST_HEADER_BYTES}. "
                "Save its tensors in several files."
            )
        with blaming(path, "a safetensors file"), safetensors.safe_open(path, "numpy"):
            header = json.loads(file.read(length))
    metadata = header.pop(_METADATA, None)
    note: dict[str, Any] = {"layouts": {}}
    if metadata and _NOTE in metadata:
        note = parse_note(metadata.pop(_NOTE), "layouts", dict, path)
        metadata = metadata or None
    tables = {field: note.get(key, {}) for field, key in _TABLES.items()}
    if not all(isinstance(table, dict) for table in tables.values()):
        raise FileError(f'The layout note of {path} is damaged: its "axes" and "fills" must go by tensor. Mend it.')
    if missing := [name for name in note["layouts"] if name not in header]:
        raise FileError(
            f"The layout note of {path} names {missing[0]!r}, which is not among its tensors. If it was renamed, it "
            f"would pass for row-major. Give it its name back, or mend the metadata key {_NOTE!r}."
        )
    entries = {}
    for name, item in header.items():
        (start, end), kind = item["data_offsets"], item["dtype"]
        fields = {field: table.get(name) for field, table in tables.items()}
        own = as_note(fields, path) if name in note["layouts"] else None
        entry = TensorEntry(
            path, name, 8 + length + start, end - start, kind, _TYPES.get(kind), tuple(item["shape"]), own
        )
        entries[name] = check_note(entry)
    return gathered(Contents(entries, metadata, note.get("lone") is True and len(entries) == 1), path)


def check_metadata(metadata: object) -> None:
    if not (isinstance(metadata, Mapping) and all(isinstance(word, str) for item in metadata.items() for word in item)):
        raise DTypeError("metadata= must be a dict from text to text. Write other values with str() or json.dumps().")
    if taken := sorted(metadata.keys() & {_NOTE, QUANTIZED_KEY}):
        raise LayoutError(f"The metadata key {taken[0]!r} is kept for restride's own note. Use another.")


def _header_suffices(layout: Layout) -> bool:
    """torch holds 4-bit elements in pairs along the last dim, and refuses a whole file if a row ends mid-byte."""
    return is_plain(layout) and layout.dtype in _NAMES and math.prod(layout.shape[-1:]) * layout.dtype.bits % 8 == 0


def header(
    tensors: Mapping[str, Note | TensorEntry], metadata: Mapping[str, str] | None, *, lone: bool
) -> tuple[bytes, dict[str, int]]:
    """The header, and where each tensor starts after it. An `Entry` is carried over as it is."""
    if bad := [name for name in tensors if not isinstance(name, str) or name == _METADATA]:
        raise LayoutError(f"A tensor cannot be called {bad[0]!r}. Give it another name, as text.")
    items, tables = dict[str, tuple[str, tuple[int, ...], int]](), dict[str, dict[str, str]](layouts={})
    for name, tensor in tensors.items():
        note = tensor.layout_metadata if isinstance(tensor, TensorEntry) else tensor
        if isinstance(tensor, TensorEntry):
            items[name] = tensor.type_name, tensor.shape or (), tensor.nbytes
        elif _header_suffices(layout := tensor.layout) and not tensor.axes:
            items[name], note = (_NAMES[layout.dtype.name], layout.shape, layout.nbytes), None
        elif (stored := stored_as(layout))[0] in _NAMES:
            items[name] = _NAMES[stored[0].name], stored[1], layout.nbytes
        else:
            raise DTypeError(f"safetensors has no type for {layout.dtype}. Write a .npy or a raw file.")
        for field, value in note.fields().items() if note else ():
            tables.setdefault(_TABLES[field], {})[name] = value

    if tables["layouts"] or lone:
        metadata = {**(metadata or {}), _NOTE: note_text(**tables, **{"lone": True} if lone else {})}
    fields: dict[str, Any] = {} if metadata is None else {_METADATA: metadata}
    starts, end = {}, 0
    # There can be no gaps, so only putting the widest types first keeps every tensor aligned.
    for name in sorted(items, key=lambda name: -items[name][2] / max(1, math.prod(items[name][1]))):
        kind, shape, nbytes = items[name]
        fields[name] = {"dtype": kind, "shape": shape, "data_offsets": [end, end + nbytes]}
        starts[name], end = end, end + nbytes
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > MOST_HEADER_BYTES:
        raise LayoutError(
            f"The header would have {len(text)} bytes, and no more than {MOST_HEADER_BYTES} can be read back. "
            "Save the tensors in several files."
        )
    return len(text).to_bytes(8, "little") + text, starts
