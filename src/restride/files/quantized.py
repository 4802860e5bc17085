"""Quantised tensors in a checkpoint. Each part is a tensor of its own, and a note says which belong together.

The parts of `w` are `w.values`, `w.scale`, and any `w.zero_point` and `w.global_scale`; or ggml's bytes alone, as
`w.data`. The note has a metadata key to itself, so whatever carries a checkpoint's metadata over carries it too:

    {"restride": 1, "quantized": {"w": {"scheme": "nvfp4", "shape": [64, 32], "group_shape": [1, 16]}}}
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from restride.errors import Error, FileError, LayoutError
from restride.files.entry import Contents, Entry, note_text, parse_note
from restride.problem.quantizing import PARTS
from restride.quantized import Quantized
from restride.tensor import Tensor
from restride.texts import excerpt

_KEY, _PARTS = "restride.quantized", (*PARTS, "data")


def flattened(tensors: Mapping[str, Any], *, lone: bool) -> tuple[dict[str, Any], dict[str, str] | None]:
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
    return flat, {_KEY: note_text(quantized=notes, **flags)} if notes else None


class Members:
    """What a file holds, with the parts of each quantised tensor taken together."""

    def __init__(self, contents: Contents, path: Path) -> None:
        text, self._entries, self.path = (contents.metadata or {}).get(_KEY), contents.entries, path
        note = parse_note(text, "quantized", dict, path) if text else {"quantized": {}}
        self.quantized: dict[str, Any] = note["quantized"]
        parts = {f"{name}.{part}" for name in self.quantized for part in _PARTS}
        self.names = [*[name for name in contents.entries if name not in parts], *self.quantized]
        self.lone = bool(self.quantized) and note.get("lone") is True and len(self.names) == 1

    def chosen(self, name: str | None) -> str | None:
        """The quantised tensor that is meant, if one is. A file that is one tensor has it under any name, or none."""
        if name is None or (self.lone and name not in self._entries):
            name = self.names[0] if len(self.names) == 1 else None
        return name if name in self.quantized else None

    def open(self, name: str, read: Callable[[Entry], Tensor]) -> Quantized | Tensor:
        if name not in self.quantized:
            return read(self._entries[name])
        parts = {part: read(entry) for part in _PARTS if (entry := self._entries.get(f"{name}.{part}"))}
        try:
            note = self.quantized[name]
            return Quantized._restore(note["scheme"], note["shape"], note["group_shape"], parts)
        except (Error, KeyError, TypeError) as error:
            raise FileError(
                f"The quantised tensor {excerpt(name)!r} in {self.path} does not agree with its note: {excerpt(error)} "
                f"Save it again, or load each part with name=."
            ) from None
