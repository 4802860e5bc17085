"""Quantised tensors in a checkpoint. Each part is a tensor of its own, and a note says which belong together.

The parts of `w` are `w.values`, `w.scale`, and any `w.zero_point` and `w.global_scale`; or ggml's bytes alone, as
`w.data`. The note has a metadata key to itself, so whatever carries a checkpoint's metadata over carries it too:

    {"restride": 1, "quantized": {"w": {"scheme": "nvfp4", "shape": [64, 32], "group_shape": [1, 16]}}}
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from restride.dtypes import DTYPES
from restride.errors import Error, FileError, LayoutError
from restride.files.entry import Contents, QuantizedParts, TensorEntry, note_text, parse_note
from restride.layout.checks import checked_shape
from restride.problem.quantizing import PARTS
from restride.quantized import Quantized
from restride.support.texts import excerpt
from restride.tensor import Tensor

QUANTIZED_KEY, _PARTS = "restride.quantized", (*PARTS, "data")


def flattened(tensors: Mapping[str, Any], *, lone: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors with each quantised one in parts, and the metadata that says so."""
    flat, notes = {name: each for name, each in tensors.items() if not isinstance(each, Quantized)}, {}
    for name, q in tensors.items():
        if not isinstance(q, Quantized):
            continue
        if not isinstance(name, str):
            raise LayoutError(f"A tensor cannot be called {name!r}. Give it another name, as text.")
        if taken := [part for part in _PARTS if f"{name}.{part}" in tensors]:
            raise LayoutError(f"The name '{name}.{taken[0]}' is kept for a part of the quantised {name!r}. Rename one.")
        flat |= {f"{name}.{part}": each for part, each in q._stored.items()}
        notes[name] = {"scheme": q.scheme, "shape": q.shape, "group_shape": q.group_shape}
    flags = {"lone": True} if lone else {}
    return flat, {QUANTIZED_KEY: note_text(quantized=notes, **flags)} if notes else {}


def gathered(contents: Contents, path: Path) -> Contents:
    """With an entry for each quantised tensor that its metadata tells of."""
    if not (text := (contents.metadata or {}).get(QUANTIZED_KEY)):
        return contents
    note = parse_note(text, "quantized", dict, path)
    contents = contents._replace(
        quantized={name: _entry(name, each, contents, path) for name, each in note["quantized"].items()}
    )
    return contents._replace(is_single_tensor=note.get("lone") is True and len(contents.members) == 1)


def _entry(name: str, note: Any, contents: Contents, path: Path) -> TensorEntry:
    stored = {part: entry for part in _PARTS if (entry := contents.entries.get(f"{name}.{part}"))}
    try:
        shape, parts = checked_shape(note["shape"]), QuantizedParts(stored, str(note["scheme"]), note["group_shape"])
        if "data" not in stored and (missing := [part for part in PARTS[:2] if part not in stored]):
            raise FileError(f"its part '{name}.{missing[0]}' is missing.")
    except (Error, KeyError, TypeError) as error:
        return TensorEntry(path, name, 0, 0, "damaged", shape=(), refusal=_damaged(name, path, error))
    return TensorEntry(path, name, 0, 4 * math.prod(shape), parts.scheme, DTYPES["f32"], shape, parts=parts)


def assembled(entry: TensorEntry, read: Callable[[TensorEntry], Tensor]) -> Quantized:
    assert entry.parts
    assert entry.shape is not None
    stored, scheme, group_shape = entry.parts
    parts = {name: read(part) for name, part in stored.items()}
    try:
        q = Quantized._restore(scheme, entry.shape, group_shape, parts)
        if q.shape != entry.shape:
            raise FileError(f"its values have the shape {q.shape}.")
    except (Error, TypeError) as error:
        raise FileError(_damaged(entry.name, entry.path, error)) from None
    return q


def _damaged(name: str, path: Path, error: Exception) -> str:
    return (
        f"The quantised tensor {excerpt(name)!r} in {path} does not agree with its note: {excerpt(error)} "
        "Save it again, or read each part by its own name."
    )
